"""Holds vLLM's scheduling loop to what the controller grants."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from vllm.v1.request import Request

from admission.controller.claims import Claim
from admission.engine import versions
from admission.engine.scheduler.tracking import TrackingScheduler

# A step stops looking once it has passed over this many waiting requests, so
# that its time does not grow with the queue.
MAX_PASSED_OVER = 256

Rounding = Callable[..., Any]


class CappingScheduler(TrackingScheduler):
    """vLLM rounds a chunk down three times: to Mamba blocks, to multimodal items,
    then to its own alignment. The cap goes before each, so it breaks none."""

    _is_capping = False
    _passed_over = 0

    @contextmanager
    def _capped(self) -> Iterator[None]:
        """Around `schedule`. In a step with room for anything, nothing is capped."""
        most_tokens = self.max_num_scheduled_tokens
        self._is_capping = not self.controller.has_room(
            self._most_sample_rows(), most_tokens
        )
        if self._is_capping:
            self.controller.open_step(self._running_claims())
        self._passed_over, max_num_active_reqs = 0, self.max_num_active_reqs
        # Not overrides: vLLM calls one for each decode, and plain steps would pay.
        hooks: dict[str, Callable[..., Any]] = {
            "_mamba_block_aligned_split": self._align,
            versions.PLAN_ENCODER_INPUTS: self._plan_items,
            versions.CLIP_CHUNK: self._clip,
        }
        for name, hook in hooks.items():
            setattr(self, name, partial(hook, getattr(self, name)))
        try:
            yield
        finally:
            for name in hooks:
                delattr(self, name)
            self.max_num_active_reqs: int = max_num_active_reqs

    def _pass_over(self) -> None:
        self._passed_over += 1
        if self._passed_over >= MAX_PASSED_OVER:
            self.max_num_active_reqs = 0  # ends vLLM's scan of the queue

    def _running_claims(self) -> Iterator[Claim]:
        for request in self.running:
            position = request.num_computed_tokens
            end = request.num_tokens_with_spec + request.num_output_placeholders
            is_due = request.next_decode_eligible_step <= self.current_step + 1
            if end > position and is_due and not self._needs_no_more_steps(request):
                yield self._claim(
                    request,
                    position,
                    min(end - position, self.max_num_scheduled_tokens),
                )

    def _cap(self, request: Request, position: int, num_tokens: int) -> int:
        if not self._is_capping or num_tokens <= 0:
            return num_tokens
        claim = self._claim(request, position, num_tokens)
        rows = self.controller.grant(claim)
        if rows is None:
            if request.num_computed_tokens == 0:  # it is in the queue
                self._pass_over()
            return 0
        return (
            num_tokens
            if rows == claim.scoring_rows
            else claim.first_row + rows - position
        )

    def _align(
        self, align: Rounding, request: Request, num_tokens: int, *hits: int
    ) -> int:
        position = request.num_computed_tokens + sum(hits)
        # A 0 here would end the scan of the queue. `_clip` lets others pass.
        return align(
            request, self._cap(request, position, num_tokens) or num_tokens, *hits
        )

    def _plan_items(
        self,
        plan: Rounding,
        request: Request,
        position: int,
        num_tokens: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        capped = self._cap(request, position, num_tokens)
        return plan(request, position, capped, *args, **kwargs)

    def _clip(
        self, clip: Rounding, request: Request, position: int, num_tokens: int
    ) -> int:
        if num_tokens := clip(
            request, position, self._cap(request, position, num_tokens)
        ):
            self._note_chunk(request, position + num_tokens)
        return num_tokens

    def _note_chunk(self, request: Request, end: int) -> None:
        """The request runs up to `end` in this step, if there are KV blocks for it."""

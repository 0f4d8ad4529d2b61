"""Lets scoring requests hit the prefix cache, as far as their scores are cached."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from admission.controller.claims import Claim
from admission.engine.scheduler import prefixes
from admission.engine.scheduler.enforcing import Part
from admission.engine.scheduler.epochs import Epoch
from admission.engine.scheduler.watching import WatchingScheduler
from admission.reuse.cache import Entry
from admission.reuse.sheet import ScoreSheet

# So that a stream of calls to the workers cannot restart a request for ever.
MAX_RESTARTS = 2


@dataclass(slots=True)
class Reuse:
    """Where a request stands with the score cache."""

    request: Request
    sheet: ScoreSheet
    own_salt: str | None
    # In which its rows so far were made; None before its first look-up.
    epoch: Epoch | None = None
    shares: bool = False
    has_reused: bool = False
    restarts: int = 0
    # Rows below this have been offered to the cache.
    offered: int = 0
    # The block that it will score next, for which its siblings wait.
    next_key: Hashable = None


class ReusingScheduler(WatchingScheduler):
    """Rows enter the cache as promises when they are scheduled.

    Steps return in order, so a sibling in the same step or a later one borrows
    them at once. It waits only for rows that a running request has yet to reach.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reuses: dict[str, Reuse] = {}
        self._leaders: dict[Hashable, Reuse] = {}
        # Chunks of this step that vLLM has sized, and may yet fail to allocate.
        self._offers: list[tuple[Reuse, int]] = []
        self._promised_early: list[Reuse] = []

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        for reuse in self._promised_early:
            reuse.sheet.withdraw_promises(past_row=reuse.sheet.planned)
            reuse.offered = min(reuse.offered, reuse.sheet.planned)
        self._offers, self._promised_early = [], []
        return output

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if not super()._handle_blocked_waiting_request(request):
            return False
        reuse = self._reuses.get(request.request_id)
        awaits_output = (
            request.num_stale_output_tokens and not request.drop_stale_output
        )
        if reuse is None or request.num_computed_tokens or awaits_output:
            return True
        if reuse.epoch is not self._epoch:
            self._enter_epoch(reuse)
        if reuse.shares and self._borrow_or_wait(reuse):
            self.controller.end_wait(request.request_id)
            self._pass_over()
            return False
        return True

    def _note_chunk(self, request: Request, end: int) -> None:
        if reuse := self._reuses.get(request.request_id):
            self._offers.append((reuse, end))

    def _track(self, request: Request) -> None:
        super()._track(request)
        if sheet := self._sheets.get(request.request_id):
            self._reuses[request.request_id] = Reuse(request, sheet, request.cache_salt)

    def _end_scoring(self, req_id: str) -> None:
        super()._end_scoring(req_id)
        if reuse := self._reuses.pop(req_id, None):
            self._lead(reuse, None)

    def _parts(self, claims: list[Claim]) -> tuple[Part, ...]:
        parts = super()._parts(claims)
        for part in parts:
            self._promise(self._reuses[part.request.request_id], part.rows.stop)
        return parts

    def _collect(self, part: Part, output: ModelRunnerOutput, is_floor: bool) -> None:
        request = part.request
        reuse = self._reuses.get(request.request_id)
        if reuse and reuse.has_reused and reuse.epoch is not self._epoch:
            reuse.restarts += 1
            self._start_over(reuse)
            self._redo(request)
        super()._collect(part, output, is_floor)
        if reuse:
            reuse.offered = min(reuse.offered, reuse.sheet.planned)

    def _enter_epoch(self, reuse: Reuse) -> None:
        request = reuse.request
        self._start_over(reuse)
        reuse.epoch = self._epoch
        reuse.shares = (
            self._may_reuse()
            and reuse.restarts < MAX_RESTARTS
            and request.sampling_params.prompt_logprob_token_ids is None
            and not request.resumable
        )
        request.prefix_cache_hit_limit = request.get_prefix_cache_hit_limit()
        if reuse.shares:
            prefixes.salt(request, reuse.own_salt, self._epoch.salt)

    def _start_over(self, reuse: Reuse) -> None:
        reuse.sheet.rewind(reuse.sheet.first_row)
        if reuse.has_reused and (stats := reuse.request.prefill_stats):
            stats.set(reuse.request.num_prompt_tokens, 0, 0)
        reuse.has_reused, reuse.offered = False, 0

    def _borrow_or_wait(self, reuse: Reuse) -> bool:
        """Borrow the rows that are cached. True if a sibling is about to add more."""
        self._promise_offers()
        request, sheet, leader = reuse.request, reuse.sheet, None
        for key, _, _ in prefixes.segments(
            request, self.hash_block_size, sheet.planned
        ):
            if (entry := self._cache.get(key, sheet.top_k)) is None:
                leader = self._leaders.get(key)
                break
            sheet.borrow(entry)
            reuse.offered = sheet.planned
        request.prefix_cache_hit_limit = sheet.planned
        reuse.has_reused = sheet.planned > 0
        return (
            leader is not None
            and leader.request.status == RequestStatus.RUNNING
            and leader.epoch is self._epoch
            and leader.sheet.top_k >= sheet.top_k
            and leader.request.priority <= request.priority
        )

    def _promise_offers(self) -> None:
        for reuse, end in self._offers:
            if reuse.request.status == RequestStatus.RUNNING:
                self._promise(reuse, end)
                self._promised_early.append(reuse)
        self._offers.clear()

    def _promise(self, reuse: Reuse, end_row: int) -> None:
        if not reuse.shares or reuse.epoch is not self._epoch:
            return
        request, sheet = reuse.request, reuse.sheet
        block_size, next_key = self.hash_block_size, None
        for key, start, end in prefixes.segments(request, block_size, reuse.offered):
            if start < sheet.first_row:
                continue
            entry = Entry(key, start, end, sheet.top_k)
            if end > end_row:
                # A tail saves no KV, so is not worth a wait.
                is_awaited = end - start == block_size and self._cache.takes(entry)
                next_key = key if is_awaited else None
                break
            if self._cache.add(entry):
                sheet.promise(entry)
            reuse.offered = end
        self._lead(reuse, next_key)

    def _lead(self, reuse: Reuse, key: Hashable) -> None:
        if self._leaders.get(reuse.next_key) is reuse:
            del self._leaders[reuse.next_key]
        reuse.next_key = key
        if key is not None:
            self._leaders[key] = reuse

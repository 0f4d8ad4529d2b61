"""`latency.max_token_gap`: the time budget, applied to vLLM's requests."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from admission.controller.time_budget import Allowance, Chunk, TimeBudget
from admission.cost.work import Work, decode_work
from admission.engine import translate


class Pacer:
    """A step is `open_step`, `cap` and `settle` for each chunk, then `close_step`."""

    def __init__(self, scheduler: Any, target_seconds: float, enforces: bool) -> None:
        stages = scheduler.parallel_config.pipeline_parallel_size
        self.budget = TimeBudget(target_seconds, enforces, steps_per_token=stages)
        self._scheduler = scheduler
        self._enforces = enforces
        # These are of the step that is being scheduled.
        self._decodes: Work | None = None
        self._allowance: Allowance | None = None
        self._chunks: dict[str, Chunk] = {}
        self._granted = 0

    def open_step(self) -> bool:
        """Whether this step may have both decodes to protect and prefill to cap."""
        self._decodes, self._allowance, self._chunks = self._decode_work(), None, {}
        if self._decodes is None:
            return False
        running = self._scheduler.running
        has_waiting = len(self._scheduler.requests) > len(running)
        return has_waiting or any(request.is_prefill_chunk for request in running)

    def cap(self, request: Request, position: int, num_tokens: int) -> int:
        """How many of these tokens there is time for. A request may ask again."""
        if self._decodes is None or _is_past_prefill(request):
            return num_tokens
        req_id, scheduler = request.request_id, self._scheduler
        record = scheduler.controller.records[req_id]
        sheet = record.sheet
        rows = range(sheet.next_row, sheet.prompt.end_row) if sheet else range(0)
        chunk = Chunk(position, num_tokens, rows, record.demand.top_k)
        self._chunks[req_id] = chunk
        if not self._enforces:
            return num_tokens
        self._allowance = self._allowance or self.budget.allowance(self._decodes)
        min_tokens = translate.min_step_tokens(scheduler, request)
        self._granted = self._allowance.grant(req_id, chunk, min_tokens)
        return self._granted

    def settle(self, request: Request, position: int, num_tokens: int) -> bool:
        """Take back time that a chunk lost to other caps. False if none is left."""
        if self._allowance is None:
            return True
        if num_tokens < self._granted and not _is_past_prefill(request):
            self.cap(request, position, num_tokens)
        return not self._allowance.is_spent

    def close_step(self, output: SchedulerOutput) -> None:
        if self._decodes is not None and (scheduled := output.num_scheduled_tokens):
            chunks = [
                chunk._replace(num_tokens=scheduled[req_id])
                for req_id, chunk in self._chunks.items()
                if req_id in scheduled
            ]
            self.budget.launch(id(output), self._decodes, chunks)

    def finish(self, output: SchedulerOutput) -> None:
        if output.num_scheduled_tokens:
            now = self._scheduler.controller.clock()
            if gap_seconds := self.budget.finish(id(output), now):
                self._scheduler.tally.observe("token_gap_seconds", gap_seconds)

    def token_limit(self) -> int:
        most_tokens = self._scheduler.max_num_scheduled_tokens
        if (decodes := self._decode_work()) is None:
            return most_tokens
        return self.budget.token_limit(decodes, most_tokens)

    def _decode_work(self) -> Work | None:
        """None if no request is waiting for a token after its first.

        One whose last token is in flight counts: launching a large step would hold
        that token up.
        """
        scheduler = self._scheduler
        contexts = [
            request.num_computed_tokens
            for request in scheduler.running
            if request.max_tokens > 1 and not request.is_prefill_chunk
        ]
        if not contexts:
            self.budget.note_nobody_decoding()
            return None
        num_tokens = len(contexts) * (1 + scheduler.num_spec_tokens)
        return decode_work(num_tokens, sum(contexts))


def _is_past_prefill(request: Request) -> bool:
    return request.status == RequestStatus.RUNNING and not request.is_prefill_chunk

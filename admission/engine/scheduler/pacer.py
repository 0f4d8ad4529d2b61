"""`latency.max_token_gap`: the time budget, applied to vLLM's requests."""

from collections.abc import Mapping, Sequence

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from admission.controller.record import Record
from admission.engine.scheduler.limits import Limits
from admission.latency.time_budget import Allowance, Cut, TimeBudget
from admission.latency.work import Work, decode_work


class Pacer:
    """A step is `open_step`, `tokens_for` and `charge` for each cut, `close_step`."""

    def __init__(
        self,
        limits: Limits,
        records: Mapping[str, Record],
        target_seconds: float,
        enforces: bool,
    ) -> None:
        self.budget = TimeBudget(target_seconds, enforces, limits.pipeline_stages)
        self._limits, self._records, self._enforces = limits, records, enforces
        # These are of the step that is being scheduled.
        self._decodes: Work | None = None
        self._allowance: Allowance | None = None
        self._cuts: dict[str, Cut] = {}
        self._offered_tokens = 0

    def open_step(self, running: Sequence[Request]) -> bool:
        """Whether this step may have both decodes to protect and prefill to cap."""
        self._allowance, self._cuts = None, {}
        self._decodes = self._decode_work(running)
        if self._decodes is None:
            return False
        has_waiting = len(self._records) > len(running)
        return has_waiting or any(request.is_prefill_chunk for request in running)

    def tokens_for(
        self, request: Request, position: int, num_tokens: int, smallest: int
    ) -> int:
        """How many of these tokens there is time for."""
        is_decoding = (
            request.status == RequestStatus.RUNNING and not request.is_prefill_chunk
        )
        if self._decodes is None or is_decoding:
            return num_tokens
        record, cut = self._records[request.request_id], Cut(position, num_tokens)
        if sheet := record.sheet:
            rows = range(sheet.next_row, sheet.prompt.end_row)
            cut = Cut(*cut[:2], rows, record.demand.top_k, sheet.borrowed_rows)
        self._cuts[request.request_id] = cut
        if not self._enforces:
            return num_tokens
        self._allowance = self._allowance or self.budget.allowance(self._decodes)
        self._offered_tokens = self._allowance.tokens_for(cut, smallest)
        return self._offered_tokens

    def charge(self, request: Request, num_tokens: int) -> bool:
        """The cut's final size. False if the step has no time left."""
        if self._allowance is None:
            return True
        if cut := self._cuts.get(request.request_id):
            took_the_rest = num_tokens == self._offered_tokens < cut.num_tokens
            self._allowance.grant(cut, num_tokens, took_the_rest)
        return not self._allowance.is_spent

    def close_step(self, output: SchedulerOutput) -> None:
        if self._decodes is not None and (scheduled := output.num_scheduled_tokens):
            cuts = [
                cut._replace(num_tokens=scheduled[req_id])
                for req_id, cut in self._cuts.items()
                if req_id in scheduled
            ]
            self.budget.launch(id(output), self._decodes, cuts)

    def token_limit(self, running: Sequence[Request]) -> int:
        if (decodes := self._decode_work(running)) is None:
            return self._limits.max_tokens
        return self.budget.token_limit(decodes, self._limits.max_tokens)

    def _decode_work(self, running: Sequence[Request]) -> Work | None:
        """None if no request is waiting for a token after its first.

        One whose last token is in flight counts: launching a large step would hold
        that token up.
        """
        contexts = [
            request.num_computed_tokens
            for request in running
            if request.max_tokens > 1 and not request.is_prefill_chunk
        ]
        if not contexts:
            self.budget.note_nobody_decoding()
            return None
        num_tokens = len(contexts) * (1 + self._limits.num_drafts)
        return decode_work(num_tokens, sum(contexts))

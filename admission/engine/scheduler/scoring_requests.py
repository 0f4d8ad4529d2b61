"""A scoring request's way into a step: whom it waits for, and what it borrows."""

from vllm.v1.request import Request, RequestStatus

from admission.engine.scheduler.kv_blocks import KVBlocks
from admission.engine.scheduler.limits import Limits
from admission.metrics.tally import Tally
from admission.reuse.lender import Lender
from admission.reuse.run import Run
from admission.reuse.sheet import ScoreSheet

# Waiting siblings may count on this share of the free KV blocks. The rest is for
# those of them that the step has not reached yet.
AWAITED_SHARE = 0.75


class ScoringRequests:
    """A step is `open_step`, `may_start` and `note_cut` for each, `close_step`."""

    def __init__(
        self, limits: Limits, lender: Lender, kv: KVBlocks, tally: Tally, observes: bool
    ) -> None:
        self._limits, self._lender, self._kv, self._tally = limits, lender, kv, tally
        self._observes = observes
        self._now = 0
        # This step's cuts that vLLM has sized, as (request, sheet, start, end).
        self._cuts: list[tuple[Request, ScoreSheet, int, int]] = []
        # The runs whose last cut ended at a fork.
        self._at_forks: list[tuple[Request, Run]] = []
        self._has_prefill = False

    def open_step(self, now: int) -> list[str]:
        """The requests that have been woken since the last."""
        self._now, self._has_prefill = now, False
        woken = self._lender.take_woken()
        for request, run in self._at_forks:
            is_there = run.expected_until >= now  # it has not ended or been preempted
            fork = self._kv.save_state(request, run, now) if is_there else None
            self._lender.note_fork(run, run.scheduled, fork)
        self._at_forks.clear()
        return [sheet.req_id for sheet in woken]

    def must_hold_back(self) -> bool:
        """Were no blocks left for siblings, they would evict what they wait for."""
        self._advance_started()
        awaited = self._lender.awaited_blocks
        return awaited > 0 and awaited >= AWAITED_SHARE * self._kv.num_free_blocks()

    def may_start(self, sheet: ScoreSheet, num_requests: int) -> bool:
        """For a request at the front of the queue. If False, it will be woken."""
        self._advance_started()
        if not self._lender.consider(sheet, self._now, num_requests):
            return False
        assert sheet.loan is not None
        if self._kv.is_being_filled(sheet.loan):
            self._lender.put_off(sheet)
            return False
        return True

    def note_cut(
        self, request: Request, sheet: ScoreSheet, start: int, end: int
    ) -> None:
        self._cuts.append((request, sheet, start, end))

    def advance(self, request: Request, sheet: ScoreSheet, start: int, end: int) -> Run:
        """The request computes positions [start, end) in this step."""
        count, skipped = self._tally.count, sheet.would_skip * self._observes
        if loan := sheet.loan:
            borrowed_rows = sheet.next_row - loan.pieces[0].start if loan.pieces else 0
            count("scored_rows", "cache", amount=borrowed_rows)
            if not request.num_preemptions:
                count("prompt_tokens", "reuse", amount=max(start, skipped))
            self._lender.take_loan(sheet, self._now)
        run, self._has_prefill = sheet.run, True
        assert run is not None
        if end > run.scheduled:
            computed = min(end, sheet.num_prompt_tokens) - max(start, skipped)
            count("prompt_tokens", "computed", amount=max(computed, 0))
            self._lender.advance(run, end, self._now)
            if run.is_lent:
                self._kv.follow(request, run, loan)
            if end in run.forks and run.forks[end] is None:
                self._at_forks.append((request, run))
        return run

    def close_step(self, is_idle: bool) -> None:
        """`is_idle`: no request is running, so no KV block will come free."""
        for request, sheet, _, _ in self._cuts:
            if request.status != RequestStatus.RUNNING and not self._has_prefill:
                self._take_less(sheet, is_idle)
        self._cuts.clear()
        self._kv.keep_copied_blocks()

    def _take_less(self, sheet: ScoreSheet, is_idle: bool) -> None:
        """vLLM found no blocks for it. A copy takes more than stock would have."""
        if (loan := sheet.loan) is None or not loan.position:
            return
        alone = self._lender.ledger.blocks_to_resume(0, sheet.num_prompt_tokens)
        if is_idle or alone <= self._kv.num_free_blocks():
            sheet.may_take_kv, sheet.may_copy = sheet.may_copy, False

    def _advance_started(self) -> None:
        """A request may borrow from those that are ahead of it in this very step."""
        for request, sheet, start, end in self._cuts:
            is_sure = sheet.loan is not None or not self._limits.may_stall
            if request.status == RequestStatus.RUNNING and is_sure:
                self.advance(request, sheet, start, end)
        self._cuts.clear()

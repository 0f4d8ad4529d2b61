"""A scoring request's way through the scheduler: what it borrows, computes and gets."""

from typing import Any, NamedTuple

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from admission.controller.plan import StepPlan
from admission.engine import messages, recovery, translate
from admission.engine.kv_blocks import KVBlocks
from admission.reuse.lender import Lender
from admission.reuse.run import Run
from admission.reuse.sheet import Loan, ScoreSheet

# Waiting siblings may count on this share of the free KV blocks. The rest is for
# those of them that the step has not reached yet.
AWAITED_SHARE = 0.75


class Step(NamedTuple):
    """What we keep of a step until its output returns."""

    plan: StepPlan
    # The run of each scoring request. It outlives an abort, as others may await it.
    runs: dict[str, Run]
    # Those whose prompt ends here: their scores must leave with the first new token.
    finishing: list[str]
    # In observe mode, the estimate for vLLM's own sampling stage.
    stock_bytes: int = 0


class ScoringRequests:
    """Without `has_our_scorer`, vLLM's scorer computes and joins every row itself.

    Nothing is then borrowed, and we only follow the requests in order to count.
    """

    def __init__(
        self, scheduler: Any, lender: Lender, kv: KVBlocks, has_our_scorer: bool
    ) -> None:
        self.has_our_scorer = has_our_scorer
        self._scheduler = scheduler
        self._sheet_of = scheduler.controller.sheet_of
        self._tally = scheduler.tally
        self._lender = lender
        self._kv = kv
        # This step's chunks that vLLM has sized, as (request, sheet, start, end).
        self._chunks: list[tuple[Request, ScoreSheet, int, int]] = []
        self._blocks_awaited = 0

    # While a step is scheduled.

    def waits_for_sibling(self, sheet: ScoreSheet) -> bool:
        """For a request at the front of the queue. If False, its loan is settled."""
        scheduler = self._scheduler
        # It may borrow from those that are ahead of it in this very step.
        for chunk in self._chunks:
            if self._kv.was_allocated(*chunk[:2]):
                self.advance(*chunk)
        self._chunks.clear()
        # Those that wait to copy a block need blocks of their own in the next step.
        # Were none left, they would evict the very blocks that they wait for.
        if (
            self._blocks_awaited
            and self._blocks_awaited >= AWAITED_SHARE * self._kv.num_free_blocks()
        ):
            return True

        num_waiting = len(scheduler.requests) - len(scheduler.running)
        loan = self._lender.offer(sheet, scheduler.current_step, num_waiting)
        if not self.has_our_scorer:
            if scheduler.controller.policy.mode == "observe":
                sheet.would_skip = loan.later_position
            loan = Loan(sheet.next_row)
        if loan.waits_to_copy:
            self._blocks_awaited += self._kv.blocks_from(loan.later_position, sheet)
        sheet.loan = None if loan.is_worth_waiting else loan
        return loan.is_worth_waiting

    def note_chunk(self, request: Request, start: int, end: int) -> None:
        if sheet := self._sheet_of(request.request_id):
            self._chunks.append((request, sheet, start, end))

    def advance(self, request: Request, sheet: ScoreSheet, start: int, end: int) -> Run:
        """The request computes positions [start, end) in this step."""
        now, count = self._scheduler.current_step, self._tally.count
        if sheet.loan:
            borrowed_rows = sum(piece.end - piece.start for piece in sheet.loan.pieces)
            count("scored_rows", "cache", amount=borrowed_rows)
            skipped = 0 if request.num_preemptions else max(start, sheet.would_skip)
            count("prompt_tokens", "reuse", amount=skipped)
            self._lender.admit(sheet, now)
        run = sheet.run
        assert run is not None
        if end > run.scheduled:
            run.scheduled, run.last_scheduled = end, now
            computed = min(end, sheet.num_prompt_tokens) - max(start, sheet.would_skip)
            count("prompt_tokens", "computed", amount=max(computed, 0))
            if run.is_lent:
                self._kv.follow(request, run, start, now)
        return run

    def close_step(self) -> None:
        self._chunks, self._blocks_awaited = [], 0
        self._kv.keep_copied_blocks()

    def note_preempted(self, request: Request) -> None:
        if (sheet := self._sheet_of(request.request_id)) and sheet.run:
            sheet.run.is_running = False
            if not self.has_our_scorer:
                sheet.start_over()

    # When it returns.

    def collect(self, step: Step, output: ModelRunnerOutput) -> None:
        """Store the step's rows, and put finished prompts' scores in its output."""
        if not self.has_our_scorer:
            rows = step.plan.load.scoring_rows
            self._tally.count("scored_rows", "computed", amount=rows)
            return
        for index in range(len(step.plan.jobs)):
            self._store_rows(step, index, output)
        for req_id in step.finishing:
            if sheet := self._sheet_on(req_id, step.runs[req_id]):
                self._hand_over(self._scheduler.requests[req_id], sheet, output)

    def end_finished(self, step: Step) -> None:
        """A request's scores leave with its first token. After that it only decodes."""
        for req_id in step.finishing:
            request = self._scheduler.requests.get(req_id)
            if request and request.num_output_tokens and self._sheet_of(req_id):
                self._scheduler.controller.end_scoring(req_id)
                request.prefix_cache_hit_limit = request.get_prefix_cache_hit_limit()

    def _store_rows(self, step: Step, index: int, output: ModelRunnerOutput) -> None:
        scheduler, job = self._scheduler, step.plan.jobs[index]
        columns = messages.take_columns(output, index, job.output)
        if columns and translate.has_nan(columns):
            self._lender.tree.clear()  # or each borrower would have to be redone
        for (req_id, start, end), rows in job.span_rows():
            if (run := step.runs[req_id]).has_failed:
                continue
            if columns:
                run.fill({name: values[rows] for name, values in columns.items()})
                self._tally.count("scored_rows", "computed", amount=end - start)
                continue
            run.has_failed = True
            if self._sheet_on(req_id, run):
                request, is_floor = scheduler.requests[req_id], step.plan.is_floor
                recovery.redo_after_failure(scheduler, request, run.filled, is_floor)

    def _hand_over(
        self, request: Request, sheet: ScoreSheet, output: ModelRunnerOutput
    ) -> None:
        if sheet.drop_failed_rows():  # a lender's step failed
            recovery.redo(self._scheduler, request)
            return
        columns = sheet.joined()
        # Masked attention spreads a NaN backwards, so it may be another prompt's.
        if sheet.has_borrowed and translate.has_nan(columns):
            recovery.redo_alone(self._scheduler, request, sheet)
        else:
            messages.put_scores(output, request, columns)

    def _sheet_on(self, req_id: str, run: Run) -> ScoreSheet | None:
        """None if the request has ended, or been redone, since it began this run."""
        sheet = self._sheet_of(req_id)
        return sheet if sheet and sheet.run is run else None

"""Which request may borrow which rows, and when it should wait for them."""

import logging
from collections import OrderedDict

from admission.reuse.blocks import BlockLedger
from admission.reuse.run import Run
from admission.reuse.sheet import Loan, Piece, ScoreSheet
from admission.reuse.tree import Node, ScoreTree

logger = logging.getLogger("vllm.admission")

# With `cache.size: 0` the tree has this much, to find the KV below start rows.
KV_ONLY_BYTES = 16 << 20
# A call that has been forgotten counts as arriving anew, which only costs reuse.
REMEMBERED_CALLS = 4096
# A saving that is worth a wait, whatever else the request has to compute.
USEFUL_TOKENS = 4
# A step that copies KV blocks takes the host about this much longer.
COPY_SHARE = 0.1
# Earlier than any step, known or not.
ANY_STEP = -1

Path = list[tuple[Node, int]]


class Lender:
    """A request may borrow a row, and the KV beneath it, in two cases only.

    Either the row was scheduled after the request's call reached the engine, so
    that stock vLLM could have computed it then. Or the engine is sealed: only
    vLLM's code has ever touched the model, so the row's age does not matter.
    """

    def __init__(self, ledger: BlockLedger, cache_bytes: int, step_tokens: int) -> None:
        self.ledger = ledger
        self.tree = ScoreTree(cache_bytes or KV_ONLY_BYTES)
        self.is_sealed = True
        # How many tokens the model computes in the time that any step takes.
        self.step_tokens = step_tokens
        self._cache_bytes = cache_bytes
        self._arrival_steps: OrderedDict[str, int] = OrderedDict()
        self._changed_at = ANY_STEP
        self._last_wait_step = ANY_STEP

    def unseal(self, cause: str) -> None:
        if self.is_sealed:
            self.is_sealed = False
            logger.info(
                "vllm-admission: the model could change unannounced, because %s; so "
                "scores are reused only within a call and among calls in flight",
                cause,
            )

    def forget(self, now: int) -> None:
        """The model is known to have changed since step `now`."""
        self.tree.clear()
        self._changed_at = now

    def resize(self, cache_bytes: int) -> None:
        if self._cache_bytes and not cache_bytes:
            self.tree.clear()
        self._cache_bytes = cache_bytes
        self.tree.resize(cache_bytes or KV_ONLY_BYTES)

    def arrival_step(self, call: str | None, now: int) -> int:
        """The prompts of one call arrive with the first."""
        if call is None:
            return now
        step = self._arrival_steps[call] = self._arrival_steps.pop(call, now)
        if len(self._arrival_steps) > REMEMBERED_CALLS:
            self._arrival_steps.popitem(last=False)
        return step

    def too_old(self, sheet: ScoreSheet) -> int:
        """The last step whose work this request may not borrow."""
        if self.is_sealed and sheet.trusts_seal:
            return ANY_STEP
        return max(sheet.arrival_step, self._changed_at)

    def offer(self, sheet: ScoreSheet, now: int, num_waiting: int) -> Loan:
        """What a request can borrow in step `now`, of `num_waiting` in the queue."""
        # As in stock, a prompt that the change preempted is scored from its start.
        if sheet.pieces and sheet.pieces[-1].run.admitted <= self._changed_at:
            sheet.start_over()
        sheet.drop_failed_rows()
        sheet.loan = sheet.run = None
        loan = Loan(sheet.next_row)
        if not (sheet.may_borrow and (path := self.tree.path(sheet.prompt))):
            return loan

        # Others in the queue probably save about as much as this request does.
        step_cost = self.step_tokens / max(num_waiting, 1)
        loan.pieces = self._rows(sheet, path, after_waiting=False)
        loan.end_row = loan.pieces[-1].end if loan.pieces else loan.end_row
        position, run = self._kv(sheet, path, loan.end_row, now, after_waiting=False)
        if 0 < (tail := position % self.ledger.block_size) < COPY_SHARE * step_cost:
            position, run = self._kv(
                sheet, path, position - tail, now, after_waiting=False
            )
        if run and self.ledger.lends_blocks:
            loan.position, loan.kv_step = position, run.step
            loan.block_ids = self.ledger.block_ids(run.blocks, position)

        loan.later_position = position
        if path[-1][1] > position:
            pieces = self._rows(sheet, path, after_waiting=True)
            end_row = pieces[-1].end if pieces else sheet.next_row
            later, leader = self._kv(sheet, path, end_row, now, after_waiting=True)
            saved, left = later - position, sheet.num_prompt_tokens - later
            # Others may in turn wait for what it has left, so a trifle is not enough.
            if leader and saved >= min(left, USEFUL_TOKENS):
                # A step that is added for one request is free for the rest.
                pays = saved >= step_cost or self._last_wait_step == now
                if _is_worth_waiting_for(leader, sheet, now, pays):
                    loan.later_position, loan.is_worth_waiting = later, True
                    loan.waits_to_copy = later <= leader.scheduled
                    self._last_wait_step = now
        return loan

    def admit(self, sheet: ScoreSheet, now: int) -> Run:
        """vLLM has admitted the request. Take its loan, and offer its run to others."""
        loan, sheet.loan = sheet.loan, None
        assert loan is not None, "every admission follows an offer"
        sheet.pieces += loan.pieces
        sheet.has_borrowed |= bool(loan.pieces or loan.position)
        step = loan.kv_step if loan.position else now
        run = sheet.run = Run(sheet.prompt, loan.end_row, step, admitted=now)
        kv_bytes, score_bytes = run.kv_bytes(), run.score_bytes()
        # One run must not push everything else out.
        fits = kv_bytes + score_bytes <= self._cache_bytes // 2
        run.lends_scores = fits and sheet.prompt.scope is not None
        run.size_bytes = kv_bytes + score_bytes * run.lends_scores
        if run.is_lent:
            self.tree.add(run, loan.position)
        return run

    def _rows(self, sheet: ScoreSheet, path: Path, after_waiting: bool) -> list[Piece]:
        """The request's next rows, for as far as others have them without a gap."""
        pieces: list[Piece] = []
        row, too_old = sheet.next_row, self.too_old(sheet)
        for node, path_end in path:
            if path_end <= row:
                continue
            run = node.scores
            if run is None or run.step <= too_old or run.first_row > row:
                break
            end = min(path_end, run.scores_end(after_waiting))
            if end <= row or not run.prompt.answers(sheet.prompt):
                break
            start = pieces.pop().start if pieces and pieces[-1].run is run else row
            pieces.append(Piece(run, start, end))
            row = end
            if end < path_end:
                break
        return pieces

    def _kv(
        self, sheet: ScoreSheet, path: Path, limit: int, now: int, after_waiting: bool
    ) -> tuple[int, Run | None]:
        """The furthest position up to `limit` to resume at, and who has its KV."""
        # vLLM computes the last token of every prompt, for its first new token.
        limit = min(limit, sheet.num_prompt_tokens - 1)
        position, best, too_old = 0, None, self.too_old(sheet)
        for node, path_end in reversed(path):
            if (end := min(path_end, limit)) <= position:
                break
            if (run := node.kv).step <= too_old:
                continue
            end = min(end, run.kv_end(after_waiting))
            if end > run.scheduled:
                end = self.ledger.round_down(end)
            else:
                end = self.ledger.resumable_end(run.blocks, end, now + after_waiting)
            if end > position:
                position, best = end, run
        return position, best


def _is_worth_waiting_for(
    leader: Run, sheet: ScoreSheet, now: int, is_extra_step_worth_it: bool
) -> bool:
    if not leader.is_running:
        return False
    if leader.scheduled < leader.prompt.end_row:
        # There will be another step anyway, unless the leader is held back.
        return leader.prompt.priority <= sheet.prompt.priority
    # It writes its last block in this step, so that can be copied in the next.
    return leader.last_scheduled == now and is_extra_step_worth_it

"""What each request borrows: planned once, and awaited without being examined."""

import heapq
import itertools
import math
from collections import Counter

from admission.reuse.blocks import BlockLedger
from admission.reuse.forks import Arrivals, worthwhile_forks
from admission.reuse.planner import Planner, Start
from admission.reuse.run import Fork, Run
from admission.reuse.sheet import Loan, Piece, ScoreSheet
from admission.reuse.tree import ScoreTree
from admission.reuse.trust import Trust

# With `cache.size: 0` the tree has this much, to find the KV below start rows.
KV_ONLY_BYTES = 16 << 20


class Lender:
    """A request plans when its turn first comes, since only then is it known which
    others go before it. From then on its own run is in the tree, for others to plan on.

    It plans again only if what it counted on is gone.
    """

    def __init__(
        self,
        ledger: BlockLedger,
        trust: Trust,
        cache_bytes: int,
        step_tokens: int,
        only_foresees: bool = False,
    ) -> None:
        self.ledger, self.trust = ledger, trust
        self.tree = ScoreTree(cache_bytes or KV_ONLY_BYTES)
        # How many tokens the model computes in the time that any step takes.
        self.step_tokens = step_tokens
        # The KV blocks that the next step will need for what has been woken or forked.
        self.awaited_blocks = 0
        self._cache_bytes = cache_bytes
        # In observe mode no request waits, and each computes all its tokens.
        self._only_foresees = only_foresees
        self._arrivals = Arrivals()
        self._woken: list[ScoreSheet] = []
        self._order = itertools.count(1)

    def forget(self, now: int) -> None:
        """The model is known to have changed since step `now`."""
        self.tree.clear()
        self.trust.changed_at = now

    def resize(self, cache_bytes: int) -> None:
        if self._cache_bytes and not cache_bytes:
            self.tree.clear()
        self._cache_bytes = cache_bytes
        self.tree.resize(cache_bytes or KV_ONLY_BYTES)

    def stale_until(self, sheet: ScoreSheet) -> int:
        return self.trust.stale_until(sheet.call, sheet.trusts_seal)

    # A request's way, in order.

    def note_arrival(self, sheet: ScoreSheet) -> None:
        if self.ledger.num_states and sheet.may_borrow:
            prompt = sheet.prompt
            gets_rows = self._cache_bytes and prompt.answers(prompt)
            last = sheet.num_prompt_tokens - 1 if gets_rows else prompt.first_row
            sheet.arrival = self._arrivals.add(prompt, last)

    def consider(self, sheet: ScoreSheet, now: int, num_requests: int) -> bool:
        """Its turn has come. If True, its loan is settled; if not, it will be woken."""
        if sheet.loan is None or not self._holds(sheet, sheet.loan, now):
            self._plan(sheet, now, num_requests)
        loan = sheet.loan
        assert loan is not None
        must_wait = not self._only_foresees and self._wait(sheet, loan, now)
        if not must_wait:
            self._wake(sheet)  # its followers, if its turn came unawaited
            loan.run.expected_until = now
        return not must_wait

    def put_off(self, sheet: ScoreSheet) -> None:
        """Park a request whose loan is settled, until the next step."""
        assert sheet.loan is not None
        sheet.loan.run.park()
        self._wake(sheet)

    def take_woken(self) -> list[ScoreSheet]:
        woken, self._woken, self.awaited_blocks = self._woken, [], 0
        return woken

    def take_loan(self, sheet: ScoreSheet, now: int) -> None:
        """vLLM has started the request, which now takes its loan."""
        loan, sheet.loan = sheet.loan, None
        assert loan is not None, "every start follows `consider`"
        self._leave_arrivals(sheet)
        sheet.pieces += loan.pieces
        sheet.has_borrowed |= bool(loan.pieces or loan.position)
        run = sheet.run = loan.run
        run.began_in, run.expected_until = now, math.inf
        if not self._only_foresees:
            run.step = loan.kv_step if loan.position else now

    def advance(self, run: Run, end: int, now: int) -> None:
        """The run's tokens up to `end` are scheduled."""
        run.written, run.scheduled = run.written_before(now), end
        run.last_scheduled = now
        if self._only_foresees:
            passed = [p for p in run.forks if run.written < p <= end]
            run.forks |= dict.fromkeys(passed, Fork([], now + 1))
        elif end in run.forks:
            self.awaited_blocks += self.ledger.num_states
        self._wake_waiters(run, (end, False))

    def note_fork(self, run: Run, position: int, fork: Fork | None) -> None:
        """Its state there is being saved, or with None it could not be."""
        if fork:
            run.forks[position] = fork
        else:
            del run.forks[position]
        self._wake_waiters(run, (position, True))

    def stop(self, sheet: ScoreSheet) -> None:
        """The request goes no further with its run or its plan."""
        if run := sheet.loan.run if sheet.loan else sheet.run:
            self._wake(sheet)  # to plan again
            run.expected_until = -math.inf
            self._wake_waiters(run, (math.inf, True))
        sheet.loan = None

    def close(self, sheet: ScoreSheet) -> None:
        """The request has its scores, or has ended without them."""
        self.stop(sheet)
        self._leave_arrivals(sheet)
        sheet.close()

    # Planning.

    def _plan(self, sheet: ScoreSheet, now: int, num_requests: int) -> None:
        self.stop(sheet)
        # As in stock, a prompt that the change preempted is scored from its start.
        if sheet.pieces and sheet.pieces[-1].run.began_in <= self.trust.changed_at:
            sheet.start_over()
        sheet.drop_failed_rows()
        sheet.run, prompt = None, sheet.prompt
        sheet.turn = sheet.turn or next(self._order)
        # Others that are here probably save about as much, and share a step's cost.
        step_cost = self.step_tokens / max(num_requests, sheet.call.num_prompts)
        planner = Planner(self.ledger, sheet, self.stale_until(sheet), now, step_cost)
        path = {} if prompt.scope is None else self.tree.path(prompt)
        pieces = planner.rows(path) if sheet.may_borrow else []
        # vLLM computes the last token of every prompt, for its first new token.
        limit = pieces[-1].end if pieces else sheet.next_row
        limit = min(limit, sheet.num_prompt_tokens - 1)
        start = planner.start(path, limit) if sheet.takes_kv else Start()
        pieces = _without_waiting(pieces, start.position)

        first_row = pieces[-1].end if pieces else sheet.next_row
        run = Run(prompt, first_row, start.parent.step if start.parent else now)
        run.turn, run.wait_steps = sheet.turn, start.wait_steps
        if sheet.arrival and sheet.may_wait:
            partings = self._arrivals.partings(prompt, sheet.arrival, start.position)
            # Where it parts from an earlier prompt, later ones may part too.
            partings[min(limit, max(path.values(), default=0))] += 1
            run.forks = dict.fromkeys(self._forks(sheet, partings, start, step_cost))
        if self._only_foresees:
            sheet.loan, sheet.would_skip = Loan(run), start.position
        else:
            sheet.loan = Loan(run, pieces, pieces, start.parent, start.position)

        # One run must not push everything else out.
        kv_bytes, score_bytes = run.kv_bytes(), run.score_bytes()
        if prompt.scope is not None and kv_bytes <= self.tree.capacity_bytes // 2:
            fits = kv_bytes + score_bytes <= self._cache_bytes // 2
            run.lends_scores = fits and prompt.labels is None
            run.size_bytes = kv_bytes + score_bytes * run.lends_scores
            # Below a start row, KV is of use to siblings even without scores.
            run.is_lent = run.lends_scores or prompt.first_row > 0
        if run.is_lent:
            # A hybrid's earlier forks stay with the runs that have them.
            computes_all = self._only_foresees and not self.ledger.num_states
            self.tree.add(run, path, 0 if computes_all else start.position)
        else:
            run.forks = {}

    def _forks(
        self, sheet: ScoreSheet, partings: Counter[int], start: Start, step_cost: float
    ) -> list[int]:
        inside: Counter[int] = Counter()
        for position, count in partings.items():
            position = min(position, sheet.num_prompt_tokens - 1)
            # vLLM copies a state for its borrower only if it lies inside a block.
            position -= position % self.ledger.block_size == 0
            if position > start.position:
                inside[position] += count
        return worthwhile_forks(inside, start.position, 2 * step_cost, self.step_tokens)

    def _holds(self, sheet: ScoreSheet, loan: Loan, now: int) -> bool:
        """Whether all that the plan counted on is still there, or still on its way."""
        stale_until, position = self.stale_until(sheet), loan.planned_position
        if loan.run.step <= self.trust.changed_at:
            return False
        if parent := loan.parent:
            is_copied = position % self.ledger.block_size
            if not sheet.takes_kv or (is_copied and not sheet.may_copy):
                return False
            if self.ledger.num_states:
                if position not in parent.forks:
                    return False
                fork = parent.forks[position]
                if not (fork.is_intact if fork else _is_coming(parent, sheet, now)):
                    return False
            if position <= parent.scheduled:
                if self.ledger.intact_end(parent.blocks, position) < position:
                    return False
            elif not _is_coming(parent, sheet, now):
                return False
            if parent.step <= stale_until:
                return False
        return all(
            run.step > stale_until
            and not (run.has_failed and run.filled < end)
            and (end <= run.scheduled or _is_coming(run, sheet, now))
            for run, _, end in loan.unscheduled_pieces
        )

    # Waiting.

    def _wait(self, sheet: ScoreSheet, loan: Loan, now: int) -> bool:
        """Have the request woken when the next thing that it lacks is there."""
        parent, position = loan.parent, loan.planned_position
        is_copied = bool(position % self.ledger.block_size)
        if parent:
            needs_state = bool(self.ledger.num_states)
            fork = parent.forks[position] if needs_state else None
            if position > parent.scheduled or (needs_state and fork is None):
                self._wait_for(sheet, parent, (position, needs_state), is_copied)
                return True
            # Copies are made before a step's forward pass, and all at once.
            is_new = (
                fork.saved_in == now if fork else position > parent.written_before(now)
            )
            if is_copied and is_new:
                self.put_off(sheet)
                return True
        loan.unscheduled_pieces = [
            piece
            for piece in loan.unscheduled_pieces
            if piece.end > piece.run.scheduled
        ]
        for run, _, end in loan.unscheduled_pieces[-1:]:
            self._wait_for(sheet, run, (end, False), is_copied=False)
        return bool(loan.unscheduled_pieces)

    def _wait_for(
        self, sheet: ScoreSheet, run: Run, goal: tuple[int, bool], is_copied: bool
    ) -> None:
        assert sheet.loan is not None
        sheet.loan.run.park()
        if is_copied or not run.is_parked:
            heapq.heappush(run.waiters, (goal, next(self._order), sheet))
        else:  # it can run in the same step as that one
            run.followers.append(sheet)

    def _wake_waiters(self, run: Run, reached: tuple[float, bool]) -> None:
        while run.waiters and run.waiters[0][0] <= reached:
            self._wake(heapq.heappop(run.waiters)[-1])

    def _wake(self, first: ScoreSheet) -> None:
        sheets = [first]
        for sheet in sheets:
            if (loan := sheet.loan) and loan.run.is_parked:
                loan.run.is_parked = False
                self._woken.append(sheet)
                self.awaited_blocks += self.ledger.blocks_to_resume(
                    loan.planned_position, sheet.num_prompt_tokens
                )
                sheets += loan.run.take_followers()

    def _leave_arrivals(self, sheet: ScoreSheet) -> None:
        if sheet.arrival:
            self._arrivals.remove(sheet.arrival)
            sheet.arrival = b""


def _is_coming(run: Run, sheet: ScoreSheet, now: int) -> bool:
    return sheet.may_wait and now <= run.expected_until


def _without_waiting(pieces: list[Piece], position: int) -> list[Piece]:
    """Past the place where a request resumes, no row is worth a wait."""
    for index, (run, start, end) in enumerate(pieces):
        if (there := max(run.scheduled, position)) < end:
            return [*pieces[:index], *[Piece(run, start, there)] * (there > start)]
    return pieces

"""Finds a request's parent, and the token where they part."""

from typing import NamedTuple

from admission.reuse.blocks import BlockLedger
from admission.reuse.run import Run
from admission.reuse.sheet import Piece, ScoreSheet
from admission.reuse.tree import Path

# No request is further than this many steps of waiting from a running one. In a
# longer chain, the steps would cost more than the tokens that they save.
MAX_WAIT_STEPS = 8
# A step that copies KV blocks takes the host about this much longer.
COPY_SHARE = 0.1
# Others may in turn wait for what a request has left, so it waits only to save this
# share of that.
USEFUL_SHARE = 0.05


class Start(NamedTuple):
    """Where a forward pass begins, on whose KV, and how many steps from now."""

    position: int = 0
    parent: Run | None = None
    wait_steps: int = 0


class Planner(NamedTuple):
    """For one request, in step `now`."""

    ledger: BlockLedger
    sheet: ScoreSheet
    stale_until: int
    now: int
    # The tokens that it must save to be worth its share of one more step.
    step_cost: float

    def rows(self, path: Path) -> list[Piece]:
        """Its next rows, for as far as others have or plan them without a gap."""
        pieces: list[Piece] = []
        prompt, row, last = self.sheet.prompt, self.sheet.next_row, None
        for node, path_end in path.items():
            if path_end <= row:
                continue
            if (run := node.scores) is None or run.first_row > row:
                break
            if run is not last and (
                run.step <= self.stale_until or not run.prompt.answers(prompt)
            ):
                break
            end = path_end
            if run.has_failed or run.scheduled < end:
                end = min(end, run.filled if run.has_failed else self._reach(run))
                if end <= row:
                    break
            pieces.append(Piece(run, pieces.pop().start if run is last else row, end))
            row, last = end, run
            if end < path_end:
                break
        return pieces

    def start(self, path: Path, limit: int) -> Start:
        """The place up to `limit` that saves most, less the cost of waiting for it."""
        best, most_saved, last = Start(), 0.0, None
        for node, path_end in reversed(path.items()):
            if (end := min(path_end, limit)) <= most_saved:
                break
            if (run := node.kv) is last or run.step <= self.stale_until:
                continue
            last = run
            for position in self._positions(run, min(end, self._reach(run))):
                if position <= most_saved:
                    break
                start = Start(position, run, self._wait_steps(run, position))
                if (saved := self._saved_tokens(start)) > most_saved:
                    best, most_saved = start, saved
        return best

    def _reach(self, run: Run) -> int:
        """How far the run has got, or will get if this request waits for it."""
        may_wait = (
            self.sheet.may_wait
            and self.now <= run.expected_until
            # Or two that have lost their parent would each plan on the other in turn.
            and (run.has_begun or run.turn < self.sheet.turn)
            and run.prompt.priority <= self.sheet.prompt.priority
        )
        return run.prompt.end_row if may_wait else run.scheduled

    def _positions(self, run: Run, end: int) -> list[int]:
        """Where a request could resume on this run, the furthest first."""
        ledger, may_copy = self.ledger, self.sheet.may_copy
        if ledger.num_states:
            forks = [p for p in reversed(run.forks) if p <= end and may_copy]
            return [p for p in forks if self._has_fork(run, p)]
        ends = [end] if ledger.can_copy and may_copy else []
        ends.append(end - end % ledger.block_size)
        return [
            p if p > run.scheduled else ledger.intact_end(run.blocks, p) for p in ends
        ]

    def _has_fork(self, run: Run, position: int) -> bool:
        if (fork := run.forks[position]) is None:
            return self.now <= run.expected_until
        return (
            fork.is_intact and self.ledger.intact_end(run.blocks, position) == position
        )

    def _wait_steps(self, run: Run, position: int) -> int:
        steps = 0 if run.has_begun else run.wait_steps
        if self.ledger.num_states:
            # One step computes the state, and the next saves it.
            fork = run.forks[position]
            return steps + (2 if fork is None else max(fork.saved_in + 1 - self.now, 0))
        is_copied = position % self.ledger.block_size
        return steps + bool(is_copied and position > run.written_before(self.now))

    def _saved_tokens(self, start: Start) -> float:
        position, _, wait_steps = start
        if wait_steps > (MAX_WAIT_STEPS if self.sheet.may_wait else 0):
            return 0
        left = self.sheet.num_prompt_tokens - position
        cost = wait_steps * (self.step_cost + USEFUL_SHARE * left)
        if position % self.ledger.block_size:
            cost += COPY_SHARE * self.step_cost
        return position - cost

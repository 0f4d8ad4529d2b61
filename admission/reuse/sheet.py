"""One request's scores, joined from its own steps and from other requests'."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from admission.reuse.blocks import UNKNOWN_STEP
from admission.reuse.run import Columns, Prompt, Run
from admission.reuse.trust import Call


class Piece(NamedTuple):
    """Rows [start, end), which are in a run or are on their way to it."""

    run: Run
    start: int
    end: int


@dataclass(slots=True)
class Loan:
    """What a waiting request will borrow once vLLM starts it."""

    # Its own, which computes the rest.
    run: Run
    pieces: list[Piece] = field(default_factory=list)
    unscheduled_pieces: list[Piece] = field(default_factory=list)
    parent: Run | None = None
    planned_position: int = 0
    # Where its forward pass starts in the end, on KV that was computed in `kv_step`.
    position: int = 0
    kv_step: int = UNKNOWN_STEP


@dataclass(slots=True, eq=False)
class ScoreSheet:
    """Pieces outlast a preemption, so that no row is scored twice."""

    req_id: str
    prompt: Prompt
    num_prompt_tokens: int
    call: Call
    # With an adapter, say, the model can change in a sealed engine too.
    trusts_seal: bool = True
    may_borrow: bool = True
    # A request gives these up rather than be kept from running.
    may_wait: bool = True
    may_copy: bool = True
    may_take_kv: bool = True
    has_borrowed: bool = False
    turn: int = 0  # see `Run.turn`; 0 before its first plan
    pieces: list[Piece] = field(default_factory=list)
    # The first is set from its plan until it is started, the second while it runs.
    loan: Loan | None = None
    run: Run | None = None
    # Its entry among the `Arrivals`, if it has one.
    arrival: bytes = b""
    # In observe mode, how many tokens reuse would have let it skip.
    would_skip: int = 0

    @property
    def takes_kv(self) -> bool:
        return self.may_borrow and self.may_take_kv

    @property
    def next_row(self) -> int:
        """The first row that is neither scheduled nor borrowed."""
        pieces = (self.loan and self.loan.pieces) or self.pieces
        return pieces[-1].end if pieces else self.prompt.first_row

    @property
    def borrowed_rows(self) -> int:
        """With those that it is about to borrow."""
        if self.run:
            return (
                self.run.first_row - self.prompt.first_row if self.has_borrowed else 0
            )
        return self.next_row - self.prompt.first_row

    def tokens_to_fork(self, position: int, num_tokens: int) -> int:
        """How many of these tokens come before its next fork; 0 if they reach none."""
        run = self.loan.run if self.loan else self.run
        tokens = (fork - position for fork in (run.forks if run else ()))
        return next((n for n in tokens if 0 < n <= num_tokens), 0)

    def add_own_rows(self, run: Run, rows: int) -> None:
        start, end = self.next_row, self.next_row + rows
        if self.pieces and self.pieces[-1].run is run:
            start = self.pieces.pop().start
        if end > start:
            self.pieces.append(Piece(run, start, end))

    def drop_failed_rows(self, all_are_due: bool = False) -> bool:
        """Give up the rows from the first that will never come. True if any."""
        for index, (run, start, end) in enumerate(self.pieces):
            if run.filled < end and (run.has_failed or all_are_due):
                kept = [Piece(run, start, run.filled)] if run.filled > start else []
                self.pieces[index:] = kept
                return True
        return False

    def start_over(self) -> None:
        self.pieces, self.has_borrowed = [], False

    def close(self) -> None:
        """The tree may keep its runs, but not what it has not been charged for."""
        self.prompt.labels = None
        if self.prompt.has_ids_for_each_row:
            self.prompt.given_ids = None
        for run, _, _ in self.pieces:
            if not run.lends_scores:
                run.has_failed, run.columns = True, {}

    def joined(self) -> Columns:
        """All the rows, in arrays that share no memory with the tree."""
        if len(self.pieces) == 1 and not (run := self.pieces[0].run).lends_scores:
            return run.columns
        output = self.prompt.output
        width, joined = 1 + output.top_k, {}
        cuts = [
            (run.columns, start - run.first_row, end - run.first_row)
            for run, start, end in self.pieces
        ]
        for name in output.all_columns:
            if name in ("token_ids", "logprobs"):  # the lender's k may be wider
                parts = [columns[name][a:b, :width] for columns, a, b in cuts]
            else:
                parts = [columns[name][a:b] for columns, a, b in cuts]
            joined[name] = np.concatenate(parts)
        return joined

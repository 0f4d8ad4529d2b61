"""One request's scores, joined from its own steps and from other requests'."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from admission.reuse.blocks import UNKNOWN_STEP
from admission.reuse.run import Columns, Prompt, Run


class Piece(NamedTuple):
    """Rows [start, end), which are in a run or are on their way to it."""

    run: Run
    start: int
    end: int


@dataclass(slots=True)
class Loan:
    """What a waiting request will borrow, if vLLM admits it in this step."""

    # The first row that it would still have to score itself.
    end_row: int
    pieces: list[Piece] = field(default_factory=list)
    # Its forward pass would start here, on KV that was computed in `kv_step`.
    position: int = 0
    kv_step: int = UNKNOWN_STEP
    block_ids: list[list[int | None]] = field(default_factory=list)
    # Where it would start if it first let running requests get ahead.
    later_position: int = 0
    is_worth_waiting: bool = False
    # Only for one step, until a block that is being written can be copied.
    waits_to_copy: bool = False


@dataclass(slots=True, eq=False)
class ScoreSheet:
    """Pieces outlast a preemption, so that no row is scored twice."""

    prompt: Prompt
    num_prompt_tokens: int
    # The last step scheduled before the request's call reached the engine.
    arrival_step: int = 0
    # With an adapter or `extra_args`, the model can change in a sealed engine too.
    trusts_seal: bool = True
    may_borrow: bool = True
    has_borrowed: bool = False
    pieces: list[Piece] = field(default_factory=list)
    # The first is set while it is being considered, the second while it runs.
    loan: Loan | None = None
    run: Run | None = None
    # In observe mode, how many tokens reuse would have let it skip.
    would_skip: int = 0

    @property
    def next_row(self) -> int:
        """The first row that is neither scheduled nor borrowed."""
        if self.loan:
            return self.loan.end_row
        return self.pieces[-1].end if self.pieces else self.prompt.first_row

    def add_own_rows(self, run: Run, rows: int) -> None:
        start, end = self.next_row, self.next_row + rows
        if self.pieces and self.pieces[-1].run is run:
            start = self.pieces.pop().start
        if end > start:
            self.pieces.append(Piece(run, start, end))

    def drop_failed_rows(self) -> bool:
        """Give up the rows from the first that will never come. True if any."""
        for index, (run, start, end) in enumerate(self.pieces):
            if run.has_failed and run.filled < end:
                kept = [Piece(run, start, run.filled)] if run.filled > start else []
                self.pieces[index:] = kept
                return True
        return False

    def start_over(self) -> None:
        self.pieces, self.has_borrowed = [], False

    def close(self) -> None:
        """The request has its scores, or has ended without them."""
        if self.run:
            self.run.is_running = False
        for run, _, _ in self.pieces:
            if not run.lends_scores:  # the tree may keep it for its KV alone
                run.has_failed, run.columns = True, {}

    def joined(self) -> Columns:
        """All the rows, in arrays that share no memory with the tree."""
        if len(self.pieces) == 1 and not (run := self.pieces[0].run).lends_scores:
            return run.columns
        return {
            name: np.concatenate([self._cut(piece, name) for piece in self.pieces])
            for name in self.prompt.output.columns
        }

    def _cut(self, piece: Piece, name: str) -> np.ndarray:
        run, start, end = piece
        values = run.columns[name][start - run.first_row : end - run.first_row]
        if name in ("token_ids", "logprobs"):  # the lender's k may be wider
            return values[:, : 1 + self.prompt.output.top_k]
        return values

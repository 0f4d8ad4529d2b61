"""One request's scores, joined from its steps and from the score cache."""

from collections import deque

import numpy as np

from admission.reuse.cache import Columns, Entry


class ScoreSheet:
    """Rows [first_row, end_row), filled strictly in order.

    Rows below `filled` are here. Rows below `planned` are here, in a step that
    is under way, or in a borrowed entry. Both survive preemption, so no row is
    scored twice.
    """

    def __init__(self, first_row: int, end_row: int, top_k: int) -> None:
        self.first_row = self.filled = self.planned = first_row
        self.end_row = end_row
        self.top_k = top_k
        self.columns: Columns = ()
        # Rows from a step that was planned under another attempt are not wanted.
        self.attempt = 0
        self._borrowed: deque[Entry] = deque()
        self._promised: deque[Entry] = deque()

    def borrow(self, entry: Entry) -> None:
        """Take the rows from `planned` on out of an entry, once it is filled."""
        self._borrowed.append(entry)
        self.planned = entry.end

    def promise(self, entry: Entry) -> None:
        """Fill an entry of the cache when its rows arrive."""
        self._promised.append(entry)

    def withdraw_promises(self, past_row: int) -> None:
        while self._promised and self._promised[-1].end > past_row:
            self._promised.pop().is_withdrawn = True

    def catch_up(self, to_row: int) -> int:
        """Copy in the borrowed rows below `to_row` that are ready. Returns how many."""
        before = self.filled
        while self._borrowed and self.filled < to_row:
            entry = self._borrowed[0]
            if entry.columns is None or entry.start > self.filled:
                break
            self._borrowed.popleft()
            rows, width = slice(self.filled - entry.start, None), self.top_k + 1
            token_ids, logprobs, ranks = entry.columns
            self.append((token_ids[rows, :width], logprobs[rows, :width], ranks[rows]))
        return self.filled - before

    def append(self, columns: Columns) -> None:
        if not self.columns:
            rows = self.end_row - self.first_row
            self.columns = tuple(
                np.empty((rows, *c.shape[1:]), c.dtype) for c in columns
            )
        start, self.filled = self.filled, self.filled + len(columns[0])
        for own, column in zip(self._rows(start, self.filled), columns, strict=True):
            own[:] = column
        while self._promised and self._promised[0].end <= self.filled:
            entry = self._promised.popleft()
            # Copies, or one small entry would keep the whole sheet alive.
            entry.columns = tuple(c.copy() for c in self._rows(entry.start, entry.end))

    def rewind(self, to_row: int) -> None:
        """Give up on every row from `to_row` on, which is at most `filled`."""
        self.withdraw_promises(past_row=0)
        self._borrowed.clear()
        self.filled = self.planned = to_row
        self.attempt += 1

    def _rows(self, start: int, end: int) -> Columns:
        rows = slice(start - self.first_row, end - self.first_row)
        return tuple(column[rows] for column in self.columns)

"""The prompts of one call as a prefix tree, so that shared rows are written once."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from admission.engine.frontend.results.logprob_arrays import Rows


@dataclass(slots=True, eq=False)
class Passage:
    """Rows that follow those of `parent`, in every prompt that has them."""

    rows: Rows
    parent: "Passage | None" = None
    # The rows' ids, logprobs and ranks, for comparing.
    record: bytes = b""
    shared: bool = False
    # If it is shared: the rows' JSON once written, by the form that it takes.
    written: dict[Hashable, Any] = field(default_factory=dict)

    def path(self) -> list["Passage"]:
        """All of a prompt that ends with this passage, from its start."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


class PassageTree:
    """Rows are shared only if they and all rows before them are equal bit for bit.

    Add every prompt before writing any, since adding one may split a passage.
    """

    def __init__(self) -> None:
        # By parent and first row. Parents do not refer to their children, so
        # there is no cycle to keep a response's text alive.
        self._children: dict[tuple[Passage | None, bytes], Passage] = {}

    def add(self, rows: Rows) -> Passage:
        """The last passage of a prompt with these rows."""
        columns = rows.token_ids, rows.logprobs, rows.ranks.reshape(-1, 1)
        table = np.concatenate([column.view(np.uint8) for column in columns], axis=1)
        record, row_bytes = table.tobytes(), table.shape[1]
        parent, offset = None, 0
        while True:
            key = parent, record[offset : offset + row_bytes]
            child = self._children.get(key)
            if child is None:
                rest = rows.part(offset // row_bytes)
                child = self._children[key] = Passage(rest, parent, record[offset:])
                return child
            if not record.startswith(child.record, offset):
                same = _common_bytes(child.record, record[offset:]) // row_bytes
                child = self._children[key] = self._split(child, same, row_bytes)
            child.shared = True
            parent, offset = child, offset + len(child.record)
            if offset == len(record):
                return child

    def _split(self, passage: Passage, rows: int, row_bytes: int) -> Passage:
        """Move the first `rows` rows of `passage` to a new parent, and return that."""
        cut = rows * row_bytes
        upper = Passage(
            passage.rows.part(0, rows), passage.parent, passage.record[:cut]
        )
        passage.rows, passage.record = passage.rows.part(rows), passage.record[cut:]
        passage.parent = upper
        self._children[upper, passage.record[:row_bytes]] = passage
        return upper


def _common_bytes(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    differ = np.frombuffer(one, np.uint8, size) != np.frombuffer(other, np.uint8, size)
    first = int(differ.argmax())
    return first if differ[first] else size

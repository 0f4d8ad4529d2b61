"""Prompt scores by prefix: least recently used out, bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from admission.cost.scoring import result_bytes

# Arrays with one row for each prompt row: token ids, logprobs and ranks.
Columns = tuple[np.ndarray, ...]

# The entry, its key, its three array headers and its slot in the table.
_ENTRY_OVERHEAD_BYTES = 1100
# No entry may flush more than this share of the others.
_MAX_ENTRY_SHARE = 0.25


@dataclass(slots=True, eq=False)
class Entry:
    """Scores for rows [start, end). It exists from the step that computes them.

    Steps return in order, so a later request can count on an entry that is
    still empty, and need not wait for it.
    """

    key: Hashable
    start: int
    end: int
    top_k: int
    columns: Columns | None = None
    # The step failed or was never run, so it will stay empty.
    is_withdrawn: bool = False

    @property
    def size_bytes(self) -> int:
        return _ENTRY_OVERHEAD_BYTES + result_bytes(self.end - self.start, self.top_k)


class ScoreCache:
    """Eviction only drops the cache's reference: whoever holds an entry keeps it."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()

    def get(self, key: Hashable, top_k: int) -> Entry | None:
        """The entry, if it is at least `top_k` wide."""
        entry = self._entries.get(key)
        if entry is None or entry.is_withdrawn or entry.top_k < top_k:
            return None
        self._entries.move_to_end(key)
        return entry

    def takes(self, entry: Entry) -> bool:
        return entry.size_bytes <= _MAX_ENTRY_SHARE * self.capacity_bytes

    def add(self, entry: Entry) -> bool:
        """Returns False if the entry is too large, or no wider than the one held."""
        if not self.takes(entry) or self.get(entry.key, entry.top_k):
            return False
        if replaced := self._entries.pop(entry.key, None):
            self.used_bytes -= replaced.size_bytes
        self._entries[entry.key] = entry
        self.used_bytes += entry.size_bytes
        self.resize(self.capacity_bytes)
        return True

    def resize(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        while self.used_bytes > capacity_bytes:
            self.used_bytes -= self._entries.popitem(last=False)[1].size_bytes

    def clear(self) -> None:
        self._entries.clear()
        self.used_bytes = 0

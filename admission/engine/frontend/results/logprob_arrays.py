"""Logprobs as the engine's arrays, and vLLM's dicts made from them in bulk."""

import ctypes
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.logprobs import Logprob

from admission.engine.frontend.results.token_text import CONTEXT_TOKENS, TokenText

# About a millisecond of work. It also bounds the temporary lists.
SLICE_ENTRIES = 4096

# vLLM's `gc_untrack` without its Python frame, which costs as much as the call.
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)


@dataclass(slots=True)
class Rows:
    """`[rows, 1 + k]` ids and logprobs, the actual token first, and its ranks."""

    token_ids: np.ndarray
    logprobs: np.ndarray
    ranks: np.ndarray
    # None if the entries get no text.
    token_text: TokenText | None
    # The actual tokens of the last few rows before these.
    before: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def width(self) -> int:
        return self.token_ids.shape[1]

    def part(self, start: int, stop: int | None = None) -> "Rows":
        passed = self.token_ids[max(start - CONTEXT_TOKENS, 0) : start, 0].tolist()
        return Rows(
            self.token_ids[start:stop],
            self.logprobs[start:stop],
            self.ranks[start:stop],
            self.token_text,
            (*self.before, *passed)[-CONTEXT_TOKENS:],
        )

    def slices(self) -> Iterable["Rows"]:
        """The same rows in order, about `SLICE_ENTRIES` entries at a time."""
        step = max(SLICE_ENTRIES // self.width, 1)
        if len(self) <= step:
            return (self,)
        return (self.part(start, start + step) for start in range(0, len(self), step))

    def narrowed(self, width: int) -> "Rows":
        ids, logprobs = self.token_ids[:, :width], self.logprobs[:, :width]
        return Rows(ids, logprobs, self.ranks, self.token_text, self.before)

    # The next three give one item for each entry, row after row.

    def ids(self) -> list[int]:
        return self.token_ids.ravel().tolist()

    def entry_ranks(self) -> list[int]:
        ranks = list(range(self.width)) * len(self)
        ranks[:: self.width] = self.ranks.tolist()
        return ranks

    def texts(self, ids: list[int]) -> list[Any]:
        """`ids` is `self.ids()`, which the caller has too."""
        if self.token_text is None:
            return [None] * len(ids)
        return self.token_text.texts(ids, self.width, self.before)

    def dicts(self, keys: list[Any], entries: Iterable[Any]) -> list[dict]:
        """A `{key: entry}` for each row.

        As in vLLM, an actual token that is also in the top k keeps the first
        place and takes the later entry.
        """
        return list(_dicts(keys, entries, [self.width] * len(self)))

    def objects(self) -> list[dict[int, Logprob]]:
        """The dicts that vLLM would give, hidden from the garbage collector.

        They hold only numbers and strings, so they are in no cycle, and
        reference counting frees them. Yet the collector would walk them again
        and again as a batch's results pile up, for longer than they take to make.
        """
        return [row for part in self.slices() for row in part._objects()]

    def _objects(self) -> Iterator[dict[int, Logprob]]:
        # An entry that `dicts` would overwrite is not worth making.
        again = self.token_ids == self.token_ids[:, :1]
        again[:, 0] = False
        rows, places = again.nonzero()
        logprobs = self.logprobs.copy()
        logprobs[rows, 0] = logprobs[rows, places]
        ranks = np.empty(again.shape, np.int64)
        ranks[:] = np.arange(self.width)
        ranks[:, 0] = self.ranks
        ranks[rows, 0] = places

        kept = ~again
        columns = [logprobs[kept].tolist(), ranks[kept].tolist()]
        if self.token_text is not None:
            texts = self.texts(self.ids())
            columns.append(itertools.compress(texts, kept.ravel().tolist()))
        entries = _untracked(map(Logprob, *columns))
        sizes = self.width - np.bincount(rows, minlength=len(self))
        ids = self.token_ids[kept].tolist()
        return _untracked(_dicts(ids, entries, sizes.tolist()))


def _dicts(keys: list[Any], entries: Iterable[Any], sizes: list[int]) -> Iterator[dict]:
    pairs = zip(keys, entries, strict=True)
    return map(dict, map(itertools.islice, itertools.repeat(pairs), sizes))


def _untracked(objects: Iterable[Any]) -> Iterator[Any]:
    # `_untrack` returns None, so every object passes.
    return itertools.filterfalse(_untrack, objects)

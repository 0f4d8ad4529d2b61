"""Prompt logprobs as the engine's arrays, and vLLM's dicts made from them in bulk."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from admission.engine.frontend.token_text import CONTEXT_TOKENS, TokenText


@dataclass(frozen=True)
class Rows:
    """`[rows, 1 + k]` ids and logprobs, the prompt's own token first, and its ranks."""

    token_ids: np.ndarray
    logprobs: np.ndarray
    ranks: np.ndarray
    token_text: TokenText | None
    # The prompt's tokens just before the first row.
    before: tuple[int, ...] = ()

    def slices(self, entries: int) -> Iterator["Rows"]:
        """The same rows in order, about `entries` entries at a time."""
        rows, width = self.token_ids.shape
        step = max(entries // width, 1)
        for start in range(0, rows, step):
            part = slice(start, start + step)
            before = self.token_ids[max(start - CONTEXT_TOKENS, 0) : start, 0]
            yield Rows(
                self.token_ids[part],
                self.logprobs[part],
                self.ranks[part],
                self.token_text,
                tuple(before.tolist()),
            )

    def narrowed(self, width: int) -> "Rows":
        ids, logprobs = self.token_ids[:, :width], self.logprobs[:, :width]
        return Rows(ids, logprobs, self.ranks, self.token_text, self.before)

    def texts(self) -> list[str | None]:
        """Each entry's decoded token, row after row."""
        if self.token_text is None:
            return [None] * self.token_ids.size
        return self.token_text.rows(self.token_ids, self.before).ravel().tolist()

    def dicts(self, entry: Callable[..., Any], logprobs: list[float]) -> list[dict]:
        """A `{token id: entry(logprob, rank, text)}` a row.

        As in vLLM, a prompt token that is also in the top k keeps the first
        place and takes the later entry.
        """
        rows, width = self.token_ids.shape
        ranks = np.tile(np.arange(width), (rows, 1))
        ranks[:, 0] = self.ranks
        entries = map(entry, logprobs, ranks.ravel().tolist(), self.texts())
        pairs = zip(self.token_ids.ravel().tolist(), entries, strict=True)
        return list(map(dict, grouped(pairs, width, rows)))


def grouped(items: Iterable[Any], width: int, rows: int) -> Iterator[Iterator[Any]]:
    """`rows` runs of `width` items; each must be used up before the next."""
    return map(itertools.islice, itertools.repeat(iter(items), rows), [width] * rows)

"""Prompt logprobs as JSON, byte for byte what vLLM's response models would give.

Each writer yields the text in pieces, with a millisecond or so of work between.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from admission.engine.frontend.rows import Rows, grouped

SLICE_ENTRIES = 4096
_SLICE_DECODES = 256
# What vLLM sends for -inf, which JSON lacks.
_FLOOR = -9999.0


class Entry(msgspec.Struct, gc=False):
    """vLLM's `Logprob`, cheap to make and to encode."""

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class Columns:
    """Some positions of a `CompletionLogProbs`, each list as its JSON elements."""

    token_logprobs: bytes
    tokens: bytes
    top_logprobs: bytes
    token_lengths: list[int]


class _Exponent(float):
    """A float that Python prints with an exponent, which msgspec spells otherwise."""


_encode = msgspec.json.Encoder(enc_hook=lambda x: msgspec.Raw(repr(x))).encode


def can_write(rows: Rows) -> bool:
    """NaN and +inf are left to vLLM, whose answer to them is an error."""
    return bool(rows.logprobs.max() < np.inf)


def prompt_logprobs(rows: Rows, unscored: int) -> Iterator[bytes]:
    """The `prompt_logprobs` field, after `unscored` (one or more) empty positions."""
    yield b"[" + _elements([None] * unscored)
    for part in rows.slices(SLICE_ENTRIES):
        yield from _learn_tokens(part)
        logprobs = np.where(part.logprobs == -np.inf, _FLOOR, part.logprobs)
        yield b"," + _elements(part.dicts(Entry, _floats(logprobs)))
    yield b"]"


def echo_logprobs(
    head: Columns, rows: Rows, tail: Columns, top_limit: int | None, as_ids: bool
) -> Iterator[bytes]:
    """A completion's `logprobs` field: unscored `head`, `rows`, generated `tail`."""
    parts = [head]
    for part in rows.slices(SLICE_ENTRIES):
        yield from _learn_tokens(part)
        parts.append(_columns(part, top_limit, as_ids))
        yield b""
    if tail.token_lengths:
        parts.append(tail)

    lengths = itertools.chain.from_iterable(part.token_lengths for part in parts)
    offsets = list(itertools.accumulate(lengths, initial=0))[:-1]
    yield b'{"text_offset":' + _encode(offsets)
    for name in ("token_logprobs", "tokens", "top_logprobs"):
        yield f',"{name}":['.encode() + getattr(head, name)
        for later in parts[1:]:
            yield b","
            yield getattr(later, name)
        yield b"]"
    yield b"}"


def _columns(rows: Rows, top_limit: int | None, as_ids: bool) -> Columns:
    ids = rows.token_ids
    count, width = ids.shape
    logprobs = np.maximum(rows.logprobs, _FLOOR)
    # Where the prompt's token is in the top k, that entry stands for both.
    again = ids[:, 1:] == ids[:, :1]
    logprobs[again.any(axis=1), 0] = logprobs[:, 1:][again]
    values = _floats(logprobs)
    texts: list[Any] = (
        [f"token_id:{id_}" for id_ in ids.ravel().tolist()] if as_ids else rows.texts()
    )

    top = list(map(dict, grouped(zip(texts, values, strict=True), width, count)))
    # That is right but for rows that are cut short, or in which two tokens have
    # one text.
    limit = top_limit or width
    repeats = again[:, : limit - 1].any(axis=1)
    sizes = np.fromiter(map(len, top), int, count)
    for row in np.flatnonzero((sizes != width - repeats) | (limit < width)).tolist():
        kept = slice(row * width, row * width + min(limit + int(repeats[row]), width))
        top[row] = _best_by_text(texts[kept], values[kept])

    tokens = texts[::width]
    return Columns(
        _elements(values[::width]),
        _elements(tokens),
        _elements(top),
        list(map(len, tokens)),
    )


def _best_by_text(texts: list[str], values: list[float]) -> dict[str, float]:
    """Each text in its first place with its highest value, the earlier on a tie."""
    best = dict.fromkeys(texts, _FLOOR)
    backwards = zip(reversed(texts), reversed(values), strict=True)
    best.update(sorted(backwards, key=operator.itemgetter(1)))
    return best


def _learn_tokens(rows: Rows) -> Iterator[bytes]:
    """Decode new tokens a few at a time: one row may hold the whole vocabulary."""
    if rows.token_text is not None:
        unseen = rows.token_text.unseen(rows.token_ids)
        for start in range(0, len(unseen), _SLICE_DECODES):
            rows.token_text.learn(unseen[start : start + _SLICE_DECODES])
            yield b""


def _floats(array: np.ndarray) -> list[float]:
    values = array.ravel().tolist()
    size = np.abs(array.ravel(), dtype=np.float64)
    for index in np.flatnonzero((size < 1e-4) | (size >= 1e16)).tolist():
        values[index] = _Exponent(values[index])
    return values


def _elements(values: Iterable[Any]) -> bytes:
    return _encode(values)[1:-1]

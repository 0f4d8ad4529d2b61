"""A prompt's logprobs and a completion's as JSON, byte for byte as vLLM sends them.

Each writer yields its text in pieces, with a millisecond or so of work between.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from admission.engine.frontend.results import json_text
from admission.engine.frontend.results.json_text import Encode
from admission.engine.frontend.results.logprob_arrays import Rows
from admission.engine.frontend.results.shared_rows import Passage

_JOINED_BYTES = 2**18


class Entry(msgspec.Struct, gc=False):
    """vLLM's `Logprob`, cheap to make and to encode."""

    logprob: float
    rank: int
    decoded_token: str | None


class CompletionForm(NamedTuple):
    """What a request decides about the text of its `logprobs` field."""

    top_limit: int | None
    as_ids: bool
    encode: Encode


class _Columns(NamedTuple):
    """Some positions of a `CompletionLogProbs`, each list as its JSON elements."""

    token_logprobs: bytes
    tokens: bytes
    top_logprobs: bytes
    token_lengths: list[int]


def prompt_logprobs(unscored: list[bytes], last: Passage) -> Iterator[bytes]:
    """The `prompt_logprobs` field: one or more `unscored` positions, then the rows."""
    parts = [b",".join(unscored)]
    yield from _write_slices(last.path(), Entry, _entries, parts)
    yield from _in_few_pieces([b"[", *_with_commas(parts), b"]"])


def completion_logprobs(
    unscored: list[str], passages: list[Passage], form: CompletionForm, offset: int
) -> Iterator[bytes]:
    """A completion's `logprobs` field: the `unscored` tokens, then the passages' rows.

    `offset` is where the first token starts in the completion's text.
    """
    parts = []
    if unscored:
        nulls, tokens = (
            b",".join([b"null"] * len(unscored)),
            form.encode(unscored)[1:-1],
        )
        parts.append(_Columns(nulls, tokens, nulls, list(map(len, unscored))))
    write = functools.partial(_columns, form=form)
    yield from _write_slices(passages, form, write, parts)

    *columns, lengths = zip(*parts, strict=True)
    offsets = list(itertools.accumulate(itertools.chain(*lengths), initial=offset))
    offsets.pop()
    pieces = [b'{"text_offset":', form.encode(offsets)]
    openings = b',"token_logprobs":[', b'],"tokens":[', b'],"top_logprobs":['
    for opening, column in zip(openings, columns, strict=True):
        pieces += opening, *_with_commas(column)
    yield from _in_few_pieces([*pieces, b"]}"])


def token_lengths(rows: Rows, as_ids: bool) -> int:
    """The characters in the rows' actual tokens, by which text offsets move on."""
    actual = rows.narrowed(1)
    ids = actual.ids()
    return sum(map(len, json_text.placeholders(ids) if as_ids else actual.texts(ids)))


def _write_slices(
    passages: list[Passage],
    form: Hashable,
    write: Callable[[Rows, list[int]], Any],
    parts: list[Any],
) -> Iterator[bytes]:
    """Add what `write` gives for each slice to `parts`. Yields only to take turns."""
    for passage in passages:
        written = passage.written.get(form)
        if written is None:
            written = []
            for rows in passage.rows.slices():
                ids = rows.ids()
                yield from json_text.learn_tokens(rows, ids)
                written.append(write(rows, ids))
                yield b""
            if passage.shared:
                passage.written[form] = written
        parts += written


def _entries(rows: Rows, ids: list[int]) -> bytes:
    # This field alone keeps finite values below the floor.
    logprobs = np.where(rows.logprobs == -np.inf, json_text.FLOOR, rows.logprobs)
    entries = map(
        Entry, json_text.floats(logprobs), rows.entry_ranks(), rows.texts(ids)
    )
    return json_text.encode_whole(rows.dicts(ids, entries))[1:-1]


def _columns(rows: Rows, ids: list[int], form: CompletionForm) -> _Columns:
    texts = json_text.placeholders(ids) if form.as_ids else rows.texts(ids)
    logprobs, width = json_text.floored(rows), rows.width
    tokens, token_logprobs = texts[::width], logprobs[::width]
    top = rows.dicts(texts, logprobs)
    # That is right where each token has a text of its own and none is cut off.
    cut = form.top_limit is not None and form.top_limit < width
    for row, start in enumerate(range(0, len(ids), width)):
        row_ids = ids[start : start + width]
        if not cut and len(top[row]) == len(set(row_ids)):
            token_logprobs[row] = top[row][tokens[row]]
            continue
        # Where an id comes twice, its later entry counts.
        places = dict(zip(row_ids, range(start, start + width), strict=True)).values()
        token_logprobs[row] = logprobs[next(iter(places))]
        best = top[row] = {}
        for place in itertools.islice(places, form.top_limit):
            text, logprob = texts[place], logprobs[place]
            if text not in best or logprob > best[text]:
                best[text] = logprob
    return _Columns(
        form.encode(token_logprobs)[1:-1],
        form.encode(tokens)[1:-1],
        form.encode(top)[1:-1],
        list(map(len, tokens)),
    )


def _with_commas(elements: Sequence[bytes]) -> list[bytes]:
    pieces = [b","] * (2 * len(elements) - 1)
    pieces[::2] = elements
    return pieces


def _in_few_pieces(pieces: list[bytes]) -> list[bytes]:
    """Each piece costs time to pass on, but a large text is too slow to copy."""
    return [b"".join(pieces)] if sum(map(len, pieces)) < _JOINED_BYTES else pieces

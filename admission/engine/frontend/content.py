"""Generated logprobs as JSON, for the routes that send an object for each token.

Those are chat, responses and `/inference/v1/generate`. A token's object is its
own entry, followed by `top_logprobs`: a list of entries. A *layout* makes the
entries of one route, with the fields in that route's order.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec import Raw, Struct

from admission.engine.frontend import spelling
from admission.engine.frontend.rows import Rows
from admission.engine.frontend.spelling import Encode

Layout = Callable[[Rows, list[int], bool], Iterable[Struct]]

_TEXTS_KEPT = 2**16


class ChatEntry(Struct, gc=False):
    token: str
    logprob: float
    bytes: Raw | None = None


class ResponseEntry(Struct, gc=False):
    token: str
    bytes: Raw
    logprob: float


class DeltaEntry(Struct, gc=False):
    token: str
    logprob: float


class TokenEntry(Struct, gc=False):
    token_id: int
    logprob: float
    rank: int | None


def positions(
    rows: Rows, layout: Layout, as_ids: bool, top_limit: int | None, encode: Encode
) -> Iterator[bytes]:
    """The rows' objects with commas between, in pieces of a millisecond or so."""
    comma = b""
    for part in rows.slices():
        ids = part.ids()
        if not as_ids:
            yield from spelling.learn_tokens(part, ids)
        objects = [
            msgspec.structs.asdict(next(iter(top)))
            | {"top_logprobs": list(itertools.islice(top, top_limit))}
            for top in map(dict.values, part.dicts(ids, layout(part, ids, as_ids)))
        ]
        if as_ids and layout is chat:
            # There the token itself keeps the bytes of its real text.
            actual = part.narrowed(1)
            for fields, text in zip(objects, actual.texts(actual.ids()), strict=True):
                fields["bytes"] = None if text is None else _utf8(text)
        yield comma + encode(objects)[1:-1]
        comma = b","


def chat(rows: Rows, ids: list[int], as_ids: bool) -> Iterable[Struct]:
    texts = _texts(rows, ids, as_ids)
    return map(ChatEntry, texts, spelling.floored(rows), map(_utf8, texts))


def response(rows: Rows, ids: list[int], as_ids: bool) -> Iterable[Struct]:
    texts = _texts(rows, ids, as_ids)
    return map(ResponseEntry, texts, map(_utf8, texts), spelling.floored(rows))


def response_delta(rows: Rows, ids: list[int], as_ids: bool) -> Iterable[Struct]:
    return map(DeltaEntry, _texts(rows, ids, as_ids), spelling.floored(rows))


def generated_text(rows: Rows, ids: list[int], as_ids: bool) -> Iterable[Struct]:
    if as_ids:
        return map(ChatEntry, spelling.placeholders(ids), spelling.floored(rows))
    return chat(rows, ids, as_ids)


def generated_tokens(rows: Rows, ids: list[int], as_ids: bool) -> Iterable[Struct]:
    ranks: list = rows.entry_ranks()
    ranks[:: rows.width] = [rank or None for rank in rows.ranks.tolist()]
    return map(TokenEntry, ids, spelling.floored(rows), ranks)


def _texts(rows: Rows, ids: list[int], as_ids: bool) -> list[str]:
    return spelling.placeholders(ids) if as_ids else rows.texts(ids)


@functools.lru_cache(_TEXTS_KEPT)
def _utf8(text: str) -> Raw:
    return Raw(msgspec.json.encode(list(text.encode("utf-8", "replace"))))

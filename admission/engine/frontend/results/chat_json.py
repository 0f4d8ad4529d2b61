"""A chat completion's logprobs as JSON, byte for byte as vLLM sends them."""

import functools
import itertools
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from admission.engine.frontend.results import json_text
from admission.engine.frontend.results.logprob_arrays import Rows

_TEXTS_KEPT = 2**16


class ChatEntry(msgspec.Struct, gc=False):
    token: str
    logprob: float
    bytes: Raw


def content(
    rows: Rows, as_ids: bool, top_limit: int | None, encode: json_text.Encode
) -> Iterator[bytes]:
    """Each token's entry with its `top_logprobs`, in pieces of a millisecond or so."""
    comma = b""
    for part in rows.slices():
        ids = part.ids()
        if not as_ids:
            yield from json_text.learn_tokens(part, ids)
        texts = json_text.placeholders(ids) if as_ids else part.texts(ids)
        entries = map(ChatEntry, texts, json_text.floored(part), map(_utf8, texts))
        objects = [
            msgspec.structs.asdict(next(iter(top)))
            | {"top_logprobs": list(itertools.islice(top, top_limit))}
            for top in map(dict.values, part.dicts(ids, entries))
        ]
        if as_ids:  # the token itself keeps the bytes of its real text
            actual = part.narrowed(1)
            for fields, text in zip(objects, actual.texts(actual.ids()), strict=True):
                fields["bytes"] = None if text is None else _utf8(text)
        yield comma + encode(objects)[1:-1]
        comma = b","


@functools.lru_cache(_TEXTS_KEPT)
def _utf8(text: str) -> Raw:
    return Raw(msgspec.json.encode(list(text.encode("utf-8", "replace"))))

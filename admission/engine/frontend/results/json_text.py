"""JSON from msgspec, spelt as vLLM's own serialisers spell it."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
import pydantic_core

from admission.engine.frontend.results.logprob_arrays import Rows

Encode = Callable[[Any], bytes]

# What vLLM sends for -inf, which JSON lacks.
FLOOR = -9999.0
_DECODES_A_TURN = 256


class _Exponent(float):
    """A float so small or large that JSON libraries differ on how to print it."""


# A whole response goes through Python's `json`, and a stream's events through pydantic.
encode_whole = msgspec.json.Encoder(enc_hook=lambda x: msgspec.Raw(repr(x))).encode
encode_event = msgspec.json.Encoder(
    enc_hook=lambda x: msgspec.Raw(pydantic_core.to_json(float(x)))
).encode


def can_write(rows: Rows) -> bool:
    """NaN and +inf are left to vLLM, whose answer to them depends on the route."""
    return bool(rows.logprobs.max() < np.inf)


def floats(array: np.ndarray) -> list[float]:
    """The array's values in order, ready for either encoder."""
    array = array.ravel()
    values = array.tolist()
    size = np.abs(array, dtype=np.float64)
    for index in ((size < 1e-4) | (size >= 1e16)).nonzero()[0].tolist():
        values[index] = _Exponent(values[index])
    return values


def floored(rows: Rows) -> list[float]:
    return floats(np.maximum(rows.logprobs, FLOOR))


def placeholders(ids: list[int]) -> list[str]:
    """What `return_tokens_as_token_ids` sends in place of text."""
    return [f"token_id:{id_}" for id_ in ids]


def learn_tokens(rows: Rows, ids: list[int]) -> Iterator[bytes]:
    """Decode new tokens a few at a time: one row may hold the whole vocabulary."""
    if rows.token_text is not None and len(ids) > _DECODES_A_TURN:
        unseen = rows.token_text.unseen(ids)
        for start in range(0, len(unseen), _DECODES_A_TURN):
            rows.token_text.learn(unseen[start : start + _DECODES_A_TURN])
            yield b""

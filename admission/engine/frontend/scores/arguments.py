"""Checking the arguments of a call for scores, and splitting it into requests."""

import array
import itertools
import numbers
import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError

from admission.cost.host import prompts_bytes
from admission.cost.step import Output
from admission.engine.frontend.front_end import FrontEnd
from admission.engine.frontend.scores.slots import Result, Slot
from admission.engine.messages import ERROR_PREFIX, Tags

# Logits divided by anything in this range stay well inside float32.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6
# For an engine that serves others too. All of MMLU is 56,168 prompts.
MAX_PROMPTS = 1 << 18
# There a call has at most this many requests in the engine. More would gain nothing,
# and the garbage collector's passes over them would hold up other clients.
MAX_IN_FLIGHT = 4096


class BadArgument(VLLMValidationError, ValueError):
    """A 400 over HTTP, and a `ValueError` in Python."""

    def __init__(self, field: str, problem: str, prompt: int | None = None) -> None:
        if prompt is None:
            subject = field
        elif field == "prompts":
            subject = f"prompt {prompt} of prompts"
        else:
            subject = f"{field} for prompt {prompt}"
        super().__init__(f"{ERROR_PREFIX}{subject} {problem}")
        self.parameter = field

    def __str__(self) -> str:
        return self.args[0]


def read_prompts(front: FrontEnd, prompts: Any) -> Iterator[np.ndarray]:
    """Each prompt's ids, once they are asked for."""
    if front.vllm_config.model_config.is_encoder_decoder:
        raise BadArgument("prompts", "cannot be scored by an encoder-decoder model")
    if not _is_list(prompts):
        raise BadArgument("prompts", "must be a list of texts, or of lists of ids")
    if not front.offline and len(prompts) > MAX_PROMPTS:
        problem = f"has {len(prompts):,} items; the limit for a call is {MAX_PROMPTS:,}"
        raise BadArgument("prompts", problem)
    return (_tokens(front, prompt, index) for index, prompt in enumerate(prompts))


def split(
    front: FrontEnd,
    tokens: list[np.ndarray],
    start: Any,
    top_k: Any,
    given_ids: Any,
    temperature: Any,
    entropy: Any,
) -> tuple[Result, Iterator[Slot]]:
    """The call's result, as yet empty, and a slot for each prompt that has rows."""
    _check_options(front, top_k, temperature, entropy)
    starts = _starts(start, tokens)
    rows = [len(ids) - first for ids, first in zip(tokens, starts, strict=True)]
    num_given, given = _given(front, given_ids, rows)
    in_flight = len(tokens) if front.offline else MAX_IN_FLIGHT
    result = Result(
        np.cumsum([0, *rows], dtype=np.int64),
        Output(int(top_k), num_given, bool(entropy)),
        prompts_bytes(list(map(len, tokens)), in_flight),
    )

    def slot(index: int) -> Slot:
        tags = Tags(
            temperature=float(temperature),
            entropy=bool(entropy),
            last_target=int(tokens[index][-1]),
            given_ids=given[index],
            num_given=num_given,
        )
        return Slot(index, tokens[index][:-1], starts[index], tags, result)

    return result, map(slot, itertools.compress(itertools.count(), rows))


def _check_options(front: FrontEnd, top_k: Any, temperature: Any, entropy: Any) -> None:
    if not _is_integer(top_k) or top_k < 0:
        raise BadArgument("top_k", f"must be 0 or more, not {reprlib.repr(top_k)}")
    _check_width(front, "top_k", top_k)
    is_number = isinstance(temperature, int | float | np.number)
    if not (is_number and MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE):
        raise BadArgument(
            "temperature",
            f"must be from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}, "
            f"not {reprlib.repr(temperature)}",
        )
    if not isinstance(entropy, bool | np.bool_):
        raise BadArgument("entropy", "must be true or false")


def _check_width(front: FrontEnd, field: str, width: int) -> None:
    limit, source = front.vllm_config.model_config.max_logprobs, "--max-logprobs"
    if not 0 <= limit <= front.vocab_size:
        limit, source = front.vocab_size, "the vocabulary"
    if width > limit:
        raise BadArgument(field, f"asks for {width} ids a row; {source} allows {limit}")


def _tokens(front: FrontEnd, prompt: Any, index: int) -> np.ndarray:
    if isinstance(prompt, msgspec.Raw):  # from the route
        prompt = decode_json(prompt)
    if isinstance(prompt, str):
        renderer = front.renderer
        try:
            options = renderer.default_cmpl_tok_params
            tokenized = renderer.tokenize_prompt({"prompt": prompt}, options)
        except (VLLMValidationError, ValueError, TypeError) as error:
            raise BadArgument("prompts", f"cannot be read: {error}", index) from error
        prompt = tokenized["prompt_token_ids"]
    elif not _is_list(prompt):
        raise BadArgument("prompts", "must be a text or a list of ids", index)
    if not 1 <= len(prompt) <= front.max_model_len:
        problem = (
            f"has {len(prompt)} tokens; the model takes 1 to {front.max_model_len}"
        )
        raise BadArgument("prompts", problem, index)
    return _ids(front, prompt, "prompts", index)


def _starts(start: Any, tokens: list[np.ndarray]) -> list[int]:
    starts = _as_python(start)
    starts = starts if _is_list(starts) else [starts] * len(tokens)
    if len(starts) != len(tokens):
        problem = f"has {len(starts)} entries for {len(tokens)} prompts"
        raise BadArgument("start", problem)
    for index, (first, ids) in enumerate(zip(starts, tokens, strict=True)):
        # Nothing predicts token 0, so it has no score.
        if not _is_integer(first) or not 1 <= first <= len(ids):
            problem = f"must be 1 to {len(ids)} (its length), not {reprlib.repr(first)}"
            raise BadArgument("start", problem, index)
    return list(map(int, starts))


def _given(front: FrontEnd, given_ids: Any, rows: list[int]) -> tuple[int, list[bytes]]:
    """The number of ids a row, and each prompt's ids as its tags carry them."""
    if given_ids is None:
        return 0, [b""] * len(rows)
    if not _is_list(given_ids) or len(given_ids) == 0:
        raise BadArgument("given_ids", "must be a list of ids, or a table a prompt")
    if not _is_list(given_ids[0]):
        _check_width(front, "given_ids", len(given_ids))
        return len(given_ids), [_ids(front, given_ids, "given_ids").tobytes()] * len(
            rows
        )
    if len(given_ids) != len(rows):
        problem = f"has {len(given_ids)} tables for {len(rows)} prompts"
        raise BadArgument("given_ids", problem)

    num_given, tables = 0, []
    for index, table in enumerate(given_ids):
        if not _is_list(table) or len(table) != rows[index]:
            problem = f"must have {rows[index]} rows, one for each scored token"
            raise BadArgument("given_ids", problem, index)
        widths, ids = _flatten(table)
        num_given = num_given or max(widths, default=0)
        if 0 in widths or not widths <= {num_given}:
            problem = "is ragged: every row must be a list of as many ids as the others"
            raise BadArgument("given_ids", problem, index)
        _check_width(front, "given_ids", num_given)
        tables.append(_ids(front, ids, "given_ids", index).tobytes())
    return num_given, tables


def _flatten(table: Any) -> tuple[set[int], Any]:
    """The lengths that a table's rows have, 0 for what is no list, and all its ids."""
    if getattr(table, "ndim", None) == 2:
        return {table.shape[1]} if len(table) else set(), table.reshape(-1)
    try:
        return set(map(len, table)), itertools.chain.from_iterable(table)
    except TypeError:
        return {0}, ()


def _ids(front: FrontEnd, values: Any, field: str, index: int | None = None) -> Any:
    try:
        # Unlike numpy, `array` takes no float or text for an integer.
        ids = np.array(array.array("i", _as_python(values)), np.int32)
    except (TypeError, OverflowError):
        ids = np.array([-1])
    if ids.size and not 0 <= ids.min() <= ids.max() < front.vocab_size:
        problem = f"must hold only token ids, from 0 to {front.vocab_size - 1}"
        raise BadArgument(field, problem, index)
    return ids


def decode_json(text: Any, kind: Any = Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        problem = f"{error!s:.200}"
        # Malformed JSON, such as a NaN, is reported only by its position.
        if place := re.search(r"\(byte (\d+)\)$", str(error)):
            end = int(place[1]) + 8
            problem += f", near {bytes(text)[max(end - 40, 0) : end]!r}"
        raise VLLMValidationError(
            f"{ERROR_PREFIX}cannot read the request: {problem}"
        ) from None


def _as_python(value: Any) -> Any:
    """numpy's and torch's values as Python's, from any device."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_list(value: Any) -> bool:
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes | bytearray)
    return getattr(value, "ndim", 0) > 0


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)

"""Checking the arguments of a call for scores."""

import array
import itertools
import numbers
import re
import reprlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError

from admission.engine.frontend.front_end import FrontEnd
from admission.engine.messages import ERROR_PREFIX

# Logits divided by anything in this range stay well inside float32.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6
# For an engine that serves others too. All of MMLU is 56,168 sequences.
MAX_SEQUENCES = 1 << 18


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


def check_count(front: FrontEnd, count: int, what: str) -> None:
    if count > MAX_SEQUENCES and not front.offline:
        problem = f"has {count:,} {what}; the limit for a call is {MAX_SEQUENCES:,}"
        raise BadArgument("prompts", problem)


def check_options(front: FrontEnd, top_k: Any, temperature: Any, on_error: Any) -> None:
    if not is_integer(top_k) or top_k < 0:
        raise BadArgument("top_k", f"must be 0 or more, not {reprlib.repr(top_k)}")
    _check_width(front, "top_k", top_k)
    is_number = isinstance(temperature, int | float | np.number)
    if not (is_number and MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE):
        raise BadArgument(
            "temperature",
            f"must be from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}, "
            f"not {reprlib.repr(temperature)}",
        )
    if on_error not in ("raise", "skip"):
        raise BadArgument("on_error", 'must be "raise" or "skip"')


def check_switches(**switches: Any) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool | np.bool_):
            raise BadArgument(name, "must be true or false")


def _check_width(front: FrontEnd, field: str, width: int) -> None:
    limit, source = front.vllm_config.model_config.max_logprobs, "--max-logprobs"
    if not 0 <= limit <= front.vocab_size:
        limit, source = front.vocab_size, "the vocabulary"
    if width > limit:
        raise BadArgument(field, f"asks for {width} ids a row; {source} allows {limit}")


def given_tables(
    front: FrontEnd, given_ids: Any, rows: list[int | None]
) -> np.ndarray | list[np.ndarray] | None:
    """One row of ids for all, or a table for each sequence. A skipped one has None."""
    if given_ids is None:
        return None
    if not is_list(given_ids) or len(given_ids) == 0:
        raise BadArgument("given_ids", "must be a list of ids, or a table a sequence")
    if not is_list(given_ids[0]):
        _check_width(front, "given_ids", len(given_ids))
        return token_ids(front, given_ids, "given_ids")[None]
    if len(given_ids) != len(rows):
        problem = f"has {len(given_ids)} tables for {len(rows)} prompts"
        raise BadArgument("given_ids", problem + " or continuations")

    num_given, tables = 0, []
    for index, table in enumerate(given_ids):
        if rows[index] is None:
            table = ()
        elif not is_list(table) or len(table) != rows[index]:
            problem = f"must have {rows[index]} rows, one for each scored token"
            raise BadArgument("given_ids", problem, index)
        widths, ids = _flatten(table)
        num_given = num_given or max(widths, default=0)
        if 0 in widths or not widths <= {num_given}:
            problem = "is ragged: every row must be a list of as many ids as the others"
            raise BadArgument("given_ids", problem, index)
        _check_width(front, "given_ids", num_given)
        tables.append(token_ids(front, ids, "given_ids", index))
    return [table.reshape(-1, num_given) for table in tables] if num_given else None


def _flatten(table: Any) -> tuple[set[int], Any]:
    """The lengths that a table's rows have, 0 for what is no list, and all its ids."""
    if getattr(table, "ndim", None) == 2:
        return {table.shape[1]} if len(table) else set(), table.reshape(-1)
    try:
        return set(map(len, table)), itertools.chain.from_iterable(table)
    except TypeError:
        return {0}, ()


def token_ids(
    front: FrontEnd, values: Any, field: str, index: int | None = None
) -> np.ndarray:
    try:
        # Unlike numpy, `array` takes no float or text for an integer.
        ids = np.array(array.array("i", as_python(values)), np.int32)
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


def as_python(value: Any) -> Any:
    """numpy's and torch's values as Python's, from any device."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: Any) -> bool:
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes | bytearray)
    return getattr(value, "ndim", 0) > 0


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)

"""Bytes for the whole sampling stage of one step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from admission.cost.sampler import (
    TOP_K,
    TOP_P,
    SamplerShape,
    Sampling,
    sample_result_bytes,
    sampler_bytes,
)
from admission.cost.scoring import result_bytes, stock_bytes
from admission.cost.tiling import HeadShape

# Three int64 indices that find a row and its target, and the target itself.
_ROW_INDEX_BYTES = 36


@dataclass(frozen=True)
class Shapes:
    """What the cost of any step depends on, fixed when the engine starts."""

    head: HeadShape
    sampler: SamplerShape
    # Results take memory until their step's output has returned.
    steps_in_flight: int = 1
    # The most that scores in flight may take and leave the next forward pass its room.
    max_score_bytes: float = math.inf
    # Of a row's hidden state; 0 if that is not what the model gives its head.
    hidden_bytes: int = 0


class Output(NamedTuple):
    """What each of a request's rows yields, beside its target's logprob and rank."""

    top_k: int
    num_given: int = 0  # ids that the request names
    entropy: bool = False
    raw_logits: bool = False  # the engine's logprobs_mode asks for logits
    hidden_bytes: int = 0  # of its hidden state, if that is wanted
    # A row with labels is scored once for each, as if that were its target.
    num_targets: int = 1

    @property
    def columns(self) -> tuple[str, ...]:
        """The scorer's."""
        given = ("given_logprobs",) * bool(self.num_given)
        return "token_ids", "logprobs", "ranks", *given, *("entropy",) * self.entropy

    @property
    def all_columns(self) -> tuple[str, ...]:
        return self.columns + ("hidden_states",) * bool(self.hidden_bytes)

    def result_bytes(self, rows: int) -> int:
        rows *= self.num_targets
        extras = 4 * (self.num_given + self.entropy) + self.hidden_bytes
        return result_bytes(rows, self.top_k) + rows * extras

    def bytes_for(self, rows: int) -> int:
        """On the device, where each given id is an int64 too."""
        inputs = self.num_targets * (8 * self.num_given + _ROW_INDEX_BYTES)
        return self.result_bytes(rows) + rows * inputs


class Load(NamedTuple):
    """A step's rows, reduced to what its cost depends on."""

    sample_rows: int = 0
    sampling: Sampling = Sampling()
    scoring_rows: int = 0
    top_k: int = 0  # the widest
    score_bytes: int = 0

    @property
    def result_bytes(self) -> int:
        return self.score_bytes + sample_result_bytes(self.sampling, self.sample_rows)


def whole_sampler_bytes(shapes: Shapes, load: Load) -> int:
    """What vLLM's sampler takes with no chunks, and the results in flight beside it."""
    rows = load.sample_rows
    sampling = sampler_bytes(shapes.sampler, load.sampling, rows, rows)
    return sampling + load.result_bytes * shapes.steps_in_flight


def stock_step_bytes(shapes: Shapes, load: Load, step_tokens: int) -> int:
    """Without the plugin, one scoring request has all the step's tokens scored."""
    rows = load.sample_rows
    sampling = sampler_bytes(shapes.sampler, load.sampling, rows, rows)
    scoring = (
        stock_bytes(shapes.head, step_tokens, load.top_k) if load.scoring_rows else 0
    )
    return max(sampling, scoring) + sample_result_bytes(load.sampling, rows)


def chunk_sizes(rows: int) -> Iterator[int]:
    """`rows`, then each power of two below it: kernels see few distinct shapes."""
    yield rows
    while rows > 1:
        rows = 1 << (rows - 1).bit_length() - 1
        yield rows


def largest_chunk(rows: int, cost: Callable[[int], int], limit_bytes: float) -> int:
    """The largest chunk of at most `rows` that costs no more than the limit, or 1."""
    return next((size for size in chunk_sizes(rows) if cost(size) <= limit_bytes), 1)


def sampled_row_bytes(shapes: Shapes) -> int:
    """The least budget of any use: one token, with a temperature, top-k and top-p."""
    load = Load(1, Sampling(processed=True, filters=TOP_K | TOP_P))
    return stock_step_bytes(shapes, load, 1)

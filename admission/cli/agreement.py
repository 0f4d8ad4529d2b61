"""Whether two engines give the same scores, as far as rounding lets them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from admission.cli.engines import Facts, Prompts, Row, Scores

TOP_KS = (0, 1, 5, 20, 100, 300)
# The shared prompts part one token short of a KV block's end.
STEM_TOKENS, TAIL_TOKENS, SIBLINGS = 143, 8, 24
SHORT_TOKENS = 20
# The least that is allowed. In 16 bits it is the last place of a logit of 16 to 32,
# which may round either way even if stock happened to repeat itself exactly.
ROUNDING = {"float32": 1e-4, "float16": 2**-6, "bfloat16": 2**-3}


class Call(NamedTuple):
    prompts: Prompts
    options: dict[str, Any]  # of `SamplingParams`


def calls_for(tokens: list[int], facts: Facts) -> dict[str, Call]:
    """Made from one long text, and to be sent in this order."""
    stem_tokens = min(STEM_TOKENS, facts.max_model_len - TAIL_TOKENS - 1)
    text = iter(tokens)

    def take(count: int) -> list[int]:
        return [next(text) for _ in range(count)]

    top_ks = sorted({min(top_k, facts.max_logprobs) for top_k in TOP_KS})
    calls = {
        f"k={top_k}": Call([take(stem_tokens)], {"prompt_logprobs": top_k})
        for top_k in top_ks
    }
    stem, options = take(stem_tokens), {"prompt_logprobs": min(top_ks[-1], 5)}
    for name, count in ("Reuse inside a block", SIBLINGS), ("Reuse across calls", 4):
        calls[name] = Call([stem + take(TAIL_TOKENS) for _ in range(count)], options)
    return calls


def in_other_batches(call: Call) -> Iterator[Call]:
    """Calls that ask stock for some of the same rows, in steps of other sizes."""
    prompts, options = call
    yield Call([prompt[:SHORT_TOKENS] for prompt in prompts], options)
    start = len(prompts[0]) - TAIL_TOKENS - 1
    resumed = {"prompt_logprob_start": start, "skip_reading_prefix_cache": False}
    yield Call(prompts, options | resumed)


def largest_gap(scores: Scores, reference: Scores, is_partial: bool = False) -> float:
    """Between any two logprobs. Unless `is_partial`, a missing row is infinite."""
    gaps = [0.0]
    for rows, reference_rows in zip(scores.rows, reference.rows, strict=True):
        if len(rows) != len(reference_rows) and not is_partial:
            return math.inf
        for row, reference_row in zip(rows, reference_rows, strict=False):
            if row or (reference_row and not is_partial):
                gaps += _gap(row, reference_row), _gap(reference_row, row)
    return max(gaps)


def _gap(row: Row, other: Row) -> float:
    if not row or not other or next(iter(row)) != next(iter(other)):
        return math.inf
    # A token that only one has in its top k must be as good as the other's last.
    last = min(list(other.values())[1:] or other.values())
    return max(
        _distance(logprob, other.get(token, min(last, logprob)))
        for token, logprob in row.items()
    )


def _distance(value: float, other: float) -> float:
    if value == other or (math.isnan(value) and math.isnan(other)):
        return 0.0
    return math.inf if math.isnan(value - other) else abs(value - other)

"""What a scoring call is asked, what it keeps while it works, and what it returns."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)
# A row's peak starts here. It is finite so that a tile of -inf adds 0 and not NaN.
LOWEST = torch.finfo(torch.float32).min
# exp2 of this is 0. Exponents stop here before they are multiplied by their own
# power, because 0 x -inf is NaN.
LEAST_EXPONENT = -200.0
# Beyond these a temperature changes no probability, and its arithmetic overflows.
COLDEST, HOTTEST = 1e-30, 1e30


class Query(NamedTuple):
    """What to find in each row. An id outside the vocabulary gets -inf."""

    targets: Tensor  # int64 [rows], contiguous
    top_k: int = 0
    given_ids: Tensor | None = None  # int64 [rows, m]
    temperatures: Tensor | None = None  # float32 [rows], contiguous; None if all are 1
    entropy: bool = False
    raw_logits: bool = False  # logits in place of logprobs
    # int64 [rows], contiguous: where each row is in the hidden states. None if they
    # hold just these rows, in order.
    positions: Tensor | None = None

    def chunks(self, size: int) -> list[slice]:
        rows = self.targets.shape[0]
        return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]

    def hidden_rows(self, hidden: Tensor, rows: slice) -> Tensor:
        if self.positions is None:
            return hidden[rows]
        return hidden.index_select(0, self.positions[rows])

    def rates(self) -> Tensor:
        """What turns each row's logits into powers of two, at its temperature."""
        if self.temperatures is None:
            return torch.full_like(self.targets, LOG2_E, dtype=torch.float32)
        return LOG2_E / self.temperatures.clamp(COLDEST, HOTTEST)


class _Columns(NamedTuple):
    token_ids: Tensor  # int32 [rows, 1 + k]: the target, then the top k in order
    logprobs: Tensor  # float32 [rows, 1 + k]
    ranks: Tensor  # int64 [rows]: how many logits are at least the target's


class Scores(_Columns):
    """Unpacks as `token_ids, logprobs, ranks`, whatever else was asked for."""

    given_logprobs: Tensor | None = None  # float32 [rows, m]
    entropy: Tensor | None = None  # float32 [rows], in nats


class Findings:
    """What is known of each row so far. Its logits become the logprobs, in place."""

    def __init__(self, query: Query) -> None:
        rows, device = len(query.targets), query.targets.device

        def empty(dtype: torch.dtype, *columns: int) -> Tensor:
            return torch.empty(rows, *columns, dtype=dtype, device=device)

        # The target, then the top k. An id of -1 is a place that is still empty.
        self.token_ids = empty(torch.int32, 1 + query.top_k)
        self.logits = empty(torch.float32, 1 + query.top_k)
        self.ranks = empty(torch.int64)
        # With e = (logit - peak) x rate, the columns are the peak (the largest logit),
        # the total (the sum of 2^e) and the moment (the sum of e x 2^e).
        self.sums = empty(torch.float32, 3)
        self.entropy = empty(torch.float32) if query.entropy else None
        self.given_logits = None
        if query.given_ids is not None:
            self.given_logits = empty(torch.float32, query.given_ids.shape[1])

    def set_to_nothing(self) -> None:
        """The findings of a rank whose shard is all padding."""
        self.token_ids.fill_(-1)
        self.logits.fill_(-torch.inf)
        self.ranks.zero_()
        self.sums.zero_()[:, 0] = LOWEST
        if self.given_logits is not None:
            self.given_logits.fill_(-torch.inf)

    def as_scores(self) -> Scores:
        scores = Scores(self.token_ids, self.logits, self.ranks)
        scores.given_logprobs, scores.entropy = self.given_logits, self.entropy
        return scores

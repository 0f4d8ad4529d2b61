"""What the two scorers share: their results, and the step from logits to logprobs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from admission.cost.scoring import HeadShape
from admission.cost.tiling import padded_rows, usable_rows
from admission.scoring.kernel import Kernel, Sums, eager_kernel
from admission.scoring.ranks import Ranks, together
from admission.scoring.scan import Scan, WriteTile


class Scores(NamedTuple):
    token_ids: Tensor  # int32 [rows, 1 + k]: the target, then the top k in order
    logprobs: Tensor  # float32 [rows, 1 + k]
    ranks: Tensor  # int64 [rows]: how many logits are at least the target's


@dataclass
class Task:
    """One call's inputs, and its outputs while they are still logits."""

    hidden: Tensor
    rows: Tensor
    asked: Tensor  # [rows] targets, or [rows, m] ids to look up
    chunk_rows: int
    logits: Tensor  # laid out as the result
    top_ids: Tensor | None  # [rows, k]; None when ids are looked up
    sums: Sums

    @property
    def top_k(self) -> int:
        return 0 if self.top_ids is None else self.top_ids.shape[1]

    @property
    def largest_chunk(self) -> int:
        return min(self.chunk_rows, len(self.rows))

    def chunks(self, size: int | None = None) -> Iterator[slice]:
        size = size or self.chunk_rows
        return (slice(i, i + size) for i in range(0, len(self.rows), size))

    def padded_hidden(self, chunk: slice) -> Tensor:
        rows = self.rows[chunk]
        padding = rows[:1].expand(padded_rows(len(rows)) - len(rows))
        return self.hidden.index_select(0, torch.cat((rows, padding)))

    def reduce(self, scan: Scan, chunk: slice, write_tile: WriteTile) -> None:
        asked, logits = self.asked[chunk], self.logits[chunk]
        if self.top_ids is None:
            sums = scan.pick(write_tile, asked, logits)
        else:
            top = logits[:, 1:], self.top_ids[chunk]
            sums = scan.rank(write_tile, asked, logits[:, 0], *top)
        for whole, part in zip(self.sums, sums, strict=True):
            whole[chunk] = part


class Scorer(ABC):
    """Scores rows of hidden states, at most `chunk_rows` at a time.

    Every rank makes the same calls. If memory runs out on any, the call raises an
    allocation failure on all, and can be made again with a smaller chunk.
    """

    def __init__(self, shape: HeadShape, ranks: Ranks, raw_logits: bool) -> None:
        self.shape, self.ranks, self.raw_logits = shape, ranks, raw_logits
        self.kernel: Kernel = eager_kernel

    @abstractmethod
    def warm_up(self) -> None:
        """Compile. No other method does, and without it they are only slower."""

    @abstractmethod
    def _fill(self, task: Task) -> None:
        """Write the task's logits, ids and sums over the whole vocabulary."""

    @torch.no_grad()
    def score(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, top_k: int, chunk_rows: int
    ) -> Scores:
        """Score `hidden[rows]`. A target outside the vocabulary gets -inf."""
        chunk_rows = self._agree_on(chunk_rows)
        with together(self.ranks):
            ids = hidden.new_empty(len(rows), 1 + top_k, dtype=torch.int32)
            logits = torch.empty_like(ids, dtype=torch.float32)
            sums = Sums.start(len(rows), hidden.device)
            self._run(Task(hidden, rows, targets, chunk_rows, logits, ids[:, 1:], sums))
            unknown = self._unknown(targets)
            ids[:, 0] = targets
            logits[:, 0].masked_fill_(unknown, -torch.inf)
            ranks = sums.rank.long().masked_fill_(unknown, self.shape.vocab_size + 1)
        return Scores(ids, logits, ranks)

    @torch.no_grad()
    def score_ids(
        self, hidden: Tensor, rows: Tensor, token_ids: Tensor, chunk_rows: int
    ) -> Tensor:
        """Each row's logprobs for its own [rows, m] ids. A negative id gets -inf."""
        chunk_rows = self._agree_on(chunk_rows)
        with together(self.ranks):
            logits = hidden.new_zeros(token_ids.shape, dtype=torch.float32)
            sums = Sums.start(len(rows), hidden.device)
            self._run(Task(hidden, rows, token_ids, chunk_rows, logits, None, sums))
            logits.masked_fill_(self._unknown(token_ids), -torch.inf)
        return logits

    def _agree_on(self, chunk_rows: int) -> int:
        # The chunk sets the number of collectives, so it must be the same everywhere.
        chunk_rows = self.ranks.least(chunk_rows)
        if chunk_rows < 1:
            raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}")
        return usable_rows(chunk_rows)

    def _run(self, task: Task) -> None:
        if len(task.rows):
            self._fill(task)
        if not self.raw_logits:
            task.logits.sub_(task.sums.peak[:, None]).sub_(
                task.sums.total.log()[:, None]
            )

    def _unknown(self, token_ids: Tensor) -> Tensor:
        return (token_ids < 0).logical_or_(token_ids >= self.shape.vocab_size)

"""Scores through the model's own `compute_logits`, for heads of any other kind."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from admission.cost.scoring import HeadShape, logits_bytes, matmul_code_bytes
from admission.cost.tiling import padded_rows
from admission.scoring.compiler import compiled_kernel
from admission.scoring.failures import check_room
from admission.scoring.head import locate
from admission.scoring.ranks import ONE_RANK, Ranks, confirm
from admission.scoring.scan import Scan
from admission.scoring.scorer import Scorer, Task


class LogitsScorer(Scorer):
    """`logits_fn` returns whole rows on every rank, so there is nothing to exchange.

    Tiles are copied out in float32, so one kernel serves any type and any stride.
    """

    def __init__(
        self,
        logits_fn: Callable[[Tensor], Tensor],
        shape: HeadShape,
        ranks: Ranks = ONE_RANK,
        raw_logits: bool = False,
    ) -> None:
        shape = replace(shape, tiled=False, threads=torch.get_num_threads())
        super().__init__(shape, ranks, raw_logits)
        self.logits_fn = logits_fn

    def warm_up(self) -> None:
        device = torch.empty(0, device=self.shape.device).device
        self.kernel = compiled_kernel(torch.float32, device)

    def _fill(self, task: Task) -> None:
        for chunk in task.chunks():
            # Neither the model's gather nor its matmul survives a failed allocation.
            needed = logits_bytes(self.shape, padded_rows(len(task.rows[chunk])))
            needed += matmul_code_bytes(self.shape.device, self.shape.itemsize)
            check_room(needed, task.hidden.device)
            confirm(self.ranks)
            self._scan(task, chunk)

    def _scan(self, task: Task, chunk: slice) -> None:
        logits = self.logits_fn(task.padded_hidden(chunk))
        asked, vocab_size = task.asked[chunk], self.shape.vocab_size
        if logits.shape[1] != vocab_size:
            raise ValueError(
                f"the model gave {logits.shape[1]} logits a row, not {vocab_size}"
            )
        if task.top_ids is not None:
            columns, _ = locate(asked[:, None], 0, vocab_size)
            task.logits[chunk, :1] = logits.gather(1, columns)

        def write_tile(start: int, tile: Tensor) -> None:
            tile.copy_(logits[:, start : start + tile.shape[1]])

        scan = Scan(self.kernel, range(vocab_size), task.logits, len(asked), task.top_k)
        task.reduce(scan, chunk, write_tile)

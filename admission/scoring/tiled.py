"""Scores straight from the head's weight, one tile of the vocabulary at a time."""

from functools import partial

import torch

from admission.cost.scoring import HeadShape, target_row_bytes, tile_bytes
from admission.scoring.compiler import compiled_kernel
from admission.scoring.exchange import merge_shards
from admission.scoring.failures import check_room
from admission.scoring.head import Head
from admission.scoring.ranks import ONE_RANK, Ranks, confirm
from admission.scoring.scan import Scan
from admission.scoring.scorer import Scorer, Task


class TiledScorer(Scorer):
    """Each rank scans its own shard. Only targets, sums and the top k cross ranks."""

    def __init__(
        self, head: Head, ranks: Ranks = ONE_RANK, raw_logits: bool = False
    ) -> None:
        shape = HeadShape(
            vocab_size=head.vocab_size,
            hidden_size=head.weight.shape[1],
            itemsize=head.weight.element_size(),
            tp_size=ranks.size,
            device=head.weight.device.type,
            threads=torch.get_num_threads(),
        )
        super().__init__(shape, ranks, raw_logits)
        self.head = head

    def warm_up(self) -> None:
        self.kernel = compiled_kernel(self.head.weight.dtype, self.head.weight.device)

    def _fill(self, task: Task) -> None:
        if task.top_ids is not None:
            self._find_target_logits(task)
        self._scan(task)
        if self.ranks.size > 1:
            merge_shards(task, self.shape, self.ranks)

    def _find_target_logits(self, task: Task) -> None:
        """A rank can be counted during the scan only if its logit is known before."""
        logits = torch.empty_like(task.sums.peak)
        room = tile_bytes(self.shape, task.largest_chunk)
        for rows in task.chunks(max(1, room // target_row_bytes(self.shape))):
            logits[rows] = self.head.target_logits(
                task.hidden, task.rows[rows], task.asked[rows]
            )
        check_room(logits.nbytes, logits.device)
        confirm(self.ranks)
        task.logits[:, 0] = self.ranks.all_reduce(logits)

    def _scan(self, task: Task) -> None:
        head = self.head
        token_ids = range(head.vocab_start, head.vocab_start + len(head.weight))
        scan = Scan(self.kernel, token_ids, head.weight, task.largest_chunk, task.top_k)
        for chunk in task.chunks():
            task.reduce(
                scan, chunk, partial(head.write_logits, task.padded_hidden(chunk))
            )

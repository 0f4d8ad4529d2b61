"""The candidates for each row's top k, carried from tile to tile."""

import torch
from torch import Tensor

from admission.cost.tiling import BLOCK, Tiling


class BlockShortlist:
    """Keeps the k blocks with the largest maxima: the top k logits are among them.

    `pool` is one flat tensor, with the tile at its start and the kept blocks at its
    end, so that a single lookup picks the best of both.
    """

    def __init__(self, pool: Tensor, rows: int, top_k: int, kept_blocks: int) -> None:
        self.top_k, self.kept_blocks = top_k, kept_blocks
        self.pool = pool
        self.kept_start = len(pool) // BLOCK - rows * kept_blocks
        self.row = torch.arange(rows, device=pool.device)[:, None]
        self.maxima = pool.new_empty(rows, 0)
        # The token id of each kept block's first column.
        self.first_ids = self.row.new_empty(rows, 0, dtype=torch.int32)
        self.tail: Tensor | None = None

    def add(self, tile: Tensor, first_id: int, maxima: Tensor) -> None:
        rows, width = tile.shape
        first_ids = torch.arange(
            first_id, first_id + width, BLOCK, dtype=torch.int32, device=tile.device
        )
        first_ids = torch.cat((self.first_ids, first_ids.expand(rows, -1)), dim=1)
        if width < BLOCK:
            # The last tile of an odd vocabulary: all of it goes to the final search.
            self.tail, self.first_ids = tile, first_ids
            return
        old, new = self.maxima.shape[1], maxima.shape[1]
        self.maxima, best = torch.cat((self.maxima, maxima), dim=1).topk(
            min(self.kept_blocks, old + new), sorted=False
        )
        self.first_ids = first_ids.gather(1, best)
        best += torch.where(
            best < old, self.row * old + self.kept_start, self.row * new - old
        )
        blocks = self.pool.view(-1, BLOCK).index_select(0, best.view(-1))
        self._kept().copy_(blocks.view(rows, -1))

    def best(self) -> tuple[Tensor, Tensor]:
        """The top logits in descending order, and their ids."""
        logits = self._kept()
        if self.tail is not None:
            logits = torch.cat((logits, self.tail), dim=1)
        logits, places = logits.topk(self.top_k)
        return logits, self.first_ids.gather(1, places // BLOCK) + places % BLOCK

    def _kept(self) -> Tensor:
        rows, blocks = self.maxima.shape
        kept = self.pool.narrow(0, self.kept_start * BLOCK, rows * blocks * BLOCK)
        return kept.view(rows, blocks * BLOCK)


class WideShortlist:
    """For a k too wide for blocks to help: collects logits, and prunes when full."""

    def __init__(self, like: Tensor, rows: int, top_k: int, columns: int) -> None:
        self.top_k = top_k
        self.logits = like.new_empty(rows, columns)
        self.ids = like.new_empty(rows, columns, dtype=torch.int32)
        self.filled = 0

    def add(self, tile: Tensor, first_id: int, maxima: Tensor) -> None:
        width = tile.shape[1]
        if self.filled + width > self.logits.shape[1]:
            kept = slice(self.top_k)
            self.logits[:, kept], self.ids[:, kept] = self.best(in_order=False)
            self.filled = self.top_k
        columns = slice(self.filled, self.filled + width)
        self.logits[:, columns] = tile
        self.ids[:, columns] = torch.arange(
            first_id, first_id + width, dtype=torch.int32, device=tile.device
        )
        self.filled += width

    def best(self, in_order: bool = True) -> tuple[Tensor, Tensor]:
        """The top logits and their ids."""
        logits, places = self.logits[:, : self.filled].topk(self.top_k, sorted=in_order)
        return logits, self.ids.gather(1, places)


def blocks_to_keep(tiling: Tiling, top_k: int, shard_size: int) -> int:
    return min(top_k, shard_size // BLOCK) if tiling.searches_blocks(top_k) else 0

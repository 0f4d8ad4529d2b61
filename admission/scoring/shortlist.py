"""The candidates for each row's top k, which a CPU carries from tile to tile."""

import torch
from torch import Tensor

from admission.cost.tiling import BLOCK, searches_blocks
from admission.scoring.selection import top_k_of


class BlockShortlist:
    """Keeps the k blocks with the largest maxima: the top k logits are among them.

    `pool` is [room for kept blocks, the tile, the same room again]. The kept blocks
    change sides with each tile, so that one lookup moves the best of both.
    """

    def __init__(self, pool: Tensor, room: int, rows: int, top_k: int) -> None:
        self.pool, self.room, self.top_k = pool.view(-1, BLOCK), room // BLOCK, top_k
        self.row = torch.arange(rows, device=pool.device)[:, None]
        self.kept, self.is_on_left = self.pool[:0], True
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
            min(self.top_k, old + new), sorted=False
        )
        self.first_ids = first_ids.gather(1, best)

        if self.is_on_left:
            source, target = self.pool[: -self.room], self.pool[-self.room :]
            kept_start, tile_start = 0, self.room
        else:
            source, target = self.pool[self.room :], self.pool[: self.room]
            kept_start, tile_start = len(source) - self.room, 0
        in_kept = self.row * old + kept_start
        best += in_kept.where(best < old, self.row * new + tile_start - old)
        self.kept, self.is_on_left = target[: best.numel()], not self.is_on_left
        torch.index_select(source, 0, best.view(-1), out=self.kept)

    def best(self) -> tuple[Tensor, Tensor]:
        """The top logits in descending order, and their ids."""
        rows, blocks = self.maxima.shape
        logits = self.kept.view(rows, blocks * BLOCK)
        if self.tail is not None:
            side = 0 if not self.is_on_left else len(self.pool) - self.room
            spare = self.pool[side:].view(-1)[: logits.numel() + self.tail.numel()]
            logits = torch.cat((logits, self.tail), dim=1, out=spare.view(rows, -1))
        logits, places = top_k_of(logits, self.top_k, in_order=True)
        return logits, self.first_ids.gather(1, places // BLOCK) + places % BLOCK


class WideShortlist:
    """For a k too wide for blocks to help: collects logits, and prunes when full."""

    def __init__(self, like: Tensor, rows: int, top_k: int, columns: int) -> None:
        self.top_k = top_k
        self.logits = like.new_empty(rows, columns)
        self.filled = 0
        # The ids of what the last pruning kept. Later columns have consecutive ids.
        self.kept_ids: Tensor | None = None
        self.id_offset = 0

    def add(self, tile: Tensor, first_id: int, maxima: Tensor) -> None:
        width = tile.shape[1]
        if self.filled + width > self.logits.shape[1]:
            self.logits[:, : self.top_k], self.kept_ids = self.best(in_order=False)
            self.filled = self.top_k
        self.logits[:, self.filled : self.filled + width] = tile
        self.id_offset = first_id - self.filled
        self.filled += width

    def best(self, in_order: bool = True) -> tuple[Tensor, Tensor]:
        """The top logits and their ids."""
        logits, places = top_k_of(self.logits[:, : self.filled], self.top_k, in_order)
        ids = places.int().add_(self.id_offset)
        if self.kept_ids is not None:
            is_kept = places < self.top_k
            ids = self.kept_ids.gather(1, places.clamp_max_(self.top_k - 1)).where(
                is_kept, ids
            )
        return logits, ids


def room_for_blocks(rows: int, top_k: int, shard_size: int) -> int:
    """The logits on each side of the tile: the kept blocks, and a last short one."""
    if top_k == 0 or not searches_blocks(top_k):
        return 0
    return rows * (min(top_k, shard_size // BLOCK) + 1) * BLOCK

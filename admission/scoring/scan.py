"""Reduces a chunk of rows, tile by tile, whatever makes the logits."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from admission.cost.tiling import BLOCK, padded_rows, tiling_for
from admission.scoring.head import locate
from admission.scoring.kernel import Kernel, Sums, eager_kernel
from admission.scoring.shortlist import BlockShortlist, WideShortlist, room_for_blocks

# Writes a chunk's logits, from a column of the shard on, into [padded rows, width].
WriteTile = Callable[[int, Tensor], object]


class Scan:
    """The workspace of one call, and the loops that use it."""

    def __init__(
        self, kernel: Kernel, token_ids: range, like: Tensor, rows: int, top_k: int
    ) -> None:
        self.kernel, self.token_ids = kernel, token_ids
        self.tiling = tiling_for(like.device.type)
        self.top_k = min(top_k, len(token_ids))
        self.room = room_for_blocks(self.tiling, rows, self.top_k, len(token_ids))
        tile_blocks = -(-min(self.tiling.columns, len(token_ids)) // BLOCK)
        self.pool = like.new_empty(
            padded_rows(rows) * tile_blocks * BLOCK + 2 * self.room
        )

    def rank(
        self,
        write_tile: WriteTile,
        targets: Tensor,
        target_logits: Tensor,
        top_logits: Tensor,
        top_ids: Tensor,
    ) -> Sums:
        """Sum each row, rank its target, and write the shard's top k."""
        rows = len(targets)
        sums = Sums.start(rows, self.pool.device)
        shortlist = self._shortlist(rows)
        target = target_logits.clone(memory_format=torch.contiguous_format)
        own_logits = target.to(self.pool.dtype)
        row = torch.arange(rows, device=targets.device)
        for first_id, tile in self._tiles(write_tile, rows):
            # The target's logit came from a dot product of its own, which may round
            # differently. It must count itself, and have the same bits in the top k.
            column, inside = locate(targets, first_id, tile.shape[1])
            # Not scatter_, which on a CPU copies a 16-bit tile to float32 and back.
            tile[row, column] = own_logits.where(inside, tile[row, column])
            maxima, sums = self._reduce(tile, target, sums)
            if shortlist:
                shortlist.add(tile, first_id, maxima)
        if shortlist:
            top_logits[:, : self.top_k], top_ids[:, : self.top_k] = shortlist.best()
        # A shard smaller than k leaves places for the other shards to fill.
        top_logits[:, self.top_k :], top_ids[:, self.top_k :] = -torch.inf, -1
        return sums

    def pick(self, write_tile: WriteTile, token_ids: Tensor, logits: Tensor) -> Sums:
        """Sum each row, and write the logits of those ids that the shard holds."""
        sums = Sums.start(len(token_ids), self.pool.device)
        no_target = torch.zeros_like(sums.peak)
        for first_id, tile in self._tiles(write_tile, len(token_ids)):
            _, sums = self._reduce(tile, no_target, sums)
            _pick_from_tile(tile, first_id, token_ids, logits)
        return sums

    def _tiles(self, write_tile: WriteTile, rows: int) -> Iterator[tuple[int, Tensor]]:
        """Tiles of whole blocks, then the few columns that are left."""
        start, padded = 0, padded_rows(rows)
        while left := len(self.token_ids) - start:
            width = min(self.tiling.columns, left // BLOCK * BLOCK or left)
            tile = self.pool.narrow(0, self.room, padded * width).view(padded, width)
            write_tile(start, tile)
            yield self.token_ids[start], tile[:rows]
            start += width

    def _reduce(self, tile: Tensor, target: Tensor, sums: Sums) -> tuple[Tensor, Sums]:
        if tile.shape[1] < BLOCK:
            maxima, *new = eager_kernel(tile[:, None], target, *sums)
        else:
            maxima, *new = self.kernel(tile.view(len(tile), -1, BLOCK), target, *sums)
        return maxima, Sums(*new)

    def _shortlist(self, rows: int) -> BlockShortlist | WideShortlist | None:
        if self.top_k == 0:
            return None
        if self.tiling.searches_blocks(self.top_k):
            return BlockShortlist(self.pool, self.room, rows, self.top_k)
        columns = self.tiling.shortlist_columns(self.top_k, len(self.token_ids))
        return WideShortlist(self.pool, rows, self.top_k, columns)


def _pick_from_tile(tile: Tensor, first_id: int, ids: Tensor, logits: Tensor) -> None:
    columns, inside = locate(ids, first_id, tile.shape[1])
    torch.where(inside, tile.gather(1, columns).float(), logits, out=logits)

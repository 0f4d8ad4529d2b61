"""The reduction in torch: a CPU's, and that of a GPU whose kernels were not built."""

from collections.abc import Iterator

import torch
from torch import Tensor

from admission.cost import tiling
from admission.cost.reductions import target_row_bytes
from admission.cost.tiling import BLOCK
from admission.scoring.compiler import compiled_kernel
from admission.scoring.head import Head
from admission.scoring.query import LOWEST
from admission.scoring.scan import ScanInputs
from admission.scoring.selection import select_top, write_top
from admission.scoring.shortlist import BlockShortlist, WideShortlist, room_for_blocks
from admission.scoring.torch_kernel import Kernel, eager_kernel
from admission.scoring.torch_parts import find_targets, finish_rows, locate, pick


class TorchReduction:
    """Until `compile` is called, scans are slower, and as right."""

    def __init__(self) -> None:
        self._kernels: dict[torch.dtype, Kernel] = {}

    def compile(self, dtype: torch.dtype) -> None:
        self._kernels[dtype] = compiled_kernel(dtype)

    def scan(self, inputs: ScanInputs) -> "TorchScan":
        return TorchScan(self._kernels, inputs)


class TorchScan:
    """See `Scan`."""

    needs_finished_logits = True

    def __init__(self, kernels: dict[torch.dtype, Kernel], inputs: ScanInputs) -> None:
        head, shape, tile, query, findings = inputs
        self._kernels, self._shape, self._tile = kernels, shape, tile
        self._query, self._findings = query, findings
        self._dtype, self._token_ids = head.dtype, head.token_ids
        self._rates = query.rates()
        size = len(self._token_ids)
        self._top_k = min(query.top_k, size)
        # The compiled kernel takes whole blocks, so a CPU leaves the rest for last.
        last = size - size % BLOCK if shape.device == "cpu" else size
        edges = sorted({*range(0, size, tile.columns), last, size})
        self._columns = list(map(range, edges, edges[1:]))
        is_one_tile = len(self._columns) == 1
        self.sees_whole_rows = not shape.tiled or (is_one_tile and shape.tp_size == 1)
        rows = min(tile.rows, query.targets.shape[0])
        self._room = 0 if is_one_tile else room_for_blocks(rows, self._top_k, size)
        self._pool: Tensor | None = None
        self._shortlist: BlockShortlist | WideShortlist | None = None

    def target_logits(self, head: Head, hidden: Tensor) -> Tensor:
        tile_bytes = self._tile.size * self._shape.itemsize
        step = max(1, tile_bytes // target_row_bytes(self._shape))
        return find_targets(head, hidden, self._query, step)

    def hidden_rows(self, hidden: Tensor, rows: slice) -> Tensor:
        count = rows.stop - rows.start
        spare = tiling.padded_rows(self._shape, count) - count
        if not spare:
            return self._query.hidden_rows(hidden, rows)
        places = torch.arange(rows.start, rows.stop + spare).clamp_max_(rows.stop - 1)
        if self._query.positions is not None:
            places = self._query.positions[places]
        return hidden.index_select(0, places)

    def tiles(self, num_rows: int) -> Iterator[tuple[int, Tensor]]:
        if self._pool is None:
            size = self._tile.size + 2 * self._room
            self._pool = self._rates.new_empty(size, dtype=self._dtype)
        for columns in self._columns:
            shape, strides = (num_rows, len(columns)), (len(columns), 1)
            yield columns.start, self._pool.as_strided(shape, strides, self._room)

    def add(self, tile: Tensor, rows: slice, start: int) -> None:
        query, findings = self._query, self._findings
        tile = tile[: rows.stop - rows.start]
        token_ids = self._token_ids[start : start + tile.shape[1]]
        if start == 0:
            self._begin(tile, rows)
        if not self.sees_whole_rows:
            # The target's logit came from a dot product of its own, which may round
            # differently. It must count itself, and have the same bits in the top k.
            column, inside = locate(query.targets[rows], token_ids)
            # Not scatter_, which on a CPU copies a 16-bit tile to float32 and back.
            own = self._row, column
            tile[own] = self._target.to(tile.dtype).where(inside, tile[own])
        maxima = self._reduce(tile, rows)
        if findings.given_logits is not None and query.given_ids is not None:
            pick(tile, token_ids, query.given_ids[rows], findings.given_logits[rows])
        if self._shortlist:
            self._shortlist.add(tile, token_ids.start, maxima)
        if token_ids.stop == self._token_ids.stop:
            findings.sums[rows], findings.ranks[rows] = self._sums, self._ranks
            if self._shortlist:
                write_top(findings, rows, *self._shortlist.best())
                self._shortlist = None
            else:
                select_top(findings, rows, tile, token_ids.start)

    def add_whole_rows(self, logits: Tensor, rows: slice) -> None:
        logits = logits[: rows.stop - rows.start]
        if len(self._columns) == 1:
            self.add(logits.contiguous(), rows, 0)
            return
        self._dtype = logits.dtype
        self._read_target(logits, rows)
        for start, tile in self.tiles(len(logits)):
            self.add(tile.copy_(logits[:, start : start + tile.shape[1]]), rows, start)
        self.release()  # before the model makes the next chunk's logits

    def release(self) -> None:
        self._pool = None

    def finish(self) -> None:
        finish_rows(self._findings, self._query, self._shape.vocab_size)

    def _begin(self, tile: Tensor, rows: slice) -> None:
        """Start the running figures of a chunk, given its first tile."""
        findings, count = self._findings, tile.shape[0]
        if self.sees_whole_rows and len(self._columns) == 1:
            self._read_target(tile, rows)
        elif not self.sees_whole_rows:
            self._target = findings.logits[rows, 0].contiguous()
            self._row = torch.arange(count, device=tile.device)
        self._sums, self._ranks = findings.sums[rows], findings.ranks[rows].zero_()
        self._sums.zero_()[:, 0] = LOWEST
        if findings.given_logits is not None:
            findings.given_logits[rows] = -torch.inf
        if self._top_k == 0 or len(self._columns) == 1:
            return
        assert self._pool is not None
        if tiling.searches_blocks(self._top_k):
            self._shortlist = BlockShortlist(self._pool, self._room, count, self._top_k)
        else:
            columns = tiling.shortlist_columns(self._top_k, len(self._token_ids))
            self._shortlist = WideShortlist(self._pool, count, self._top_k, columns)

    def _read_target(self, logits: Tensor, rows: slice) -> None:
        columns = self._query.targets[rows, None].clamp(0, logits.shape[1] - 1)
        self._target = logits.gather(1, columns).view(-1).float()
        self._findings.logits[rows, 0] = self._target

    def _reduce(self, tile: Tensor, rows: slice) -> Tensor:
        """Add a tile to the running figures, and give the maxima of its blocks."""
        count, width = tile.shape
        kernel, block = self._kernels.get(tile.dtype, eager_kernel), BLOCK
        if width % BLOCK:
            kernel, block = eager_kernel, width
        blocks = tile.view(count, -1, block)
        maxima, self._sums, self._ranks = kernel(
            blocks, self._target, self._rates[rows], self._sums, self._ranks
        )
        return maxima

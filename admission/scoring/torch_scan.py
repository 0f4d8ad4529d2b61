"""The reduction in torch: a CPU's, and that of a GPU whose kernels were not built."""

from collections.abc import Iterator

import torch
from torch import Tensor

from admission.cost import tiling
from admission.cost.reductions import GIVEN_IDS_AT_ONCE, target_row_bytes
from admission.cost.tiling import BLOCK, HeadShape, Tile
from admission.scoring.compiler import compiled_kernel
from admission.scoring.head import Head, ModelHead
from admission.scoring.query import COLDEST, HOTTEST, LOG2_E, LOWEST, Findings, Query
from admission.scoring.selection import select_top, write_top
from admission.scoring.shortlist import BlockShortlist, WideShortlist, room_for_blocks
from admission.scoring.torch_kernel import Kernel, eager_kernel


class TorchReduction:
    """Only `warm_up` compiles. Without it scans are slower, and as right."""

    def __init__(self) -> None:
        self._kernels: dict[torch.dtype, Kernel] = {}

    def warm_up(self, head: Head | ModelHead, device: torch.device) -> None:
        if device.type == "cpu":
            self._kernels[head.dtype] = compiled_kernel(head.dtype)

    def scan(
        self,
        head: Head | ModelHead,
        shape: HeadShape,
        tile: Tile,
        query: Query,
        findings: Findings,
    ) -> "TorchScan":
        return TorchScan(self._kernels, head, shape, tile, query, findings)


class TorchScan:
    """See `Scan`."""

    needs_finished_logits = True

    def __init__(
        self,
        kernels: dict[torch.dtype, Kernel],
        head: Head | ModelHead,
        shape: HeadShape,
        tile: Tile,
        query: Query,
        findings: Findings,
    ) -> None:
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
        self._chunk_rows = min(tile.rows, len(query.targets))
        self._room = room_for_blocks(self._chunk_rows, self._top_k, size) * (
            not is_one_tile
        )
        self._pool: Tensor | None = None
        self._shortlist: BlockShortlist | WideShortlist | None = None

    def target_logits(self, head: Head, hidden: Tensor) -> Tensor:
        query = self._query
        logits = torch.zeros_like(query.targets, dtype=head.dtype)
        tile_bytes = self._tile.size * self._shape.itemsize
        step = max(1, tile_bytes // target_row_bytes(self._shape))
        for rows in query.chunks(step) if head.token_ids else ():
            columns, inside = locate(query.targets[rows], head.token_ids)
            products = head.weight.index_select(0, columns).float()
            sums = products.mul_(query.hidden_rows(hidden, rows)).sum(dim=1)
            if head.bias is not None:
                sums += head.bias[columns]
            # Rounded as the matmul's are, or the target would win or lose every tie.
            logits[rows] = sums.where(inside, 0)
        return logits

    def hidden_rows(self, hidden: Tensor, rows: slice) -> Tensor:
        count = rows.stop - rows.start
        spare = tiling.padded_rows(count) - count if hidden.is_cpu else 0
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
        findings = self._findings
        tile = tile[: rows.stop - rows.start]
        token_ids = self._token_ids[start : start + tile.shape[1]]
        if start == 0:
            self._begin(tile, rows)
        if not self.sees_whole_rows:
            # The target's logit came from a dot product of its own, which may round
            # differently. It must count itself, and have the same bits in the top k.
            column, inside = locate(self._query.targets[rows], token_ids)
            # Not scatter_, which on a CPU copies a 16-bit tile to float32 and back.
            own = self._row, column
            tile[own] = self._target.to(tile.dtype).where(inside, tile[own])
        maxima = self._reduce(tile, rows)
        if findings.given_logits is not None:
            self._pick_given(tile, rows, token_ids)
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
        query, findings = self._query, self._findings
        peak, total, moment = findings.sums[:, :, None].unbind(dim=1)
        log_total, vocab_size = total.log(), self._shape.vocab_size

        def to_scores(logits: Tensor) -> Tensor:
            if not query.raw_logits:
                logits.sub_(peak)
            if query.temperatures is not None:
                logits.div_(query.temperatures.clamp(COLDEST, HOTTEST)[:, None])
            return logits if query.raw_logits else logits.sub_(log_total)

        is_unknown = query.targets.clamp(0, vocab_size - 1) != query.targets
        to_scores(findings.logits)[:, 0].masked_fill_(is_unknown, -torch.inf)
        findings.ranks.masked_fill_(is_unknown, vocab_size + 1)
        findings.token_ids[:, 0] = query.targets
        if findings.given_logits is not None and query.given_ids is not None:
            scores = to_scores(findings.given_logits)
            for ids, part in _in_parts(query.given_ids, scores):
                part.masked_fill_((ids < 0) | (ids >= vocab_size), -torch.inf)
        if findings.entropy is not None:
            findings.entropy[:, None] = log_total - moment / (total * LOG2_E)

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

    def _pick_given(self, tile: Tensor, rows: slice, token_ids: range) -> None:
        given_ids, given_logits = self._query.given_ids, self._findings.given_logits
        assert given_ids is not None and given_logits is not None
        for ids, logits in _in_parts(given_ids[rows], given_logits[rows]):
            columns, inside = locate(ids, token_ids)
            logits.copy_(tile.gather(1, columns).where(inside, logits))


def locate(ids: Tensor, among: range) -> tuple[Tensor, Tensor]:
    """Each id's column in `among`, and whether it is there at all.

    An id that is elsewhere gets a valid column too: picking out the others would
    make the host wait for the device.
    """
    places = ids - among.start
    columns = places.clamp(0, len(among) - 1)
    return columns, columns == places


def _in_parts(ids: Tensor, logits: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A few columns of both at a time, so that temporaries do not grow with them."""
    step = max(1, GIVEN_IDS_AT_ONCE // len(ids))
    return zip(ids.split(step, dim=1), logits.split(step, dim=1), strict=True)

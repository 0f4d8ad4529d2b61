"""The reduction on a GPU: one launch for each tile, and one at the end."""

from collections.abc import Iterator

import torch
from torch import Tensor

from admission.cost.tiling import (
    GPU_ALIGNMENT,
    KERNEL_TOP_K,
    Tile,
    kernel_slots,
    round_up,
)
from admission.scoring import triton_kernels as kernels
from admission.scoring.head import Head
from admission.scoring.scan import ScanInputs
from admission.scoring.selection import select_top


class TritonReduction:
    """The kernels for a head whose logits are `dtype`, and capped or scaled if `caps`.

    They also serve whatever that head is later changed into.
    """

    def __init__(self, dtype: torch.dtype, caps: bool) -> None:
        self.dtype, self.caps = dtype, caps

    def variant(
        self, dtype: torch.dtype, top_k: int, entropy: bool
    ) -> tuple[int, bool, bool]:
        """`reduce_tile`'s SLOTS, CAPS and ENTROPY."""
        slots = kernel_slots(top_k)
        if dtype == self.dtype:
            return slots, self.caps, entropy
        # Only a patched head gets here. Two variants serve it, to keep start-up short.
        return slots and KERNEL_TOP_K, False, True

    def scan(self, inputs: ScanInputs) -> "TritonScan":
        return TritonScan(self, inputs)


class TritonScan:
    """See `Scan`."""

    def __init__(self, reduction: TritonReduction, inputs: ScanInputs) -> None:
        head, shape, tile, query, findings = inputs
        if tile.columns >= shape.scanned_columns:
            # The tile is meant to span the shard, which a head with more padding
            # than usual makes a little wider than the shape says.
            columns = round_up(len(head.token_ids), GPU_ALIGNMENT)
            tile = Tile(tile.rows, max(tile.columns, columns))
        self._reduction, self._tile = reduction, tile
        self._query, self._findings = query, findings
        self._dtype, self._token_ids = head.dtype, head.token_ids
        self._vocab_size = shape.vocab_size
        self._buffer: Tensor | None = None
        self._selects_in_kernel = query.top_k <= KERNEL_TOP_K
        # The exchange between ranks leaves the top k in order by itself.
        self._is_sharded = shape.tiled and shape.tp_size > 1
        self.sees_whole_rows = not self._is_sharded and tile.columns >= shape.vocab_size
        # torch selects a wider top k from the tile, so the tile itself must be capped.
        self.needs_finished_logits = not (reduction.caps and self._selects_in_kernel)
        self._cap_and_scale = 0.0, 1.0
        if isinstance(head, Head) and not self.needs_finished_logits:
            self._cap_and_scale = float(head.soft_cap or 0), float(head.scale)
        # None or a bool would make another variant of the kernel. So an array that
        # is absent is stood in for by one of its type, which is never touched.
        given_ids, temperatures = query.given_ids, query.temperatures
        self._arrays = (
            query.targets,
            findings.sums if temperatures is None else temperatures,
            int(temperatures is not None),
            query.targets if given_ids is None else given_ids,
            0 if given_ids is None else given_ids.stride(0),
            0 if given_ids is None else given_ids.shape[1],
            findings.token_ids,
            findings.logits,
            findings.sums if given_ids is None else findings.given_logits,
            findings.sums,
            findings.ranks,
            query.top_k,
        )

    def target_logits(self, head: Head, hidden: Tensor) -> Tensor:
        targets, positions = self._query.targets, self._query.positions
        logits = torch.empty_like(targets, dtype=head.dtype)
        kernels.find_targets[(len(targets),)](
            logits,
            targets,
            targets if positions is None else positions,
            int(positions is not None),
            *(hidden, *hidden.stride()),
            *(head.weight, *head.weight.stride()),
            head.weight if head.bias is None else head.bias,
            int(head.bias is not None),
            head.vocab_start,
            *head.weight.shape,
        )
        return logits

    def hidden_rows(self, hidden: Tensor, rows: slice) -> Tensor:
        return self._query.hidden_rows(hidden, rows)

    def tiles(self, num_rows: int) -> Iterator[tuple[int, Tensor]]:
        if self._buffer is None:
            self._buffer = self._findings.sums.new_empty(
                self._tile.size, dtype=self._dtype
            )
        size = len(self._token_ids)
        # A short last chunk has room for wider tiles.
        columns = self._tile.columns * (self._tile.rows // num_rows)
        for start in range(0, size, columns):
            width = min(columns, size - start)
            strides = round_up(width, GPU_ALIGNMENT), 1
            yield start, self._buffer.as_strided((num_rows, width), strides)

    def add(self, tile: Tensor, rows: slice, start: int) -> None:
        query, (num_rows, width) = self._query, tile.shape
        first_id = self._token_ids.start + start
        kernels.reduce_tile[(num_rows,)](
            tile,
            tile.stride(0),
            width,
            rows.start,
            first_id,
            int(start == 0),
            int(start + width >= len(self._token_ids)),
            int(self.sees_whole_rows),
            *self._arrays,
            *self._cap_and_scale,
            *self._reduction.variant(tile.dtype, query.top_k, query.entropy),
            num_warps=1,
        )
        if not self._selects_in_kernel:
            select_top(self._findings, rows, tile, first_id)

    def add_whole_rows(self, logits: Tensor, rows: slice) -> None:
        is_known_type = logits.dtype in (self._reduction.dtype, torch.float32)
        if not (is_known_type and _is_aligned(logits)):
            num_rows, width = logits.shape
            dtype = logits.dtype if is_known_type else torch.float32
            copy = logits.new_empty(
                num_rows, round_up(width, GPU_ALIGNMENT), dtype=dtype
            )
            logits = copy[:, :width].copy_(logits)
        self.add(logits, rows, 0)

    def release(self) -> None:
        self._buffer = None

    def finish(self) -> None:
        query, entropy = self._query, self._findings.entropy
        must_sort = self._selects_in_kernel and query.top_k > 1 and not self._is_sharded
        kernels.finish_rows[(len(query.targets),)](
            *self._arrays,
            self._findings.sums if entropy is None else entropy,
            int(entropy is not None),
            int(must_sort),
            self._vocab_size,
            int(query.raw_logits),
            num_warps=1,
        )


def _is_aligned(logits: Tensor) -> bool:
    """Whether the kernel can read these rows as it reads a tile of our own."""
    row_stride, column_stride = logits.stride()
    offsets = row_stride, logits.storage_offset()
    return column_stride == 1 and not any(n % GPU_ALIGNMENT for n in offsets)

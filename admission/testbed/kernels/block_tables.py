"""Block tables and staged writes. With several KV groups, tables come as addresses."""

import ctypes
from typing import Any

import numpy as np

from admission.testbed.kernels.batch import spans
from admission.testbed.kernels.stand_in import Array, replaces

# Like the pointer that it is read from, a table does not know where it ends.
Table = ctypes.c_int32 * (1 << 30)


def table_at(address: int) -> Array:
    return np.ctypeslib.as_array(Table.from_address(int(address)))


@replaces("buffer_utils._apply_write_kernel")
def apply_writes(
    grid: tuple[int, int],
    output: Array,
    output_stride: Any,
    write_indices: Array,
    write_starts: Array,
    write_contents: Array,
    write_cu_lens: Array,
    write_group_ids: Array | None,
) -> None:
    start = 0
    for i, end in enumerate(write_cu_lens[: grid[0]].tolist()):
        if write_group_ids is None:
            table, stride = output.reshape(-1), output_stride
        else:
            group = write_group_ids[i]
            table, stride = table_at(output[group]), int(output_stride[group])
        offset = int(write_indices[i]) * stride + int(write_starts[i])
        table[offset : offset + end - start] = write_contents[start:end]
        start = end


@replaces("block_table._gather_block_tables_kernel")
def gather_tables(
    grid: tuple[int, int],
    batch_idx_to_req_idx: Array,
    src_block_table_ptrs: Array,
    dst_block_table_ptrs: Array,
    block_table_strides: Array,
    num_blocks: Array,
    num_computed_tokens: Array,
    sliding_window_reach: Array,
    block_sizes: Array,
    mask_sliding_window: bool,
) -> None:
    reqs = batch_idx_to_req_idx.tolist()
    for group, stride in enumerate(block_table_strides.tolist()):
        source = table_at(src_block_table_ptrs[group])
        rows = table_at(dst_block_table_ptrs[group])[: grid[1] * stride]
        rows = rows.reshape(grid[1], stride)
        rows[len(reqs) :] = 0
        for i, req in enumerate(reqs):
            used = rows[i, : num_blocks[group, req]]
            used[:] = source[req * stride :][: len(used)]
            if mask_sliding_window and (reach := sliding_window_reach[group]) > 0:
                unseen_tokens = max(num_computed_tokens[req] - reach, 0)
                used[: unseen_tokens // block_sizes[group]] = 0


@replaces("block_table._compute_slot_mappings_kernel")
def map_slots(
    idx_mapping: Array,
    query_start_loc: Array,
    pos: Array,
    block_table_ptrs: Array,
    block_table_strides: Array,
    block_sizes: Array,
    slot_mapping_enabled: Array,
    slot_mappings: Array,
    cp_size: int,
    pad_id: int,
) -> Any:
    if cp_size > 1:
        return NotImplemented
    slot_mappings[:] = pad_id
    for group in np.flatnonzero(slot_mapping_enabled):
        table, size = table_at(block_table_ptrs[group]), block_sizes[group]
        blocks, offsets = np.divmod(pos, size)
        for req, start, end in spans(idx_mapping, query_start_loc):
            if req >= 0:
                ids = table[req * block_table_strides[group] + blocks[start:end]]
                slot_mappings[group, start:end] = ids * size + offsets[start:end]

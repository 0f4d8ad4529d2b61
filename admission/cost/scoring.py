"""Bytes that scoring needs on one rank, from shapes alone."""

from functools import lru_cache

from admission.cost import reductions
from admission.cost.reductions import KIB, MIB
from admission.cost.tiling import (
    BAND,
    MAX_GPU_ROWS,
    HeadShape,
    Tile,
    padded_rows,
    tile_for,
)

# Larger tiles make a GPU no faster.
GPU_TILE_BYTES = 64 * MIB
# In 16 bits this makes an 8 MiB tile, which stays in a CPU's last-level cache.
CPU_CHUNK_ROWS = 512
STOCK_CHUNK_ROWS = 1024
STOCK_TOP_K_ELEMENTS = 64 << 20
# What torch takes for cuBLAS and cuBLASLt at a stream's first matmul, and keeps.
CUBLAS_WORKSPACE_BYTES = 33 * MIB


def result_bytes(rows: int, top_k: int) -> int:
    """What a call returns: int32 ids and float32 logprobs, and int64 ranks."""
    return rows * (8 * (1 + top_k) + 8)


@lru_cache(maxsize=4096)
def scoring_bytes(head: HeadShape, rows: int, chunk_rows: int, top_k: int) -> int:
    """The peak of one `score` call, less its `result_bytes`."""
    if rows == 0:
        return 0
    tile = tile_for(head, rows, max(chunk_rows, 1), top_k)
    peak = reductions.reduction_bytes(head, tile, min(rows, tile.rows), top_k)
    if head.tiled:
        # The other phases take as many rows at a time as fit in the tile's bytes.
        peak = max(peak, reductions.target_row_bytes(head))
        if head.tp_size > 1:
            peak = max(peak, reductions.exchange_bytes(head, tile, rows, top_k))
    else:
        logits = tile.rows * head.padded_vocab_size * head.itemsize
        matmul = reductions.matmul_bytes(head, Tile(tile.rows, head.scanned_columns))
        peak = max(peak + logits, logits_bytes(head, tile.rows) + matmul)
    # Each row's sums and temperature, and the temporaries that make them logprobs.
    peak += 40 * rows
    if head.device == "cpu":
        return peak + 64 * KIB
    # CUDA's allocator may add up to 1 MiB to each tensor that is over 1 MiB.
    tile_bytes = tile.size * head.itemsize
    tiles = min(peak // tile_bytes, 1 if head.tiled else 2)
    others = (peak + result_bytes(rows, top_k) - tiles * tile_bytes) // MIB
    rounding = 32 * KIB + MIB * (tiles * (tile_bytes > MIB) + min(others, 5))
    return peak + rounding + CUBLAS_WORKSPACE_BYTES * head.is_first_matmul


@lru_cache(maxsize=256)
def full_speed_rows(head: HeadShape, top_k: int) -> int:
    """The smallest chunk that runs at full speed."""
    if head.needs_whole_rows(top_k):
        # Stock's chunk, unless sorting that many rows' top k would dwarf the logits.
        return max(min(STOCK_CHUNK_ROWS, 4 * MIB // max(top_k, 1)), 16)
    if head.device != "cpu":
        return min(GPU_TILE_BYTES // (BAND * head.itemsize), MAX_GPU_ROWS)
    rows = CPU_CHUNK_ROWS
    # The wider k is, the more the time goes to sorting, which gains nothing from rows.
    tile_row = min(BAND, head.scanned_columns) * head.itemsize
    shortlist_row = sum(reductions.shortlist_row_bytes(head, top_k))
    if shortlist_row > 4 * tile_row:
        rows = max(rows * 4 * tile_row // shortlist_row, rows // 16)
    return padded_rows(head, rows if head.tiled else rows // 2)


def needed_chunk(head: HeadShape, rows: int, top_k: int, chunk_rows: int) -> int:
    """`chunk_rows`, lowered to what `rows` can make use of."""
    if head.device != "cpu" and not head.needs_whole_rows(top_k):
        rows *= -(-head.scanned_columns // BAND)  # see `tile_for`
    return min(rows, chunk_rows)


def stock_bytes(head: HeadShape, step_tokens: int, top_k: int) -> int:
    """The peak of vLLM's `compute_prompt_logprobs_with_chunking`, with its results."""
    chunk = min(step_tokens, STOCK_CHUNK_ROWS)
    width = 1 + top_k
    # compute_topk_scores: int64 indices, int64 ids and float32 scores.
    top = 20 * width * min(chunk, max(1, STOCK_TOP_K_ELEMENTS // width))
    logits = chunk * head.padded_vocab_size * head.itemsize
    peak = max(logits + top, logits_bytes(head, chunk))
    return peak + result_bytes(step_tokens, top_k)


def logits_bytes(head: HeadShape, rows: int) -> int:
    """The peak of `compute_logits`. A gather holds the shard and the whole twice."""
    whole = rows * head.padded_vocab_size * head.itemsize
    gather = whole + whole // head.tp_size if head.tp_size > 1 else 0
    return whole + gather + rows * head.hidden_size * head.itemsize

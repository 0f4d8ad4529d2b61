"""Bytes that scoring needs on one rank, from shapes alone."""

from dataclasses import dataclass

from admission.cost.tiling import (
    BLOCK,
    group_size,
    padded_rows,
    tiling_for,
    usable_rows,
)

KIB = 1 << 10
MIB = 1 << 20
# vLLM pads the vocabulary to a multiple of this before it shards it.
VOCAB_PADDING = 64
STOCK_CHUNK_ROWS = 1024
STOCK_TOP_K_ELEMENTS = 64 << 20


@dataclass(frozen=True)
class HeadShape:
    vocab_size: int  # the whole vocabulary, not this rank's shard
    hidden_size: int
    itemsize: int  # of a logit
    tp_size: int = 1
    device: str = "cpu"
    tiled: bool = True  # False: through the model's own compute_logits
    threads: int = 2  # on a CPU, each has scratch of its own

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // VOCAB_PADDING) * VOCAB_PADDING

    @property
    def scanned_columns(self) -> int:
        """The logits of a row that one rank reduces."""
        return -(-self.padded_vocab_size // (self.tp_size if self.tiled else 1))


def result_bytes(rows: int, top_k: int) -> int:
    """What a call returns: int32 ids and float32 logprobs, and int64 ranks."""
    return rows * (8 * (1 + top_k) + 8)


def scoring_bytes(head: HeadShape, rows: int, chunk_rows: int, top_k: int) -> int:
    """The peak of one `score` call, less its `result_bytes`."""
    if rows == 0:
        return 0
    chunk = min(usable_rows(chunk_rows), padded_rows(rows))
    scan = _scan_bytes(head, chunk, min(chunk, rows), top_k)
    matmul = _matmul_bytes(head, chunk)
    if head.tiled:
        # The other two phases take as many rows as fit in the tile's bytes.
        peak = max(scan, target_row_bytes(head))
        if head.tp_size > 1:
            one_row = exchange_row_bytes(head, top_k)
            room = tile_bytes(head, usable_rows(chunk_rows))
            exchange = min(rows * one_row, max(one_row, room))
            peak = max(peak, exchange + _pairs_bytes(head, rows, top_k))
    else:
        logits = chunk * head.padded_vocab_size * head.itemsize
        peak = max(logits + scan, logits_bytes(head, chunk) + matmul)
    # Each row's maximum, sum and target logit, with the temporaries of the last step.
    sums = 32 * rows
    # CUDA's allocator may hand out a block up to 1 MiB larger than was asked.
    return peak + sums + (64 * KIB if head.device == "cpu" else 4 * MIB)


def full_speed_rows(head: HeadShape, top_k: int) -> int:
    """The smallest chunk that runs at full speed."""
    rows = tiling_for(head.device).full_speed_rows
    # The wider k is, the more the time goes to sorting, which gains nothing from rows.
    shortlist = sum(_shortlist_row_bytes(head, top_k))
    if shortlist > 4 * tile_bytes(head, 1):
        rows = max(rows * 4 * tile_bytes(head, 1) // shortlist, rows // 16)
    if not head.tiled:
        rows //= 2
    return usable_rows(rows)


def fastest_chunk(head: HeadShape, rows: int, top_k: int, budget_bytes: int) -> int:
    """The fastest chunk whose `scoring_bytes` fit the budget, or 0 if none does."""
    chunk = full_speed_rows(head, top_k)
    while chunk and scoring_bytes(head, rows, chunk, top_k) > budget_bytes:
        chunk = usable_rows(chunk - 1) if chunk > 1 else 0
    return chunk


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


def matmul_code_bytes(device: str, itemsize: int) -> int:
    """What oneDNN maps to generate a 16-bit matmul in. It crashes if it cannot."""
    return 1280 * KIB if device == "cpu" and itemsize == 2 else 0


def tile_bytes(head: HeadShape, rows: int) -> int:
    columns = min(tiling_for(head.device).columns, head.scanned_columns)
    return rows * columns * _tile_itemsize(head)


def target_row_bytes(head: HeadShape) -> int:
    """A hidden state and its target's weights, as they are and in float32."""
    return head.hidden_size * (head.itemsize + 8)


def exchange_row_bytes(head: HeadShape, top_k: int) -> int:
    """One row's share of the exchange between ranks and of the merge after it."""
    sent = 4 * (3 + 2 * top_k)
    # Values, ids, sort keys and a mask from each rank, then the top-k of those.
    merge = head.tp_size * (13 * top_k + 16) + (16 + _sort_bytes(head)) * top_k
    return (1 + head.tp_size) * sent + merge


def _tile_itemsize(head: HeadShape) -> int:
    return head.itemsize if head.tiled else 4


def _scan_bytes(head: HeadShape, padded: int, rows: int, top_k: int) -> int:
    """What a scan holds throughout, and the largest of its passing needs."""
    tiling, tile = tiling_for(head.device), tile_bytes(head, 1)
    kept, passing = _shortlist_row_bytes(head, top_k)
    # Two tiles' block maxima, and a few numbers for the row's target and sums.
    small = 2 * tile // BLOCK + 128
    hidden = head.hidden_size * head.itemsize if head.tiled else 0
    held = padded * (hidden + tile + small) + rows * kept
    eager = 9 * min(rows, tiling.eager_rows) * tiling.columns
    matmul = _matmul_bytes(head, padded) if head.tiled else 0
    return held + max(eager, matmul, rows * passing + _pairs_bytes(head, rows, top_k))


def _shortlist_row_bytes(head: HeadShape, top_k: int) -> tuple[int, int]:
    """What a row's candidates take, and what it takes to choose among them."""
    if top_k == 0:
        return 0, 0
    tiling, itemsize = tiling_for(head.device), _tile_itemsize(head)
    top_k = min(top_k, head.scanned_columns)
    width = _searched_columns(head, top_k)
    choosing = _top_k_row_bytes(head, width, top_k)
    if not tiling.searches_blocks(top_k):
        kept_ids = 4 * top_k if width < head.scanned_columns else 0
        return width * itemsize + kept_ids, choosing
    blocks = width // BLOCK
    tile_blocks = min(tiling.columns, head.scanned_columns) // BLOCK
    # Room on both sides of the tile, and each block's maximum and first id.
    kept = 2 * width * itemsize + blocks * (itemsize + 4)
    replacing = blocks * (itemsize + 24) + (blocks + tile_blocks) * (itemsize + 4)
    return kept, max(replacing, choosing, top_k * (itemsize + 36))


def _searched_columns(head: HeadShape, top_k: int) -> int:
    tiling = tiling_for(head.device)
    if tiling.searches_blocks(top_k):
        return BLOCK * (min(top_k, head.scanned_columns // BLOCK) + 1)
    return tiling.shortlist_columns(top_k, head.scanned_columns)


def _top_k_row_bytes(head: HeadShape, width: int, top_k: int) -> int:
    """The peak of `top_k_of`, with the int32 ids that its places become."""
    itemsize, size = _tile_itemsize(head), group_size(width, top_k)
    found = top_k * (itemsize + 8 + _sort_bytes(head))
    if size == 1:
        copy = 0 if head.device == "cpu" else width * itemsize
        return found + copy + 4 * top_k
    # The groups' maxima; their members, twice; then five int64 indices for each.
    members = size * (top_k + 1) * itemsize
    return found + max(width // size * itemsize, 2 * members, members + 33 * top_k)


def _sort_bytes(head: HeadShape) -> int:
    """What a GPU's segmented sort holds for each entry."""
    return 0 if head.device == "cpu" else 40


def _matmul_bytes(head: HeadShape, rows: int) -> int:
    """oneDNN's code, packed weights and float32 sums. cuBLAS keeps its own."""
    if not (code := matmul_code_bytes(head.device, head.itemsize)):
        return 0
    is_long_and_deep = rows > 512 and head.hidden_size > 2048
    weights = 128 * min(head.hidden_size, 1024)
    sums = 2 * MIB if is_long_and_deep else 256 * min(rows, 256)
    return code + head.threads * (weights + sums)


def _pairs_bytes(head: HeadShape, rows: int, top_k: int) -> int:
    """On a CPU, each thread of torch.topk copies a row into (value, index) pairs."""
    if head.device != "cpu":
        return 0
    width = _searched_columns(head, top_k)
    searched = (
        max(width // group_size(width, top_k), top_k * head.tp_size) if top_k else 0
    )
    return 16 * searched * min(rows, head.threads)

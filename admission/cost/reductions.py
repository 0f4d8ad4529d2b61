"""Bytes for the parts of a scoring call: reducing tiles, selecting, and exchanging."""

from admission.cost.tiling import (
    BAND,
    BLOCK,
    GPU_ALIGNMENT,
    KERNEL_TOP_K,
    HeadShape,
    Tile,
    eager_rows,
    group_size,
    searches_blocks,
    shortlist_columns,
)

KIB = 1 << 10
MIB = 1 << 20
# torch looks up this many given ids at a time, with 18 bytes of temporaries each.
GIVEN_IDS_AT_ONCE = 16 * KIB
# Up to this k, a GPU sorts a row's top k in place.
_IN_PLACE_SORT = 4096


def reduction_bytes(head: HeadShape, tile: Tile, rows: int, top_k: int) -> int:
    """What reducing `rows` at a time takes, beside the logits of a model's own head."""
    hidden = tile.rows * head.hidden_size * head.itemsize if head.tiled else 0
    # The model's logits are copied on a CPU, and on a GPU if they are not aligned.
    is_copied = head.device == "cpu" or head.vocab_size % GPU_ALIGNMENT != 0
    held = hidden + tile.size * head.itemsize * (head.tiled or is_copied)
    selecting = 0
    if head.device == "cpu":
        kept, choosing = shortlist_row_bytes(head, top_k)
        # Two tiles' block maxima, and a few numbers for the row's target and sums.
        held += rows * (kept + 2 * tile.columns // BLOCK * head.itemsize + 128)
        selecting = rows * choosing + _pairs_bytes(head, rows, top_k)
    elif top_k > (KERNEL_TOP_K if head.uses_triton else 0):
        selecting = rows * _top_k_row_bytes(head, tile.columns, top_k)
    if head.uses_triton:
        return held + selecting
    # Uncompiled, the kernel holds three float32 copies of the rows that it is on.
    eager = 12 * min(rows, eager_rows(head.device, tile.columns)) * tile.columns
    matmul = matmul_bytes(head, tile) if head.tiled else 0
    return held + max(eager, selecting, matmul, 18 * GIVEN_IDS_AT_ONCE)


def target_row_bytes(head: HeadShape) -> int:
    """A hidden state and its target's weights, as they are and in float32."""
    return 0 if head.uses_triton else head.hidden_size * (head.itemsize + 8)


def exchange_row_bytes(head: HeadShape, top_k: int, num_given: int = 0) -> int:
    """One row's share of the exchange between ranks and of the merge after it."""
    sent = 4 * (5 + 2 * top_k + num_given)
    # Values, ids, sort keys and a mask from each rank, then the top k of those.
    merge = head.tp_size * (13 * top_k + 24) + (16 + _sort_bytes(head, top_k)) * top_k
    return (1 + head.tp_size) * sent + merge + 4 * num_given


def exchange_bytes(head: HeadShape, tile: Tile, rows: int, top_k: int) -> int:
    """Rows are exchanged in the memory that the tile has given back."""
    one_row = exchange_row_bytes(head, top_k)
    at_once = min(rows * one_row, max(one_row, tile.size * head.itemsize))
    return at_once + _pairs_bytes(head, rows, top_k)


def matmul_code_bytes(device: str, itemsize: int) -> int:
    """What oneDNN maps to generate a 16-bit matmul in. It crashes if it cannot."""
    return 1280 * KIB if device == "cpu" and itemsize == 2 else 0


def matmul_bytes(head: HeadShape, product: Tile) -> int:
    """oneDNN's code, packed weights and float32 sums."""
    if not (code := matmul_code_bytes(head.device, head.itemsize)):
        return 0
    if head.emulates_bfloat16:  # it then keeps the whole product in float32
        return code + 4 * product.size
    rows = product.rows
    is_long_and_deep = rows > 512 and head.hidden_size > 2048
    weights = 128 * min(head.hidden_size, 1024)
    sums = 2 * MIB if is_long_and_deep else 256 * min(rows, 256)
    return code + head.threads * (weights + sums)


def shortlist_row_bytes(head: HeadShape, top_k: int) -> tuple[int, int]:
    """On a CPU: what a row's candidates take, and what choosing among them takes."""
    if top_k == 0:
        return 0, 0
    top_k, itemsize = min(top_k, head.scanned_columns), head.itemsize
    width = _searched_columns(head, top_k)
    choosing = _top_k_row_bytes(head, width, top_k)
    if not searches_blocks(top_k):
        kept_ids = 4 * top_k if width < head.scanned_columns else 0
        return width * itemsize + kept_ids, choosing
    blocks = width // BLOCK
    tile_blocks = min(BAND, head.scanned_columns) // BLOCK
    # Room on both sides of the tile, and each block's maximum and first id.
    kept = 2 * width * itemsize + blocks * (itemsize + 4)
    replacing = blocks * (itemsize + 24) + (blocks + tile_blocks) * (itemsize + 4)
    return kept, max(replacing, choosing, top_k * (itemsize + 36))


def _searched_columns(head: HeadShape, top_k: int) -> int:
    if searches_blocks(top_k):
        return BLOCK * (min(top_k, head.scanned_columns // BLOCK) + 1)
    return shortlist_columns(top_k, head.scanned_columns)


def _top_k_row_bytes(head: HeadShape, width: int, top_k: int) -> int:
    """The peak of `top_k_of`, with the int32 ids that its places become."""
    top_k = min(top_k, width)
    itemsize, size = head.itemsize, group_size(head.device, width, top_k)
    found = top_k * (itemsize + 8 + _sort_bytes(head, top_k))
    if size == 1:
        if head.device == "cpu":
            return found + 4 * top_k
        # A GPU's torch.topk copies rows that have padding between them.
        return found + width * itemsize * (head.vocab_size != head.padded_vocab_size)
    # The search of the groups' maxima; the members, twice; then five int64 indices.
    groups = width // size
    searching = groups * itemsize + _top_k_row_bytes(head, groups, top_k) - found
    members = size * (top_k + 1) * itemsize
    return found + max(searching, 2 * members, members + 33 * top_k)


def _sort_bytes(head: HeadShape, top_k: int) -> int:
    """What a GPU's segmented sort holds for each entry: copies of keys and indices."""
    if head.device == "cpu" or top_k <= _IN_PLACE_SORT:
        return 0
    return 32 + 3 * head.itemsize


def _pairs_bytes(head: HeadShape, rows: int, top_k: int) -> int:
    """On a CPU, each thread of torch.topk copies a row into (value, index) pairs."""
    if head.device != "cpu" or top_k == 0:
        return 0
    width = _searched_columns(head, top_k)
    searched = max(width // group_size("cpu", width, top_k), top_k * head.tp_size)
    return 16 * searched * min(rows, head.threads)

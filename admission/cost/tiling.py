"""How the scorer cuts its work into tiles. The scorer and its cost model read this."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# vLLM pads the vocabulary to a multiple of this before it shards it.
VOCAB_PADDING = 64
# A row is summed in bands of this many logits, and a tile is whole bands.
# So the order of summation never follows the budget.
BAND = 8192

# The largest k that the Triton kernel selects by itself.
KERNEL_TOP_K = 256
# The sizes of top k that it is compiled for.
KERNEL_SLOTS = (0, 32, 64, 128, KERNEL_TOP_K)
# A GPU's tile is at least this many bands: 1 MiB in 16 bits.
MIN_GPU_BANDS = 64
# More rows than this make a GPU's matmul no faster.
MAX_GPU_ROWS = 4096
# cuBLAS and the Triton kernel are fast only on rows of a multiple of this.
GPU_ALIGNMENT = 16

# On a CPU, top-k looks at the maxima of blocks of this many logits first.
BLOCK = 64
# A k too wide for blocks collects this many times k logits between two prunings.
WIDE_SLACK = 100
# A CPU's 16-bit matmul has its rows rounded to a step that grows, up to this.
# oneDNN keeps a kernel for each shape, so arbitrary counts would grow without end.
MAX_ROW_STEP = 32


@dataclass(frozen=True)
class HeadShape:
    vocab_size: int  # the whole vocabulary, not this rank's shard
    hidden_size: int
    itemsize: int  # of a logit
    tp_size: int = 1
    device: str = "cpu"
    tiled: bool = True  # False: through the model's own compute_logits
    threads: int = 2  # on a CPU, each has scratch of its own
    emulates_bfloat16: bool = False  # see `matmul_bytes`
    lacks_kernels: bool = False  # a GPU for which Triton could not build them
    is_first_matmul: bool = False  # on this CUDA stream; never so in an engine

    @property
    def uses_triton(self) -> bool:
        return self.device != "cpu" and not self.lacks_kernels

    @property
    def padded_vocab_size(self) -> int:
        return round_up(self.vocab_size, VOCAB_PADDING)

    @property
    def scanned_columns(self) -> int:
        """The logits of a row that one rank reduces."""
        return -(-self.padded_vocab_size // (self.tp_size if self.tiled else 1))

    def needs_whole_rows(self, top_k: int) -> bool:
        """Whether a GPU's tile must span all of `scanned_columns`."""
        if self.device == "cpu":
            return False
        return top_k > KERNEL_TOP_K or not self.tiled or self.lacks_kernels


class Tile(NamedTuple):
    """The most logits that a call holds at once."""

    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


def tile_for(head: HeadShape, rows: int, chunk_rows: int, top_k: int) -> Tile:
    """The tile of a call that scores `rows`, at most `chunk_rows` at a time."""
    columns = round_up(head.scanned_columns, GPU_ALIGNMENT)
    if head.device == "cpu":
        if rows > chunk_rows:
            rows = chunk_rows - chunk_rows % _row_step(head, chunk_rows)
        return Tile(padded_rows(head, rows), min(columns, BAND))
    rows = min(rows, chunk_rows, MAX_GPU_ROWS)
    if head.needs_whole_rows(top_k):
        return Tile(rows, columns)
    # A chunk is room for one band of each of its rows. A call with fewer rows
    # spends that room on wider tiles, which means fewer launches.
    bands = max(chunk_rows, MIN_GPU_BANDS) // rows
    return Tile(rows, min(columns, bands * BAND))


def kernel_slots(top_k: int) -> int:
    """The Triton kernel's room for the top k; 0 if torch must select them."""
    return next((size for size in KERNEL_SLOTS if size >= top_k), 0)


def searches_blocks(top_k: int) -> bool:
    """Whether k blocks are few enough for a CPU to carry from tile to tile."""
    return top_k * BLOCK <= BAND


def shortlist_columns(top_k: int, shard_size: int) -> int:
    """A CPU's room for a wide top-k: pruning costs less, the more it drops at once."""
    return min(shard_size, WIDE_SLACK * top_k + BAND)


def eager_rows(device: str, columns: int) -> int:
    """The rows that uncompiled torch reduces at once, each in float32 temporaries."""
    return max(BAND * 8 // columns, 1) if device == "cpu" else 256


def group_size(device: str, width: int, top_k: int) -> int:
    """How many columns to group, so that two small searches replace a large one."""
    size = math.isqrt(width // top_k)
    if device == "cpu" and size > 5 and not searches_blocks(top_k):
        # The groups are then searched in groups too, and three searches are less work.
        size = round(math.cbrt(width / top_k))
    worthwhile = 3 if device == "cpu" else 8
    return size if size >= worthwhile and top_k > 1 else 1


def padded_rows(head: HeadShape, rows: int) -> int:
    """The smallest matmul that holds `rows`."""
    return round_up(rows, _row_step(head, rows))


def round_up(number: int, step: int) -> int:
    return number + -number % step


def _row_step(head: HeadShape, rows: int) -> int:
    if head.device != "cpu" or head.itemsize != 2:
        return 1
    return min(1 << max(rows.bit_length() - 3, 0), MAX_ROW_STEP)

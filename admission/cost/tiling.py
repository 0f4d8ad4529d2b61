"""How the scorer cuts its work. The scorer and its cost model both read this."""

from dataclasses import dataclass

# Top-k looks at the maxima of blocks of this many logits before any one logit.
BLOCK = 32
# The matmul sees a power of two of rows, or a multiple of this. Its library keeps
# a kernel for each shape, so arbitrary row counts would grow memory without end.
ROW_STEP = 32
# Keeps a tile within the 32-bit indices of a GPU kernel.
MAX_ROWS = 32768


@dataclass(frozen=True)
class Tiling:
    # The width of a tile. It never follows the budget, so neither do the answers.
    columns: int
    # Rows at which the matmul stops getting faster.
    full_speed_rows: int
    # Rows reduced at once with no compiler, where each operation is a temporary.
    eager_rows: int

    def searches_blocks(self, top_k: int) -> bool:
        """Whether k blocks are few enough to carry from tile to tile."""
        return top_k * BLOCK <= self.columns

    def shortlist_columns(self, top_k: int, shard_size: int) -> int:
        """Room for a wide top-k: each pruning then frees at least k places."""
        return min(shard_size, 2 * top_k + self.columns)


# In 16 bits a CPU's tile is 8 MiB and stays in the last-level cache. A GPU's is
# 32 MiB: its matmul must fill every multiprocessor and outlast the launches.
_CPU = Tiling(columns=8192, full_speed_rows=512, eager_rows=8)
_GPU = Tiling(columns=16384, full_speed_rows=1024, eager_rows=16)


def tiling_for(device: str) -> Tiling:
    return _CPU if device == "cpu" else _GPU


def padded_rows(rows: int) -> int:
    """The smallest matmul that holds `rows`."""
    if rows >= ROW_STEP:
        return -(-rows // ROW_STEP) * ROW_STEP
    return 1 << max(rows - 1, 0).bit_length()


def usable_rows(chunk_rows: int) -> int:
    """The largest matmul within `chunk_rows`."""
    if chunk_rows >= ROW_STEP:
        return min(chunk_rows, MAX_ROWS) // ROW_STEP * ROW_STEP
    return 1 << (max(chunk_rows, 1).bit_length() - 1)

"""How the scorer cuts its work. The scorer and its cost model both read this."""

import math
from dataclasses import dataclass

# Top-k looks at the maxima of blocks of this many logits before any one logit.
BLOCK = 64
# The matmul's rows are rounded to a step that grows with them, up to this. Its
# library keeps a kernel for each shape, so arbitrary counts would grow without end.
MAX_ROW_STEP = 32
# A wide top-k collects this many times k logits between two prunings.
WIDE_SLACK = 48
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
        """Room for a wide top-k: pruning costs less a logit, the more it drops."""
        return min(shard_size, WIDE_SLACK * top_k + self.columns)


# In 16 bits a CPU's tile is 8 MiB and stays in the last-level cache. A GPU's is
# 32 MiB: its matmul must fill every multiprocessor and outlast the launches.
_CPU = Tiling(columns=8192, full_speed_rows=512, eager_rows=8)
_GPU = Tiling(columns=16384, full_speed_rows=1024, eager_rows=16)


def tiling_for(device: str) -> Tiling:
    return _CPU if device == "cpu" else _GPU


def group_size(width: int, top_k: int) -> int:
    """Into which to group columns, so that two small searches replace a large one."""
    size = math.isqrt(width // top_k)
    return size if size > 2 and top_k > 1 else 1


def padded_rows(rows: int) -> int:
    """The smallest matmul that holds `rows`."""
    return rows + -rows % _row_step(rows)


def usable_rows(chunk_rows: int) -> int:
    """The largest matmul within `chunk_rows`."""
    rows = min(max(chunk_rows, 1), MAX_ROWS)
    return rows - rows % _row_step(rows)


def _row_step(rows: int) -> int:
    return min(1 << max(rows.bit_length() - 3, 0), MAX_ROW_STEP)

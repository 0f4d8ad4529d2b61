"""What is kept of a tile of logits: one definition, compiled or run as it is."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from admission.cost.tiling import tiling_for

Kernel = Callable[..., tuple[Tensor, ...]]

LOG2_E = math.log2(math.e)


class Sums(NamedTuple):
    """What each row keeps of the logits seen so far."""

    peak: Tensor  # the largest
    total: Tensor  # the sum of exp(logit - peak)
    rank: Tensor  # how many are at least the target's, in int32

    @classmethod
    def start(cls, rows: int, device: torch.device) -> "Sums":
        # A finite peak, so that a tile of -inf adds 0 and not NaN.
        lowest = torch.finfo(torch.float32).min
        return cls(
            torch.full((rows,), lowest, dtype=torch.float32, device=device),
            torch.zeros(rows, dtype=torch.float32, device=device),
            torch.zeros(rows, dtype=torch.int32, device=device),
        )


def reduce_tile(
    blocks: Tensor, target: Tensor, peak: Tensor, total: Tensor, rank: Tensor
) -> tuple[Tensor, ...]:
    """Add [rows, blocks, block] logits to the sums. Returns block maxima, then sums."""
    maxima = blocks.amax(dim=2)
    logits = blocks.flatten(1).float()
    new_peak = torch.maximum(peak, maxima.amax(dim=1).float())
    # exp2 is the cheaper of the two on a CPU, and what a GPU has in hardware.
    added = (logits - new_peak[:, None]).mul_(LOG2_E).exp2_().sum(dim=1)
    # Counting in float32 is exact over a tile, and keeps to one vector type.
    above = (logits >= target[:, None]).sum(dim=1, dtype=torch.float32)
    return maxima, new_peak, total * (peak - new_peak).exp() + added, rank + above.int()


def eager_kernel(*arguments: Tensor) -> tuple[Tensor, ...]:
    """`reduce_tile`, a few rows at a time so that its temporaries stay small."""
    blocks = arguments[0]
    tiling = tiling_for(blocks.device.type)
    step = tiling.eager_rows * tiling.columns // blocks[0].numel()
    slices = zip(*(argument.split(step) for argument in arguments), strict=True)
    parts = [reduce_tile(*rows) for rows in slices]
    return tuple(torch.cat(outputs) for outputs in zip(*parts, strict=True))

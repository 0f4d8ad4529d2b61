"""The one pass over a tile of logits, and its compiled form."""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from admission.cost.tiling import BLOCK, tiling_for

logger = logging.getLogger(__name__)

Kernel = Callable[..., tuple[Tensor, ...]]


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
    added = (logits - new_peak[:, None]).exp_().sum(dim=1)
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


@cache
def compiled_kernel(dtype: torch.dtype, device: torch.device) -> Kernel:
    """`reduce_tile` for contiguous tiles of any size, compiled here and never again."""
    tiling = tiling_for(device.type)
    # The sizes only guide the compiler. They differ, or it would take them as equal.
    rows, num_blocks = 72, tiling.columns // BLOCK
    blocks = torch.zeros(rows, num_blocks, BLOCK, dtype=dtype, device=device)
    target = torch.zeros(rows, dtype=torch.float32, device=device)
    example = (blocks, target, *Sums.start(rows, device))
    for tensor in example:
        torch._dynamo.mark_dynamic(tensor, 0)
    torch._dynamo.mark_dynamic(blocks, 1)
    options = {
        "cpp.dynamic_threads": True,
        # A row's sums must not depend on how many rows are beside it.
        "split_reductions": False,
        # One kernel is not worth a pool of compiler processes.
        "compile_threads": 1,
    }
    try:
        function = torch.compile(
            reduce_tile, fullgraph=True, dynamic=False, options=options
        )
        kernel = function.aot_compile((example, {}))  # type: ignore[attr-defined]
        # The guards would refuse one row, another thread count or another grad mode,
        # none of which the generated code depends on.
        kernel.disable_guard_check()
        kernel(*example)
    except Exception as error:
        logger.warning(
            "vllm-admission: scoring is slower, as its kernel did not compile: %s",
            str(error).strip().partition("\n")[0],
        )
        return eager_kernel
    return kernel

"""What is kept of a tile of logits, in torch. Triton's kernel does the same."""

from collections.abc import Callable

import torch
from torch import Tensor

from admission.cost.tiling import eager_rows
from admission.scoring.query import LEAST_EXPONENT

Kernel = Callable[..., tuple[Tensor, ...]]


def reduce_tile(
    blocks: Tensor, target: Tensor, rate: Tensor, sums: Tensor, rank: Tensor
) -> tuple[Tensor, ...]:
    """Add [rows, blocks, block] logits to each row's sums and rank (see `Findings`).

    Returns each block's largest logit, the new sums and the new rank.
    """
    peak, total, moment = sums.unbind(dim=1)
    maxima = blocks.amax(dim=2)
    logits = blocks.flatten(1).float()
    # Counting in float32 is exact over a tile, and keeps to one vector type.
    above = (logits >= target[:, None]).sum(dim=1, dtype=torch.float32)
    new_peak = torch.maximum(peak, maxima.amax(dim=1).float())
    exponents = (logits - new_peak[:, None]).mul_(rate[:, None])
    # exp2 is the cheaper of the two on a CPU, and what a GPU has in hardware.
    terms = exponents.exp2()
    added_moment = exponents.clamp_min_(LEAST_EXPONENT).mul_(terms).sum(dim=1)
    total, moment = lowered(total, moment, (peak - new_peak) * rate)
    new_sums = new_peak, total + terms.sum(dim=1), moment + added_moment
    return maxima, torch.stack(new_sums, dim=1), rank + above.long()


def lowered(total: Tensor, moment: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """A total and a moment once the peak has risen, adding `shift` to each exponent."""
    shift = shift.clamp_min(LEAST_EXPONENT)
    factor = shift.exp2()
    return total * factor, (moment + shift * total) * factor


def eager_kernel(*arguments: Tensor) -> tuple[Tensor, ...]:
    """`reduce_tile`, a few rows at a time so that its temporaries stay small."""
    blocks = arguments[0]
    step = eager_rows(blocks.device.type, blocks[0].numel())
    if step >= len(blocks):
        return reduce_tile(*arguments)
    slices = zip(*(argument.split(step) for argument in arguments), strict=True)
    parts = [reduce_tile(*rows) for rows in slices]
    return tuple(torch.cat(outputs) for outputs in zip(*parts, strict=True))

"""Top-k and top-p in place, like the fused kernel that SM80 and later use."""

import numpy as np
from torch import Tensor
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton

from admission.testbed.kernels.sampling import mask_below
from admission.testbed.kernels.stand_in import Array


def filter_row(row: Array, k: int, p: float) -> None:
    """Keep exactly k, then the fewest whose mass reaches p; ties go to low ids."""
    best = np.partition(row, -k)[-k:] if k < len(row) else row.copy()
    best.sort()
    if p < 1:
        mass = np.exp(best - best[-1]).cumsum()  # smallest first, for accuracy
        num_dropped = np.searchsorted(mass, (1 - p) * mass[-1], side="right")
        best = best[min(int(num_dropped), len(best) - 1) :]
    mask_below(row, best[0])
    num_ties_kept = np.searchsorted(best, best[0], side="right")
    row[np.flatnonzero(row == best[0])[num_ties_kept:]] = -np.inf


def filter_in_place(
    logits: Tensor, k: Tensor | None, p: Tensor | None, **_: bool
) -> Tensor:
    rows, vocab_size = logits.shape
    ks = [vocab_size] * rows if k is None else k.tolist()
    ps = [1.0] * rows if p is None else p.tolist()
    for row, top_k, top_p in zip(logits.numpy(), ks, ps, strict=True):
        if top_k < vocab_size or top_p < 1:
            filter_row(row, top_k, top_p)
    return logits


def install(sorting: bool) -> None:
    topk_topp_sampler.HAS_TRITON = not sorting
    topk_topp_triton.is_supported = lambda vocab_size: not sorting
    topk_topp_triton.reserve_workspace = lambda *args: None
    # vLLM 0.35 imports it by name.
    for module in topk_topp_triton, topk_topp_sampler:
        module.apply_top_k_top_p_triton = filter_in_place

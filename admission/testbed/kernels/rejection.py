"""The rejection sampler's walks over the vocabulary, for drafts without logits."""

from typing import Any

import numpy as np
from torch import Tensor

from admission.testbed.kernels.gumbel import BlockedRow
from admission.testbed.kernels.stand_in import Array, replaces


@replaces("spec_decode.rejection_sampler_utils._compute_local_logits_stats_kernel")
def block_statistics(
    target_local_argmax: Array,
    target_local_max: Array,
    target_local_sumexp: Array,
    target_logits: Tensor,
    expanded_idx_mapping: Array,
    expanded_local_pos: Array,
    temp: Array,
    vocab_size: int,
    block_size: int,
    has_draft_logits: bool,
) -> Any:
    if has_draft_logits:
        return NotImplemented
    row = BlockedRow(vocab_size, block_size)
    for i in np.flatnonzero(expanded_local_pos[1:]):  # rows followed by a draft
        row.load(target_logits[i])
        token_ids, maxima = row.best_per_block()
        target_local_max[i] = maxima
        if temp[expanded_idx_mapping[i]]:
            shifts = np.where(maxima > -np.inf, maxima, 0)
            target_local_sumexp[i] = np.exp(row.blocks - shifts[:, None]).sum(1)
        else:
            target_local_argmax[i] = token_ids


@replaces("spec_decode.rejection_sampler_utils._resample_kernel")
def resample(
    resampled_local_argmax: Array,
    resampled_local_max: Array,
    target_logits: Tensor,
    rejected_step: Array,
    cu_num_logits: Array,
    expanded_idx_mapping: Array,
    draft_sampled: Array,
    temp: Array,
    seed: Array,
    pos: Array,
    vocab_size: int,
    block_size: int,
    has_draft_logits: bool,
    use_fp64: bool,
    use_block_verification: bool,
    watermark: bool,
) -> Any:
    if has_draft_logits or use_fp64 or use_block_verification or watermark:
        return NotImplemented
    row = BlockedRow(vocab_size, block_size)
    for batch_idx, i in enumerate(cu_num_logits[:-1] + rejected_step):
        req = expanded_idx_mapping[i]
        was_rejected = i + 1 < cu_num_logits[batch_idx + 1]
        if was_rejected and not temp[req]:
            continue  # the greedy token is known already
        row.load(target_logits[i])
        if was_rejected and draft_sampled[i + 1] >= 0:
            row.values[draft_sampled[i + 1]] = -np.inf
        if temp[req]:
            row.add_noise(seed[req], pos[i])
        best = row.best_per_block()
        resampled_local_argmax[batch_idx], resampled_local_max[batch_idx] = best

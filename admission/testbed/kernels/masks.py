"""The kernels that forbid or favour tokens."""

import numpy as np
import torch
from torch import Tensor

from admission.testbed.kernels.stand_in import Array, replaces


def unpack_bits(words: Array) -> Array:
    return np.unpackbits(words.view(np.uint8), bitorder="little").view(bool)


@replaces("structured_outputs._apply_grammar_bitmask_kernel")
def grammar(
    logits: Tensor,
    logits_indices: Array,
    cu_num_logits: Array,
    bitmask: Array,
    vocab_size: int,
    mask_stride: int,
) -> None:
    for index, words in zip(logits_indices.tolist(), bitmask, strict=True):
        batch_idx, position = divmod(index, mask_stride)
        if (row := cu_num_logits[batch_idx] + position) < cu_num_logits[batch_idx + 1]:
            forbidden = torch.from_numpy(unpack_bits(~words)[:vocab_size])
            logits[row].masked_fill_(forbidden, -torch.inf)


@replaces("sample.logit_bias._bias_kernel")
def logit_bias(
    logits: Array,
    expanded_idx_mapping: Array,
    num_allowed_token_ids: Array,
    allowed_token_ids: Array,
    num_logit_bias: Array,
    bias_token_ids: Array,
    bias: Array,
    pos: Array,
    min_lens: Array,
    num_stop_token_ids: Array,
    restore_when_all_masked: Array,
    stop_token_ids: Array,
    check_all_masked_rows: bool,
) -> None:
    for i, req in enumerate(expanded_idx_mapping.tolist()):
        row = logits[i]
        if len(allowed := allowed_token_ids[req, : num_allowed_token_ids[req]]):
            kept = row[allowed]
            row[:] = -np.inf
            row[allowed] = kept
        num_biased = num_logit_bias[req]
        row[bias_token_ids[req, :num_biased]] += bias[req, :num_biased]
        if pos[i] + 1 < min_lens[req]:
            stops = stop_token_ids[req, : num_stop_token_ids[req]]
            kept = row[stops]
            row[stops] = -np.inf
            may_restore = check_all_masked_rows and restore_when_all_masked[req]
            if may_restore and row.max() == -np.inf:
                row[stops] = np.where(np.isfinite(kept), kept, -np.inf)


@replaces("sample.bad_words._bad_words_kernel")
def bad_words(
    logits: Array,
    expanded_idx_mapping: Array,
    bad_word_token_ids: Array,
    bad_word_offsets: Array,
    num_bad_words: Array,
    all_token_ids: Array,
    prompt_len: Array,
    total_len: Array,
    input_ids: Array,
    expanded_local_pos: Array,
) -> None:
    for i, req in enumerate(expanded_idx_mapping.tolist()):
        output = all_token_ids[req, prompt_len[req] : total_len[req]].tolist()
        output += input_ids[i - expanded_local_pos[i] + 1 : i + 1].tolist()  # drafts
        for word in range(num_bad_words[req]):
            start, end = bad_word_offsets[req, word : word + 2]
            *prefix, last = bad_word_token_ids[req, start:end].tolist()
            if not prefix or output[-len(prefix) :] == prefix:
                logits[i, last] = -np.inf

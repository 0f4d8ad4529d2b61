"""The bookkeeping before and after a step. `req` is a row of the request state."""

from collections.abc import Iterator

import numpy as np

from admission.testbed.kernels.stand_in import Array, replaces


def spans(idx_mapping: Array, starts: Array) -> Iterator[tuple[int, int, int]]:
    """Each request of the batch, with the start and end of its part of a flat array."""
    bounds = starts.tolist()
    return zip(idx_mapping.tolist(), bounds, bounds[1:], strict=False)


@replaces("input_batch._prepare_prefill_inputs_kernel")
def prefill_inputs(
    input_ids: Array,
    next_prefill_tokens: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    prefill_lens: Array,
    num_computed_tokens: Array,
) -> None:
    for req, start, end in spans(idx_mapping, query_start_loc):
        first = num_computed_tokens[req]
        if first < prefill_lens[req]:
            last = first + end - start
            input_ids[start:end] = all_token_ids[req, first:last]
            ahead = all_token_ids[req, last : prefill_lens[req]]
            ahead = ahead[: len(next_prefill_tokens)]
            next_prefill_tokens[:, req] = 0
            next_prefill_tokens[: len(ahead), req] = ahead


@replaces("input_batch._prepare_pos_seq_lens_kernel")
def positions(
    pos: Array,
    seq_lens: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    num_computed_tokens: Array,
) -> None:
    starts = query_start_loc[: len(idx_mapping) + 1]
    computed, lengths = num_computed_tokens[idx_mapping], np.diff(starts)
    seq_lens[: len(lengths)] = computed + lengths
    seq_lens[len(lengths) :] = 0
    tokens = np.arange(starts[0], starts[-1])
    pos[tokens] = tokens + np.repeat(computed - starts[:-1], lengths)


@replaces("input_batch._combine_sampled_and_draft_tokens_kernel")
def decode_inputs(
    input_ids: Array,
    idx_mapping: Array,
    last_sampled_tokens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_len: Array,
    draft_tokens: Array,
    cu_num_logits: Array,
    logits_indices: Array,
    num_new_sampled_tokens: int,
) -> None:
    for i, (req, start, end) in enumerate(spans(idx_mapping, cu_num_logits)):
        num_logits, query_end = end - start, int(query_start_loc[i + 1])
        logits_indices[start:end] = range(query_end - num_logits, query_end)
        if seq_lens[i] <= prefill_len[req]:
            continue
        if num_new_sampled_tokens and seq_lens[i] - num_logits >= prefill_len[req]:
            input_ids[query_end - num_logits] = last_sampled_tokens.flat[req]
        if (drafts := num_logits - num_new_sampled_tokens) > 0:
            input_ids[query_end - drafts : query_end] = draft_tokens[req, :drafts]


@replaces("input_batch._expand_idx_mapping_kernel")
def expand_mapping(
    idx_mapping: Array,
    expanded_idx_mapping: Array,
    expanded_local_pos: Array,
    cu_num_logits: Array,
) -> None:
    for req, start, end in spans(idx_mapping, cu_num_logits):
        expanded_idx_mapping[start:end] = req
        expanded_local_pos[start:end] = range(end - start)


@replaces("input_batch._get_num_sampled_and_rejected_kernel")
def count_sampled(
    num_sampled: Array,
    num_rejected: Array,
    seq_lens: Array,
    cu_num_logits: Array,
    idx_mapping: Array,
    prefill_len: Array,
    is_single_token: bool = False,  # from vLLM 0.36 on
) -> None:
    n = len(idx_mapping)
    prefilled = seq_lens[:n] >= prefill_len[idx_mapping]
    num_sampled[:n] = prefilled * (1 if is_single_token else num_sampled[:n])
    num_rejected[:n] = prefilled * (np.diff(cu_num_logits[: n + 1]) - num_sampled[:n])


@replaces("input_batch._post_update_kernel")
def record_sampled(
    idx_mapping: Array,
    num_computed_tokens: Array,
    last_sampled_tokens: Array,
    output_bin_counts: Array | None,
    sampled_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array | None,
    all_token_ids: Array,
    total_len: Array,
    draft_tokens: Array | None,
    draft_tokens_out: Array,
) -> None:
    for i, req in enumerate(idx_mapping.tolist()):
        if req < 0:
            continue
        if draft_tokens is not None:
            draft_tokens_out[req] = draft_tokens[i]
        for token in sampled_tokens[i, : num_sampled[i]].tolist():
            last_sampled_tokens[req] = token
            # The last step of a request can sample past the model's length.
            all_token_ids[req, total_len[req] :][:1] = token
            total_len[req] += 1
            if output_bin_counts is not None:
                output_bin_counts[req, token] += 1
        num_computed_tokens[req] -= num_rejected[i]
        if query_start_loc is not None:
            num_computed_tokens[req] += query_start_loc[i + 1] - query_start_loc[i]


@replaces("input_batch._post_update_num_computed_tokens_kernel")
def record_computed(
    idx_mapping: Array, num_computed_tokens: Array, query_start_loc: Array
) -> None:
    num_computed_tokens[idx_mapping] += np.diff(query_start_loc[: len(idx_mapping) + 1])


@replaces("sample.prompt_logprob._prompt_logprobs_token_ids_kernel")
def prompt_targets(
    prompt_logprobs_token_ids: Array,
    query_start_loc: Array,
    idx_mapping: Array,
    num_computed_tokens: Array,
    all_token_ids: Array,
) -> None:
    for req, start, end in spans(idx_mapping, query_start_loc):
        targets = num_computed_tokens[req] + 1 + np.arange(end - start)
        token_ids = all_token_ids[req].take(targets, mode="clip")
        prompt_logprobs_token_ids[start:end] = token_ids

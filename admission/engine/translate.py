"""vLLM's requests, in the terms of the controller and the lender."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.prefix_lm_scheduler import PrefixLMScheduler
from vllm.v1.request import Request, RequestStatus

from admission.controller.plan import Job
from admission.controller.record import Claim, Record, shared_demand
from admission.cost.sampler import TOP_K, TOP_P, Sampling
from admission.cost.step import Output
from admission.engine import versions
from admission.engine.tags import Tags, take_tags
from admission.reuse.lender import Lender
from admission.reuse.run import Columns, Prompt, Run
from admission.reuse.sheet import ScoreSheet


def record_for(request: Request, scheduler: Any, lender: Lender) -> Record:
    record = Record(shared_demand(), request.priority, request.arrival_time)
    if (params := request.sampling_params) is None:
        return record
    tags, vocab_size = take_tags(params), scheduler.controller.shapes.head.vocab_size
    record.caller = ("user", tags.user) if tags.user else ("call", tags.call)
    prompt = _prompt(request, tags, scheduler)
    record.demand = shared_demand(
        _sampling(params, vocab_size), prompt and prompt.output
    )
    if prompt:
        rows = prompt.end_row - prompt.first_row
        record.min_rows = min(min_step_tokens(scheduler, request), rows)
        record.sheet = ScoreSheet(
            prompt,
            request.num_prompt_tokens,
            lender.arrival_step(tags.call, scheduler.current_step),
            trusts_seal=not (request.lora_request or params.extra_args),
            may_borrow=prompt.scope is not None and not tags.recompute,
        )
    return record


def claim_of(
    request: Request, sheet: ScoreSheet | None, position: int, num_tokens: int
) -> Claim:
    """What `num_tokens` from `position` on would ask of the sampling stage."""
    end, first_row, scoring_rows = position + num_tokens, 0, 0
    if sheet:
        first_row = sheet.next_row
        scoring_rows = max(min(sheet.prompt.end_row, end) - first_row, 0)
    drafts = max(end - request.num_tokens - request.num_output_placeholders, 0)
    is_prefill = position < request.num_prompt_tokens
    is_new = request.status == RequestStatus.WAITING
    return Claim(
        request.request_id, scoring_rows, first_row, 1 + drafts, is_prefill, is_new
    )


def running_claims(scheduler: Any, records: Mapping[str, Record]) -> Iterator[Claim]:
    """What the running requests are about to ask of the next step."""
    for request in scheduler.running:
        position = request.num_computed_tokens
        end = request.num_tokens_with_spec + request.num_output_placeholders
        is_due = request.next_decode_eligible_step <= scheduler.current_step + 1
        if end > position and is_due and not scheduler._needs_no_more_steps(request):
            num_tokens = min(end - position, scheduler.max_num_scheduled_tokens)
            sheet = records[request.request_id].sheet
            yield claim_of(request, sheet, position, num_tokens)


def with_inputs(job: Job, runs: Mapping[str, Run]) -> Job:
    """The job, with what the scorer needs to know about each of its rows."""
    spans = [(runs[req_id].prompt, start, end) for req_id, start, end in job.spans]
    targets = np.concatenate([p.tokens[start + 1 : end + 1] for p, start, end in spans])
    given_ids = temperatures = None
    if job.output.num_given:
        given_ids = np.concatenate([p.given_rows(*rows) for p, *rows in spans])
    if any(prompt.temperature != 1 for prompt, _, _ in spans):
        each = np.array([prompt.temperature for prompt, _, _ in spans], np.float32)
        temperatures = each.repeat([end - start for _, start, end in spans])
    return replace(job, targets=targets, given_ids=given_ids, temperatures=temperatures)


def has_nan(columns: Columns) -> bool:
    # One NaN among a row's logits makes all its logprobs NaN.
    return bool(np.isnan(columns["logprobs"][:, 0]).any())


def _prompt(request: Request, tags: Tags, scheduler: Any) -> Prompt | None:
    """None if the request has no rows to score."""
    params = request.sampling_params
    given_ids = params.prompt_logprob_token_ids
    if params.prompt_logprobs is None and given_ids is None:
        return None
    tokens = np.array(request._all_token_ids, np.int32)
    if tags.last_target is not None:
        tokens = np.append(tokens, np.int32(tags.last_target))
    start = params.prompt_logprob_start or 0
    # A streaming session has already scored its earlier pieces.
    first_row = max(start, request.num_computed_tokens)
    if first_row >= len(tokens) - 1:
        return None

    if tags.num_given:
        given_ids = np.frombuffer(tags.given_ids, np.int32).reshape(-1, tags.num_given)
    elif given_ids is not None:
        given_ids = np.asarray(given_ids[first_row - start :], np.int32)
    vocab_size = scheduler.controller.shapes.head.vocab_size
    wants_logits = scheduler.vllm_config.model_config.logprobs_mode.endswith("_logits")
    output = Output(
        _top_k(params.prompt_logprobs or 0, vocab_size),
        0 if given_ids is None else given_ids.shape[1],
        tags.entropy,
        # `prompt_scores`, which alone names a last target, always gives logprobs.
        raw_logits=wants_logits and tags.last_target is None,
    )
    keys, scope = _keys(request, tokens), _scope(request, scheduler)
    return Prompt(
        tokens,
        keys,
        first_row,
        output,
        tags.temperature,
        given_ids,
        scope,
        request.priority,
    )


def _keys(request: Request, tokens: np.ndarray) -> np.ndarray:
    """The tokens, with each multimodal item's identity in place of its first."""
    if not request.mm_features:
        return tokens
    keys = tokens.astype(np.int64)
    for item in request.mm_features:
        name = f"{item.identifier} {item.mm_position.length}".encode()
        digest = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())
        keys[item.mm_position.offset] = -1 - digest // 2  # no token id is negative
    return keys


def _scope(request: Request, scheduler: Any) -> Hashable:
    """What a request's KV depends on beside its tokens, or None if we cannot say."""
    if (
        not scheduler.cache_config.enable_prefix_caching
        or request.resumable
        or request.prompt_embeds is not None
        # In these, a row depends on more than the tokens up to it.
        or scheduler.is_encoder_decoder
        or isinstance(scheduler, PrefixLMScheduler)
        or scheduler.prefix_replay_tokens
    ):
        return None
    try:
        extra_args = msgspec.msgpack.encode(request.sampling_params.extra_args or None)
    except (TypeError, OverflowError):
        return None
    lora = request.lora_request
    # A new id reads the adapter's files anew, and so does `load_inplace`.
    adapter = lora and (
        lora.lora_int_id,
        lora.lora_name,
        lora.lora_path,
        lora.load_inplace,
    )
    return request.cache_salt, adapter, extra_args


def _top_k(asked: int, vocab_size: int) -> int:
    return vocab_size if asked == -1 else min(asked, vocab_size)


def _sampling(params: SamplingParams, vocab_size: int) -> Sampling:
    filters = TOP_K * (0 < params.top_k < vocab_size) | TOP_P * (params.top_p != 1.0)
    width = 0
    if params.num_logprobs is not None:
        top_k = _top_k(params.num_logprobs, vocab_size)
        width = 1 + max(top_k, len(params.logprob_token_ids or ()))
    return Sampling(bool(filters) or _changes_logits(params), filters, width)


def _changes_logits(params: SamplingParams) -> bool:
    return bool(
        params.temperature not in (0.0, 1.0)
        or params.min_p
        or params.repetition_penalty != 1.0
        or params.frequency_penalty
        or params.presence_penalty
        or params.logit_bias
        or params.allowed_token_ids
        or params.min_tokens
        or params.bad_words_token_ids
        or params.thinking_token_budget is not None
    )


def min_step_tokens(scheduler: Any, request: Request) -> int:
    """The lowest cap that still leaves a chunk after vLLM has rounded it down."""
    config = scheduler.scheduler_config
    if not config.enable_chunked_prefill:
        return request.num_tokens
    # vLLM may not end a chunk off its alignment, or just short of the prompt's end.
    alignment = versions.chunk_alignment(scheduler)
    least = 2 * alignment if alignment > 1 else 0
    least += max(scheduler.num_prefill_lookahead, 1)
    if scheduler.need_mamba_block_aligned_split:
        least += scheduler.cache_config.block_size
    if config.disable_chunked_mm_input:
        lengths = (item.mm_position.length for item in request.mm_features)
        least += max(lengths, default=0)
    return least

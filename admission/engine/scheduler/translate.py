"""vLLM's requests, in the terms of the controller and the lender."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

from admission.controller.controller import Controller
from admission.controller.plan import Job
from admission.controller.record import Claim, Record, shared_demand
from admission.cost.sampler import TOP_K, TOP_P, Sampling
from admission.cost.step import Output
from admission.engine.messages import Tags, take_tags
from admission.engine.scheduler.limits import Limits
from admission.reuse.run import Prompt, Run
from admission.reuse.sheet import ScoreSheet
from admission.reuse.trust import Trust


class ScoringRules(NamedTuple):
    """What an engine's model and flags mean for every scoring request."""

    vocab_size: int
    gives_logits: bool
    # Whether a row is known to depend on its prefix alone; and so, among media.
    shares: bool
    shares_media: bool


def record_for(
    request: Request, rules: ScoringRules, limits: Limits, trust: Trust, now: int
) -> Record:
    record = Record(shared_demand(), request.priority, request.arrival_time)
    if (params := request.sampling_params) is None:
        return record
    tags = take_tags(params)
    record.caller = ("user", tags.user) if tags.user else ("call", tags.call)
    prompt = _prompt(request, tags, rules)
    record.demand = shared_demand(
        _sampling(params, rules.vocab_size), prompt and prompt.output
    )
    if prompt:
        rows = prompt.end_row - prompt.first_row
        record.min_rows = min(limits.least_tokens(request), rows)
        # A name that the client chose may stand for another image next time.
        has_named_media = request.mm_features and not tags.media_are_hashed
        record.sheet = ScoreSheet(
            request.request_id,
            prompt,
            request.num_prompt_tokens,
            trust.join_call(tags.call, now),
            not (request.lora_request or params.extra_args or has_named_media),
            may_borrow=prompt.scope is not None,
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


def running_claims(
    running: Iterable[Request], controller: Controller, limits: Limits, now: int
) -> Iterator[Claim]:
    """What the running requests are about to ask of step `now`."""
    for request in running:
        position = request.num_computed_tokens
        end = request.num_tokens_with_spec + request.num_output_placeholders
        if end > position and request.next_decode_eligible_step <= now:
            sheet = controller.sheet_of(request.request_id)
            num_tokens = min(end - position, limits.max_tokens)
            yield claim_of(request, sheet, position, num_tokens)


def with_inputs(job: Job, runs: Mapping[str, Run]) -> Job:
    """The job, with what the scorer needs to know about each of its rows."""
    spans = [(runs[req_id].prompt, start, end) for req_id, start, end in job.spans]
    targets = [prompt.targets(*rows) for prompt, *rows in spans]
    given_ids = temperatures = None
    if job.output.num_given:
        given_ids = np.concatenate([p.given_rows(*rows) for p, *rows in spans])
    if any(prompt.temperature != 1 for prompt, _, _ in spans):
        each = np.array([prompt.temperature for prompt, _, _ in spans], np.float32)
        temperatures = each.repeat(list(map(len, targets)))
    joined = np.concatenate(targets)
    return replace(job, targets=joined, given_ids=given_ids, temperatures=temperatures)


def _prompt(request: Request, tags: Tags, rules: ScoringRules) -> Prompt | None:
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
    labels = np.frombuffer(tags.labels, np.int32) if tags.labels else None
    output = Output(
        _top_k(params.prompt_logprobs or 0, rules.vocab_size),
        0 if given_ids is None else given_ids.shape[1],
        tags.entropy,
        # `prompt_scores`, which alone names a last target, always gives logprobs.
        raw_logits=rules.gives_logits and tags.last_target is None,
        hidden_bytes=tags.hidden_bytes,
        num_targets=1 if labels is None else len(labels),
    )
    keys, scope = _keys(request, tokens), _scope(request, rules)
    return Prompt(
        tokens,
        keys,
        first_row,
        output,
        tags.temperature,
        given_ids,
        scope,
        request.priority,
        labels,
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


def _scope(request: Request, rules: ScoringRules) -> Hashable:
    """What a request's KV depends on beside its tokens, or None if we cannot say."""
    if (
        not (rules.shares_media if request.mm_features else rules.shares)
        or request.resumable
        or request.prompt_embeds is not None
    ):
        return None
    lora, extra_args = request.lora_request, request.sampling_params.extra_args
    if not (lora or extra_args or request.cache_salt):
        return ()
    # A new id reads the adapter's files anew, and so does `load_inplace`.
    adapter = lora and (
        lora.lora_int_id,
        lora.lora_name,
        lora.lora_path,
        lora.load_inplace,
    )
    try:
        whole = msgspec.msgpack.encode(
            (request.cache_salt, adapter, extra_args or None)
        )
    except (TypeError, OverflowError):
        return None
    # The cache keeps this, and the client chooses how large the whole is.
    return hashlib.blake2b(whole, digest_size=16).digest()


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

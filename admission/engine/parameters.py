"""Requests that pass vLLM's validation, and then end its engine or go wrong."""

import math
from collections.abc import Iterator

import numpy as np
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample import logit_bias

from admission.engine.messages import ERROR_PREFIX

# The dtypes of the worker's `SamplingStates.seeds` and `RequestState.max_seq_len`.
_SEEDS = np.iinfo(np.int64)
_MAX_SEQUENCE_LENGTH = np.iinfo(np.int32).max


def is_at_risk(params: SamplingParams) -> bool:
    """False for the many requests that set nothing that `_faults` looks at."""
    return bool(
        params.logit_bias
        or params.allowed_token_ids
        or params.min_tokens
        or params.bad_words
        or params.logprobs
        or params.prompt_logprobs is not None
        or (params.seed is not None and abs(params.seed) > _SEEDS.max - params.n)
        or (params.max_tokens or 0) > _MAX_SEQUENCE_LENGTH // 2
    )


def first_fault(
    params: SamplingParams, prompt_len: int, config: VllmConfig
) -> VLLMValidationError | None:
    """What the worker cannot take in `params`, as the input processor leaves them."""
    if not is_at_risk(params):
        return None
    return next(_faults(params, prompt_len, config), None)


def _faults(
    params: SamplingParams, prompt_len: int, config: VllmConfig
) -> Iterator[VLLMValidationError]:
    stop_ids = params.all_stop_token_ids if params.min_tokens else None
    for name, values, limit in (
        ("logit_bias", params.logit_bias, logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS),
        (
            "allowed_token_ids",
            params.allowed_token_ids,
            logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS,
        ),
        ("stop_token_ids", stop_ids, logit_bias.MAX_NUM_STOP_TOKEN_IDS),
    ):
        if values and len(values) > limit:
            eos = " with the model's EOS ids and min_tokens" * (values is stop_ids)
            yield _fault(name, f"has {len(values)} entries{eos}; the limit is {limit}")

    # Choice i is sampled with seed + i.
    top_seed = _SEEDS.max - (params.n - 1)
    if params.seed is not None and not _SEEDS.min <= params.seed <= top_seed:
        yield _fault("seed", f"must be {_SEEDS.min} to {top_seed} at n={params.n}")

    most_tokens = _MAX_SEQUENCE_LENGTH - prompt_len
    if (params.max_tokens or 0) > most_tokens:
        yield _fault("max_tokens", f"is over the limit of {most_tokens}")

    vocab_size = config.model_config.get_vocab_size()
    for name in ("logprobs", "prompt_logprobs"):
        if (getattr(params, name) or 0) > vocab_size:
            yield _fault(name, f"is over the vocabulary size of {vocab_size}")

    # vLLM bounds these by the tokenizer's vocabulary, which may be the larger,
    # and the kernel would write into the next request's logits.
    if any(word[-1] >= vocab_size for word in params.bad_words_token_ids or ()):
        yield _fault("bad_words", f"has a token past the model's {vocab_size} ids")

    if params.logit_bias and any(map(math.isnan, params.logit_bias.values())):
        yield _fault("logit_bias", "holds NaN")

    # With every logit at -inf, the sampler returns token 0.
    if params.allowed_token_ids and _leaves_no_token(params):
        yield _fault(
            "allowed_token_ids",
            "has no token left once bad_words, logit_bias and min_tokens "
            "(which bans the stop ids) have been applied",
        )

    if (
        params.prompt_logprobs is not None
        and config.cache_config.kv_sharing_fast_prefill
    ):
        yield _fault(
            "prompt_logprobs",
            "would be wrong with --kv-sharing-fast-prefill; turn that off to score",
        )


def _leaves_no_token(params: SamplingParams) -> bool:
    """Follow the generation for as long as the constraints leave it no choice."""
    biases = params.logit_bias or {}
    allowed = {t for t in params.allowed_token_ids if biases.get(t, 0) > -math.inf}
    words, stop_ids = params.bad_words_token_ids or [], params.all_stop_token_ids
    forced: list[int] = []
    for step in range(min(params.max_tokens, max(map(len, words), default=1))):
        left = allowed - {
            word[-1]
            for word in words
            if len(word) - 1 <= step and word[:-1] == forced[step + 1 - len(word) :]
        }
        # Under a grammar, vLLM gives the stop ids back when nothing else is left.
        if step < params.min_tokens and params.structured_outputs is None:
            left -= stop_ids
        if len(left) != 1 or left <= stop_ids or params.stop:
            return not left
        forced += left
    return False


def _fault(parameter: str, problem: str) -> VLLMValidationError:
    message = f"{ERROR_PREFIX}{parameter} {problem}."
    return VLLMValidationError(message, parameter=parameter)

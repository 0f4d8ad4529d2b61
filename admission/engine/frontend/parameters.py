"""Refusing requests that pass vLLM's validation and then end its engine."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.gpu.sample import logit_bias

from admission.engine.frontend.state import FrontEnd
from admission.engine.messages import ERROR_PREFIX
from admission.engine.seams import wrap
from admission.engine.settings import settings_of

SEAMS = (
    "vllm.v1.engine.core:EngineCore.preprocess_add_request",
    "vllm.v1.serial_utils:MsgpackDecoder.decode",
    "vllm.v1.serial_utils:MsgpackEncoder.encode",
    "vllm.v1.worker.gpu.sample.logit_bias:MAX_NUM_ALLOWED_TOKEN_IDS",
    "vllm.v1.worker.gpu.sample.logit_bias:MAX_NUM_LOGIT_BIAS_TOKENS",
    "vllm.v1.worker.gpu.sample.logit_bias:MAX_NUM_STOP_TOKEN_IDS",
)

# The dtypes of the worker's `SamplingStates.seeds` and `RequestState.max_seq_len`.
_SEEDS = np.iinfo(np.int64)
_MAX_SEQUENCE_LENGTH = np.iinfo(np.int32).max


def faults(
    params: SamplingParams, prompt_len: int, config: VllmConfig
) -> Iterator[VLLMValidationError]:
    """What the worker cannot take in `params`, once their EOS ids are merged."""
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

    if (
        params.prompt_logprobs is not None
        and config.cache_config.kv_sharing_fast_prefill
    ):
        yield _fault(
            "prompt_logprobs",
            "would be wrong with --kv-sharing-fast-prefill; turn that off to score",
        )


def transport_fault(request: EngineCoreRequest) -> VLLMValidationError | None:
    """Why the engine's process could not decode `request`.

    Decoding checks types and runs `SamplingParams`' validation again, on values
    that have changed since. A failure there ends the engine's input thread.
    """
    options = msgspec.structs.replace(
        request, prompt_token_ids=None, prompt_embeds=None, mm_features=None
    )
    try:
        MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(options))
    except (VLLMValidationError, ValueError, TypeError, OverflowError) as error:
        cause = str(error)
        if isinstance(error, msgspec.ValidationError):
            cause = cause.replace("$[3].", "")  # where `sampling_params` travels
        return VLLMValidationError(
            f"{ERROR_PREFIX}the engine could not read this request as vLLM sends "
            f"it (with the model's EOS ids among stop_token_ids): {cause}"
        )
    return None


def refuse(front: FrontEnd, fault: VLLMValidationError | None) -> None:
    if fault is None:
        return
    front.tally.count("decisions", "refuse", front.mode)
    front.tally.count("refusals", "parameter", front.mode)
    front.export()
    if front.enforcing:
        raise fault


def install_core() -> None:
    @wrap(EngineCore, "preprocess_add_request")
    def _(original: Callable[..., Any], core: Any, request: EngineCoreRequest) -> Any:
        # First, so that the multimodal cache hears of a refused request too.
        prepared, wave = original(core, request)
        settings = settings_of(core.vllm_config)
        params = prepared.sampling_params
        if params and settings and settings.policy_source.policy.mode == "enforce":
            for fault in faults(params, prepared.num_prompt_tokens, core.vllm_config):
                raise fault
        return prepared, wave


def _fault(parameter: str, problem: str) -> VLLMValidationError:
    message = f"{ERROR_PREFIX}{parameter} {problem}."
    return VLLMValidationError(message, parameter=parameter)

"""vLLM's requests and config, in the controller's terms."""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from admission.controller.claims import Demand
from admission.cost.sampler import SamplerShape, Sampling
from admission.cost.scoring import HeadShape
from admission.cost.step import Output, Shapes
from admission.engine import versions

_shared_demand = functools.lru_cache(maxsize=1024)(Demand)


def demand_of(params: SamplingParams | None, vocab_size: int) -> Demand:
    if params is None:
        return _shared_demand()

    def resolved(top_k: int) -> int:
        return vocab_size if top_k == -1 else min(top_k, vocab_size)

    outputs = []
    given_ids = params.prompt_logprob_token_ids
    if params.prompt_logprobs is not None or given_ids is not None:
        num_given = 0 if given_ids is None else given_ids.shape[1]
        outputs.append(Output(resolved(params.prompt_logprobs or 0), num_given))

    filtered = params.top_p != 1.0 or 0 < params.top_k < vocab_size
    width = 0
    if params.num_logprobs is not None:
        width = 1 + max(
            resolved(params.num_logprobs), len(params.logprob_token_ids or ())
        )
    sampling = Sampling(filtered or _changes_logits(params), filtered, width)
    return _shared_demand(sampling, tuple(outputs))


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


def rows_to_score(request: Request) -> range:
    """The last prompt row has no target: it yields the first new token."""
    first_row = request.sampling_params.prompt_logprob_start or 0
    return range(
        max(first_row, request.num_computed_tokens), request.num_prompt_tokens - 1
    )


def min_step_rows(scheduler: Any, request: Request) -> int:
    """A cap that leaves a step after vLLM has rounded it down for the model."""
    config, rows = scheduler.scheduler_config, len(rows_to_score(request))
    if not config.enable_chunked_prefill:
        return rows
    # It may not end a chunk off its alignment, or just short of the prompt's end.
    alignment = versions.chunk_alignment(scheduler)
    least = (2 * alignment if alignment > 1 else 0) + max(
        scheduler.num_prefill_lookahead, 1
    )
    if scheduler.need_mamba_block_aligned_split:
        least += scheduler.cache_config.block_size
    if config.disable_chunked_mm_input:
        least += max(
            (item.mm_position.length for item in request.mm_features), default=0
        )
    return min(least, rows)


def shapes_from_config(vllm_config: VllmConfig) -> Shapes:
    """For a scheduler that has no worker to ask."""
    model = vllm_config.model_config
    vocab_size, itemsize = model.get_vocab_size(), model.head_dtype.itemsize
    tp_size = vllm_config.parallel_config.tensor_parallel_size
    device = vllm_config.device_config.device_type
    return Shapes(
        HeadShape(vocab_size, model.get_hidden_size(), itemsize, tp_size, device),
        SamplerShape(vocab_size, itemsize, tp_size, device),
        vllm_config.max_concurrent_batches,
    )

"""Every function of vLLM's that we wrap or override, with the signature we expect.

A signature leaves out `self`. If it ends in `...`, we pass the other arguments on
without looking at them. Start-up checks the tables, and a test keeps them complete.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import vllm

from admission.engine import versions

_CUT = "request, num_computed_tokens, num_new_tokens"
_SCORING = "logits_fn, hidden_states, input_batch, ..."

# By classes of our own, which vLLM uses in place of these.
OVERRIDES = {
    "v1.core.sched.scheduler:Scheduler": {
        "add_request": "request",
        "_update_request_as_session": "session, update",
        "_preempt_request": "request, timestamp, drop_stale_output",
        "_free_request": "request, ...",
        "get_request_counts": "",
        "set_pause_state": "pause_state",
        "schedule": "...",
        "_handle_blocked_waiting_request": "request",
        "_get_local_prefix_cache_hit": "request, max_cache_hit_length",
        "_mamba_block_aligned_split": "request, num_new_tokens, "
        "num_new_local_computed_tokens, num_external_computed_tokens",
        versions.PLAN_ENCODER_INPUTS: f"{_CUT}, ...",
        versions.CLIP_CUT: _CUT,
        "update_from_output": "scheduler_output, model_runner_output",
        "reset_prefix_cache": "...",
    },
    "v1.worker.gpu_worker:Worker": {
        "load_model": "...",
        "execute_model": "scheduler_output",
        "sleep": "...",
        "discard": "tags",
        "wake_up": "tags",
        "reload_weights": "...",
        "finish_weight_update": "...",
        "shutdown": "",
    },
    "v1.worker.gpu.model_runner:GPUModelRunner": {
        "profile_run": "...",
        "update_requests": "scheduler_output",
        "sample": "hidden_states, input_batch, grammar_output",
    },
    "v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker": {
        "add_request": "req_id, req_idx, sampling_params",
        "remove_request": "req_id",
        "compute_prompt_logprobs": _SCORING,
        "compute_prompt_token_id_logprobs": _SCORING,
    },
}
# Replaced on vLLM's own classes, modules and objects.
WRAPS = {
    "engine.arg_utils:EngineArgs": {"create_engine_config": "..."},
    "v1.engine.core:EngineCore": {
        "_initialize_kv_caches": "vllm_config",
        "collective_rpc": "method, ...",
    },
    "v1.core.block_pool:BlockPool": {
        "get_new_blocks": "num_blocks",
        "evict_blocks": "block_ids",
    },
    "v1.worker.gpu.model_states.interface:ModelState": {"compute_sample_logits": "..."},
    "v1.worker.gpu.sample.sampler:Sampler": {
        "sample": "logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, "
        "input_ids, expanded_local_pos, seq_lens_upper_bound_np, return_logprobs"
    },
    "v1.engine.async_llm:AsyncLLM": {
        "__init__": "...",
        "generate": "prompt, sampling_params, request_id, ...",
    },
    "v1.engine.llm_engine:LLMEngine": {"__init__": "..."},
    "renderers.base:BaseRenderer": {
        "_process_mm_uuids": "mm_data, mm_data_items, mm_uuid_items, ..."
    },
    "v1.engine.input_processor:InputProcessor": {"process_inputs": "..."},
    "v1.engine.output_processor:OutputProcessor": {
        "add_request": "request, ...",
        "process_outputs": "engine_core_outputs, ...",
    },
    "entrypoints.common.offline:OfflineInferenceMixin": {
        "_render_and_add_requests": "...",
        "_run_engine": "...",
    },
    "entrypoints.launchers.app": {"init_entrypoints_middleware": "args, app, ..."},
    "entrypoints.serve.engine.serving:BaseServing": {"_check_model": "request"},
    "entrypoints.openai.completion.serving:OpenAIServingCompletion": {
        "_create_completion_logprobs": "token_ids, top_logprobs, "
        "num_output_top_logprobs, tokenizer, logprob_token_ids, initial_text_offset, "
        "return_as_token_id",
    },
    "entrypoints.openai.chat_completion.serving:OpenAIServingChat": {
        "_create_chat_logprobs": "token_ids, top_logprobs, tokenizer, "
        "num_output_top_logprobs, logprob_token_ids, return_as_token_id",
    },
}
PATCHES = OVERRIDES | WRAPS


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """`wrap(owner, name)(wrapper)` replaces `owner.name` with the wrapper.

    The wrapper is called with the original first, then the original's arguments.
    """
    original = getattr(owner, name)

    def install(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install


def check() -> None:
    """Stop start-up if the parts of vLLM that this process has loaded have changed.

    Call it again after loading more of them.
    """
    loaded = [o for o in PATCHES if f"vllm.{o.partition(':')[0]}" in sys.modules]
    if found := [difference for owner in loaded for difference in differences(owner)]:
        raise RuntimeError(
            f"vllm-admission cannot run on this build of vLLM {vllm.__version__}: "
            + "; ".join(found)
        )


def differences(owner_name: str) -> Iterator[str]:
    """How a class or module of vLLM's is not what the tables say."""
    try:
        owner = pkgutil.resolve_name(f"vllm.{owner_name}")
    except (ImportError, AttributeError):
        yield f"{owner_name} is gone"
        return
    for name, expected in PATCHES[owner_name].items():
        if not hasattr(owner, name):
            yield f"{owner_name}.{name} is gone"
        elif inspect.isfunction(function := inspect.unwrap(getattr(owner, name))):
            names = [p for p in inspect.signature(function).parameters if p != "self"]
            if expected.endswith("..."):
                names[expected.count(",") :] = ["..."]
            if (actual := ", ".join(names)) != expected:
                yield f"{owner_name}.{name} takes ({actual}), not ({expected})"

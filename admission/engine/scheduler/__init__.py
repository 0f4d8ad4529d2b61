"""`admission.Scheduler`: vLLM's scheduler, whichever it is, under a memory budget.

It is built in layers, each a subclass of the last: `tracking`, then `observing`,
or else `capping`, `enforcing`, `watching` and `reusing`.
"""

import copy
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler

from admission.engine import seams, versions
from admission.engine.plugin import policy_path
from admission.engine.scheduler.observing import ObservingScheduler
from admission.engine.scheduler.reusing import ReusingScheduler
from admission.engine.settings import Settings, attach_settings, settings_of
from admission.policy.source import PolicySource

SEAMS = (
    *(
        f"vllm.v1.core.sched.scheduler:Scheduler.{name}"
        for name in (
            *versions.SCHEDULER_NAMES,
            "_free_request",
            "_handle_blocked_waiting_request",
            "_mamba_block_aligned_split",
            "_needs_no_more_steps",
            "_preempt_request",
            "_update_request_as_session",
            "grammar_compile_error_reqs",
            "hash_block_size",
            "max_num_active_reqs",
            "need_mamba_block_aligned_split",
            "num_prefill_lookahead",
            "prefix_replay_tokens",
        )
    ),
    *(
        f"vllm.v1.request:Request.{name}"
        for name in (
            "drop_stale_output",
            "get_prefix_cache_hit_limit",
            "prefill_stats",
            "num_stale_output_tokens",
            "prefix_cache_hit_limit",
            "update_block_hashes",
        )
    ),
    "vllm.v1.engine:EngineCoreOutput.new_prompt_logprobs_tensors",
    "vllm.v1.engine:EngineCoreOutput.prompt_token_id_logprobs",
    "vllm.v1.outputs:ModelRunnerOutput.prompt_token_id_logprobs_dict",
)


class Scheduler(VllmScheduler):
    """Keeps each step's sampling stage within the memory that is really free.

    vLLM still chooses what runs. Where its choice would not fit, a step gets
    smaller chunks; failing that, a prompt is split or decodes take turns; failing
    that, a request is deferred while others pass it. The oldest request is never
    deferred for long. Only a request that could not be served alone, or has
    waited past `queue.max_wait`, is refused.

    The forward pass is not covered: its memory is vLLM's to reserve.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        vllm_config = kwargs["vllm_config"] if "vllm_config" in kwargs else args[0]
        settings = settings_of(vllm_config) or _settings_by_hand(vllm_config)
        seams.require(SEAMS)

        choice = copy.copy(vllm_config.scheduler_config)
        choice.scheduler_cls = settings.base_scheduler_cls
        base = choice.get_scheduler_cls()
        if not issubclass(base, VllmScheduler):
            raise TypeError(
                f"vllm-admission extends vLLM's Scheduler, and {base.__qualname__} "
                "is not a subclass of it"
            )
        # It may pick a twin of its own for async scheduling.
        base = type(base.__new__(base, *args, **kwargs))
        enforce = settings.policy_source.policy.mode == "enforce"
        mode = ReusingScheduler if enforce else ObservingScheduler
        return object.__new__(type(f"Admission{base.__name__}", (cls, mode, base), {}))


def _settings_by_hand(vllm_config: VllmConfig) -> Settings:
    """For a config that did not come from `EngineArgs`."""
    if envs.VLLM_PLUGINS is not None and "admission" not in envs.VLLM_PLUGINS:
        raise RuntimeError(
            "admission.Scheduler needs its plugin, which VLLM_PLUGINS hides: "
            'add "admission" to that list'
        )
    settings = Settings(PolicySource(policy_path()))
    attach_settings(vllm_config, settings)
    return settings

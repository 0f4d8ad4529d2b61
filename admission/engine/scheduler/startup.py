"""Building the scheduler's class, and the plain objects that it owns."""

import copy
import functools
import logging
import time
from importlib.metadata import version
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.prefix_lm_scheduler import PrefixLMScheduler
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler

from admission.controller.budget import Budget
from admission.controller.controller import Controller
from admission.cost.sampler import SamplerShape
from admission.cost.step import Shapes, sampled_row_bytes
from admission.cost.tiling import HeadShape
from admission.engine import seal, versions
from admission.engine.scheduler import prefix_rule
from admission.engine.scheduler.kv_blocks import KVBlocks
from admission.engine.scheduler.limits import Limits
from admission.engine.scheduler.translate import ScoringRules
from admission.engine.settings import (
    Settings,
    attach_settings,
    policy_path,
    settings_of,
)
from admission.metrics.tally import Tally
from admission.policy.sizes import format_size
from admission.policy.source import PolicySource
from admission.reuse.blocks import BlockLedger
from admission.reuse.lender import Lender
from admission.reuse.trust import Trust

logger = logging.getLogger("vllm.admission")

# Parameters times tokens that a device gets through in the time that even the
# smallest step takes. An H100's step takes 10 ms, in which an 8B model does 400 tokens.
_WORK_PER_STEP = {"cuda": 3e12, "cpu": 3e9}
# On a smaller model a token costs more than its parameters suggest.
_MOST_STEP_TOKENS = 2048


def settings_for(vllm_config: VllmConfig) -> Settings:
    """The config's settings. One that did not come from `EngineArgs` gets them now."""
    if settings := settings_of(vllm_config):
        return settings
    if envs.VLLM_PLUGINS is not None and "admission" not in envs.VLLM_PLUGINS:
        raise RuntimeError(
            "admission.Scheduler needs its plugin, which VLLM_PLUGINS hides: "
            'add "admission" to that list'
        )
    versions.require_supported()
    settings = Settings(PolicySource(policy_path()))
    attach_settings(vllm_config, settings)
    return settings


def on_top_of_base(ours: type, *args: Any, **kwargs: Any) -> type:
    """Our class, extending the scheduler that vLLM or the user would have had."""
    vllm_config = kwargs["vllm_config"] if "vllm_config" in kwargs else args[0]
    choice = copy.copy(vllm_config.scheduler_config)
    choice.scheduler_cls = settings_for(vllm_config).base_scheduler_cls
    base = choice.get_scheduler_cls()
    if not issubclass(base, VllmScheduler):
        raise TypeError(
            f"vllm-admission extends vLLM's Scheduler, and {base.__qualname__} "
            "is not a subclass of it"
        )
    # Some schedulers' `__new__` swaps in a subclass for async scheduling.
    chosen: type = type(base.__new__(base, *args, **kwargs))
    return _subclass_of_both(ours, chosen)


@functools.cache
def _subclass_of_both(ours: type, base: type) -> type:
    if issubclass(ours, base):
        return ours
    return type(f"Admission{base.__name__}", (ours, base), {})


def limits_of(scheduler: VllmScheduler) -> Limits:
    config = scheduler.scheduler_config
    # vLLM may not end a cut off its alignment, or just short of the prompt's end.
    alignment = versions.cut_alignment(scheduler)
    least = (2 * alignment if alignment > 1 else 0) + (
        scheduler.num_prefill_lookahead or 1
    )
    if scheduler.need_mamba_block_aligned_split:
        least += scheduler.cache_config.block_size
    return Limits(
        scheduler.max_num_scheduled_tokens,
        scheduler.max_num_running_reqs,
        scheduler.num_spec_tokens,
        scheduler.parallel_config.pipeline_parallel_size,
        scheduler.policy == SchedulingPolicy.PRIORITY,
        scheduler.hash_block_size,
        least if config.enable_chunked_prefill else None,
        config.disable_chunked_mm_input,
        bool(scheduler.connector or scheduler.max_num_encoder_input_tokens),
    )


def scoring_rules_of(scheduler: VllmScheduler) -> ScoringRules:
    model = scheduler.vllm_config.model_config
    groups = scheduler.kv_cache_manager.coordinator.single_type_managers
    cause = prefix_rule.why_unknown(model, [type(group) for group in groups])
    if scheduler.prefix_replay_tokens or isinstance(scheduler, PrefixLMScheduler):
        cause = "its attention reads more than the prefix"
    if cause:
        logger.info("vllm-admission: this model's prompts share nothing, as %s", cause)
    shares = scheduler.cache_config.enable_prefix_caching and not cause
    return ScoringRules(
        model.get_vocab_size(),
        model.logprobs_mode.endswith("_logits"),
        shares,
        # Some models attend both ways within an image.
        shares and not model.is_mm_prefix_lm,
    )


def build_kv_blocks(scheduler: VllmScheduler) -> KVBlocks:
    parallel = scheduler.parallel_config
    has_own_rules = bool(
        scheduler.connector
        or scheduler.aux_output_connector
        or scheduler.num_prefill_lookahead
        or scheduler.hash_block_size != scheduler.block_size
        or versions.cut_alignment(scheduler) > 1
        or parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1
    )
    return KVBlocks(scheduler.kv_cache_manager, scheduler.block_size, has_own_rules)


def build_controller(
    config: VllmConfig, settings: Settings, tally: Tally
) -> Controller:
    parallel = config.parallel_config
    is_launched = parallel.distributed_executor_backend == "external_launcher"
    # There each rank has a scheduler, and all must decide alike: time stands still.
    clock = (lambda: 0.0) if is_launched and parallel.world_size > 1 else time.monotonic

    if profile := settings.profile:
        shapes = profile.shapes
        budget = Budget(
            profile.headroom_bytes, profile.reserve_bytes, profile.allowed_bytes
        )
    else:
        shapes, budget = shapes_from_config(config), Budget()
    settings.policy_source.require_budget(sampled_row_bytes(shapes))
    policy = settings.policy_source.policy
    controller = Controller(shapes, policy, budget, tally, clock)
    if profile:
        is_tiled = shapes.head.tiled and policy.mode == "enforce"
        logger.info(
            "vllm-admission: %s mode, %s of headroom, %s a step, chunks of %d rows "
            "through %s, async scheduling %s",
            policy.mode,
            format_size(int(budget.headroom_bytes)),
            format_size(int(controller.budget_bytes)),
            controller.usual_chunk_rows(),
            "the tiled scorer" if is_tiled else "compute_logits",
            "on" if config.scheduler_config.async_scheduling else "off",
        )
    else:
        logger.warning(
            "vllm-admission: no worker has reported, because the config did not "
            "come from EngineArgs; only memory.budget bounds a step"
        )
    return controller


def identity(settings: Settings) -> tuple[str, str, str]:
    """The plugin's version, its mode, and whose kernels score."""
    mode, profile = settings.policy_source.policy.mode, settings.profile
    if mode == "observe" or profile is None or profile.shapes.head.lacks_kernels:
        scorer = "vllm"
    else:
        scorer = "triton" if profile.shapes.head.uses_triton else "torch"
    return version("vllm-admission"), mode, scorer


def build_lender(config: VllmConfig, settings: Settings, ledger: BlockLedger) -> Lender:
    policy = settings.policy_source.policy
    trust = Trust(policy.cache.fixed_model)
    if cause := seal.why_open(config, settings):
        trust.unseal(cause)
    only_foresees = policy.mode == "observe" or settings.profile is None
    return Lender(ledger, trust, policy.cache.size, _step_tokens(config), only_foresees)


def shapes_from_config(vllm_config: VllmConfig) -> Shapes:
    """For a scheduler that has no worker to ask."""
    model = vllm_config.model_config
    vocab_size, itemsize = model.get_vocab_size(), model.head_dtype.itemsize
    tp_size = vllm_config.parallel_config.tensor_parallel_size
    device = vllm_config.device_config.device_type
    hidden_size = model.get_hidden_size()
    return Shapes(
        HeadShape(vocab_size, hidden_size, itemsize, tp_size, device),
        SamplerShape(vocab_size, itemsize, tp_size, device, hidden_size=hidden_size),
        vllm_config.max_concurrent_batches,
    )


def _step_tokens(vllm_config: VllmConfig) -> int:
    """Roughly how many tokens the model computes in the time that any step takes."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    # A transformer layer applies about 12 x hidden size squared parameters to a token.
    parameters = 12 * model.get_hidden_size() ** 2 * model.get_total_num_hidden_layers()
    work = _WORK_PER_STEP.get(vllm_config.device_config.device_type, 0)
    tokens = work * parallel.tensor_parallel_size / max(parameters, 1)
    return min(int(tokens), _MOST_STEP_TOKENS)

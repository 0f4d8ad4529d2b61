"""Turning the plugin on for one engine."""

import functools
import logging

from vllm import envs
from vllm.config import VllmConfig

from admission.controller.least import sampled_row_bytes
from admission.engine import patches, seal
from admission.engine.scheduler.startup import shapes_from_config
from admission.engine.settings import Settings, attach_settings
from admission.policy.source import PolicySource

logger = logging.getLogger("vllm.admission")


def turn_on(
    vllm_config: VllmConfig, policy_source: PolicySource, scheduler_cls: str | type
) -> None:
    if (
        vllm_config.model_config.runner_type == "pooling"
        or vllm_config.is_mm_encoder_only
    ):
        logger.info("vllm-admission: standing aside; this engine samples no tokens")
        return
    if vllm_config.model_config.is_diffusion:
        raise ValueError(
            "vllm-admission does not support diffusion models: "
            "they sample a whole canvas with a sampler of their own"
        )
    if envs.VLLM_USE_RUST_FRONTEND:
        logger.warning(
            "vllm-admission: the Rust front end has no host gate and exports none of "
            "the plugin's metrics, so many large results at once can exhaust host "
            "memory; set VLLM_USE_RUST_FRONTEND=0 to have both"
        )
    policy_source.require_budget(sampled_row_bytes(shapes_from_config(vllm_config)))
    config = vllm_config.scheduler_config
    settings = Settings(policy_source, config.scheduler_cls, seal.is_known_program())
    attach_settings(vllm_config, settings)
    config.scheduler_cls = scheduler_cls
    _install_front_end()


@functools.cache
def _install_front_end() -> None:
    from admission.engine import frontend, stats

    patches.check()
    stats.install()
    frontend.install()

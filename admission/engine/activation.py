"""Turning the plugin on for one engine."""

import logging

from vllm import envs
from vllm.config import VllmConfig

from admission.cost.step import sampled_row_bytes
from admission.engine import bodies, patches, seal, worker
from admission.engine.scheduler.startup import shapes_from_config
from admission.engine.settings import Settings, attach_settings

logger = logging.getLogger("vllm.admission")


def turn_on(
    vllm_config: VllmConfig, settings: Settings, scheduler_cls: str | type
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
    patches.check()
    if changed := bodies.unknown():
        logger.warning(
            "vllm-admission: this build of vLLM differs from those that we have read "
            "and tested, in %s; run `admission verify` before you rely on it",
            ", ".join(changed),
        )
    shapes = shapes_from_config(vllm_config)
    settings.policy_source.require_budget(sampled_row_bytes(shapes))
    scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
    settings.base_scheduler_cls = scheduler.scheduler_cls
    settings.is_known_program = seal.is_known_program()
    attach_settings(vllm_config, settings)
    scheduler.scheduler_cls = scheduler_cls
    parallel.worker_cls = worker.name_on_top_of(parallel.worker_cls)

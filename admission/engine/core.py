"""The engine core and the worker's wrapper: start-up, and calls that change weights."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.worker.worker_base import WorkerWrapperBase

from admission.engine.seal import HARMLESS_CALLS
from admission.engine.seams import wrap
from admission.engine.settings import settings_of

_ADAPTER_CALLS = ("add_lora", "remove_lora")

SEAMS = (
    "vllm.v1.engine.core:EngineCore._initialize_kv_caches",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
)


def install() -> None:
    wrap(EngineCore, "_initialize_kv_caches")(_profile_workers)
    wrap(EngineCore, "collective_rpc")(_unseal)
    for name in _ADAPTER_CALLS:
        wrap(EngineCore, name)(_invalidate_scores)
    wrap(WorkerWrapperBase, "init_device")(_extend_worker)


def _profile_workers(initialize: Callable[..., Any], core: Any, config: Any) -> Any:
    kv_cache_config = initialize(core, config)
    if settings := settings_of(config):
        profiles = filter(None, core.model_executor.collective_rpc("admission_profile"))
        settings.profile = min(profiles, key=lambda profile: profile.headroom_bytes)
        settings.core_is_in_process = not isinstance(core, EngineCoreProc)
    return kv_cache_config


def _unseal(
    call: Callable[..., Any], core: Any, method: Any, *args: Any, **kwargs: Any
) -> Any:
    if (
        settings_of(core.vllm_config)
        and hasattr(core, "scheduler")
        and method not in HARMLESS_CALLS
    ):
        core.scheduler.lender.unseal("a client has called collective_rpc")
        core.scheduler.model_changed()
    return call(core, method, *args, **kwargs)


def _invalidate_scores(
    call: Callable[..., Any], core: Any, *args: Any, **kwargs: Any
) -> Any:
    # The core makes such calls during start-up too, before it has a scheduler.
    if settings_of(core.vllm_config) and hasattr(core, "scheduler"):
        core.scheduler.model_changed()
    return call(core, *args, **kwargs)


def _extend_worker(init_device: Callable[..., None], wrapper: Any) -> None:
    init_device(wrapper)
    if settings := settings_of(wrapper.vllm_config):
        # Not sooner: a platform may need to be first to import vLLM's model runner.
        from admission.engine.worker import extend

        extend(wrapper.worker, settings.policy_source.policy)

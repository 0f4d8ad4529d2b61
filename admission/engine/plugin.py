"""The entry point that vLLM loads in every process.

It wraps three functions, which build a config, an engine core and a worker. Each
does nothing more unless that engine has the plugin turned on. A server that has it
off gains only an answer that says so, on our own route.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from admission.engine import versions
from admission.engine.patches import check, wrap
from admission.engine.settings import policy_path, settings_of

FLAG = "admission.Scheduler"


def register() -> None:
    wrap(EngineArgs, "create_engine_config")(_create_engine_config)
    # A process that is about to build either has imported it. Others are spared that.
    if versions.IS_SUPPORTED and "vllm.v1.worker.worker_base" in sys.modules:
        _wrap_core_and_worker()


@functools.cache
def _wrap_core_and_worker() -> None:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    wrap(EngineCore, "_initialize_kv_caches")(_extend_core)
    wrap(WorkerWrapperBase, "init_device")(_extend_worker)


def _create_engine_config(
    create: Callable[..., Any], engine_args: EngineArgs, *args: Any, **kwargs: Any
) -> Any:
    if not _is_on(engine_args):
        if versions.IS_SUPPORTED and "vllm.entrypoints.launchers.app" in sys.modules:
            from admission.engine import missing_route

            missing_route.install(_is_on)
        return create(engine_args, *args, **kwargs)

    versions.require_supported()
    _wrap_core_and_worker()  # for this process, and any that it forks
    from admission.engine import activation
    from admission.policy.source import PolicySource

    requested = engine_args.scheduler_cls
    is_ours = _is_ours(requested)
    policy_source = PolicySource(policy_path())
    # Some models get a scheduler of their own, but only if none is named.
    engine_args.scheduler_cls = None if is_ours else requested
    try:
        vllm_config = create(engine_args, *args, **kwargs)
    finally:
        engine_args.scheduler_cls = requested
    activation.turn_on(vllm_config, policy_source, requested if is_ours else FLAG)
    return vllm_config


def _extend_core(initialize: Callable[..., Any], core: Any, vllm_config: Any) -> Any:
    kv_cache_config = initialize(core, vllm_config)
    if settings := settings_of(vllm_config):
        from admission.engine.core import extend

        check()
        extend(core, settings)
    return kv_cache_config


def _extend_worker(init_device: Callable[..., None], wrapper: Any) -> None:
    init_device(wrapper)
    if settings := settings_of(wrapper.vllm_config):
        # Not sooner: a platform may need to be first to import vLLM's model runner.
        from admission.engine.worker import extend

        check()
        extend(wrapper.worker, settings.policy_source.policy)


def _is_on(arguments: Any) -> bool:
    return _is_ours(arguments.scheduler_cls) or policy_path() is not None


def _is_ours(scheduler_cls: str | type | None) -> bool:
    """Whether this names `admission.Scheduler` or a subclass of it."""
    if scheduler_cls is None or scheduler_cls == FLAG:
        return scheduler_cls == FLAG
    if isinstance(scheduler_cls, str):
        from vllm.utils.import_utils import resolve_obj_by_qualname

        scheduler_cls = resolve_obj_by_qualname(scheduler_cls)
    # A subclass of ours has imported it by now.
    ours = sys.modules.get("admission.engine.scheduler")
    return ours is not None and ours.Scheduler in getattr(scheduler_cls, "__mro__", ())

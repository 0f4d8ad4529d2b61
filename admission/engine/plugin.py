"""The entry point that vLLM loads in every process.

It wraps the one function that builds a config, and does no more unless that config
has the plugin turned on.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from admission.engine import versions
from admission.engine.patches import wrap
from admission.engine.settings import Settings, policy_path, settings_of

FLAG = "admission.Scheduler"


def register() -> None:
    wrap(EngineArgs, "create_engine_config")(_create_engine_config)


class Hooks:
    """Rides in a config. Any process that builds or unpickles one gets the hooks."""

    def __init__(self) -> None:
        _wrap_constructors()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hooks, ()


def _create_engine_config(
    create: Callable[..., Any], engine_args: EngineArgs, *args: Any, **kwargs: Any
) -> Any:
    requested = engine_args.scheduler_cls
    is_ours = _is_ours(requested)
    if not is_ours and policy_path() is None:
        return create(engine_args, *args, **kwargs)

    versions.require_supported()
    from admission.engine import activation
    from admission.policy.source import PolicySource

    settings = Settings(PolicySource(policy_path()), hooks=Hooks())
    # Some models get a scheduler of their own, but only if none is named.
    engine_args.scheduler_cls = None if is_ours else requested
    try:
        vllm_config = create(engine_args, *args, **kwargs)
    finally:
        engine_args.scheduler_cls = requested
    activation.turn_on(vllm_config, settings, requested if is_ours else FLAG)
    return vllm_config


@functools.cache
def _wrap_constructors() -> None:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.llm_engine import LLMEngine

    wrap(EngineCore, "_initialize_kv_caches")(_extend_core)
    wrap(LLMEngine, "__init__")(_extend_front_end)
    wrap(AsyncLLM, "__init__")(_extend_front_end)


def _extend_core(initialize: Callable[..., Any], core: Any, vllm_config: Any) -> Any:
    kv_cache_config = initialize(core, vllm_config)
    if settings := settings_of(vllm_config):
        from admission.engine.core import extend

        extend(core, settings)
    return kv_cache_config


def _extend_front_end(
    build: Callable[..., None], engine: Any, *args: Any, **kwargs: Any
) -> None:
    build(engine, *args, **kwargs)
    if settings := settings_of(engine.vllm_config):
        from admission.engine.frontend import extend

        extend(engine, settings)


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

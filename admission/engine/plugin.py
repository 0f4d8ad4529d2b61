"""The entry point that vLLM loads in every process.

It wraps one function, `create_engine_config`. Everything else is installed only
in processes that hold a config with the plugin turned on.
"""

import sys
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from admission.engine.seams import wrap
from admission.engine.settings import policy_path

FLAG = "admission.Scheduler"


def register() -> None:
    wrap(EngineArgs, "create_engine_config")(_create_engine_config)


def _create_engine_config(
    create: Callable[..., Any], engine_args: EngineArgs, *args: Any, **kwargs: Any
) -> Any:
    requested = engine_args.scheduler_cls
    is_ours = _is_ours(requested)
    if not is_ours and policy_path() is None:
        return create(engine_args, *args, **kwargs)

    from admission.engine import activation
    from admission.policy.source import PolicySource

    policy_source = PolicySource(policy_path())
    # Some models get a scheduler of their own, but only if none is named.
    engine_args.scheduler_cls = None if is_ours else requested
    try:
        vllm_config = create(engine_args, *args, **kwargs)
    finally:
        engine_args.scheduler_cls = requested
    activation.turn_on(vllm_config, policy_source, requested if is_ours else FLAG)
    return vllm_config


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

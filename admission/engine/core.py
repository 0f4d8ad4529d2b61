"""What the plugin adds to an engine core, beside its scheduler."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCoreProc

from admission.engine import stats
from admission.engine.frontend import parameters
from admission.engine.heartbeat import Heartbeat
from admission.engine.patches import wrap
from admission.engine.seal import HARMLESS_CALLS
from admission.engine.settings import Settings

_check_parameters_in_cores = functools.cache(parameters.install_core)


def extend(core: Any, settings: Settings) -> None:
    """For a core that has sized its KV cache, and has yet to build its scheduler."""
    profiles = filter(None, core.model_executor.collective_rpc("admission_profile"))
    settings.profile = min(profiles, key=lambda profile: profile.headroom_bytes)
    settings.core_is_in_process = not isinstance(core, EngineCoreProc)

    _check_parameters_in_cores()
    wrap(core, "collective_rpc")(functools.partial(unseal, core))
    if not settings.core_is_in_process:
        wrap(core.input_queue, "get")(Heartbeat(core).wait_for_input)
        setattr(core, stats.SUBSCRIBE, functools.partial(stats.accept_subscriber, core))


def unseal(
    core: Any, call: Callable[..., Any], method: Any, *args: Any, **kwargs: Any
) -> Any:
    """A call to the workers can change the model, now or later from a thread."""
    if method not in HARMLESS_CALLS:
        core.scheduler.lender.trust.unseal("a client has called collective_rpc")
        core.scheduler.model_changed()
    return call(method, *args, **kwargs)

"""What the plugin adds to an engine core, beside its scheduler."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCoreProc

from admission.engine import messages, patches
from admission.engine.seal import HARMLESS_CALLS
from admission.engine.settings import Settings

logger = logging.getLogger("vllm.admission")

# A worker process spins for a second after each call, so idle readings are sparse.
READING_SECONDS = 5.0


def extend(core: Any, settings: Settings) -> None:
    """For a core that has sized its KV cache, and has yet to build its scheduler."""
    patches.check()
    profiles = filter(None, core.model_executor.collective_rpc("admission_profile"))
    settings.profile = min(profiles, key=lambda profile: profile.headroom_bytes)
    settings.core_is_in_process = not isinstance(core, EngineCoreProc)
    patches.wrap(core, "collective_rpc")(functools.partial(_unseal, core))
    setattr(core, messages.PULL_METRICS, _Reporter(core).report)


def _unseal(
    core: Any, call: Callable[..., Any], method: Any, *args: Any, **kwargs: Any
) -> Any:
    """A call to the workers can change the model, now or later from a thread."""
    if method not in HARMLESS_CALLS:
        core.scheduler.lender.trust.unseal("a client has called collective_rpc")
        core.scheduler.model_changed()
    return call(method, *args, **kwargs)


class _Reporter:
    """Each call also brings an idle engine's policy and headroom up to date."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._read_at = time.monotonic()

    def report(self) -> messages.PulledMetrics:
        core = self._core
        if time.monotonic() - self._read_at >= READING_SECONDS and self._may_read():
            self._read_headroom()
            self._read_at = time.monotonic()
        core.scheduler.tick()
        index = core.vllm_config.parallel_config.data_parallel_index
        return getattr(core, "engine_index", index), core.scheduler.tally.drain()

    def _may_read(self) -> bool:
        core = self._core
        if not isinstance(core, EngineCoreProc) or core.has_work():
            return False
        # Asleep, the card is empty; paused, its weights may be changing.
        return core.checkpoint_state()[0].is_restored and not core.is_sleeping()

    def _read_headroom(self) -> None:
        call = self._core.model_executor.collective_rpc
        try:
            readings = call("admission_headroom", timeout=READING_SECONDS)
        except Exception as error:  # vLLM learns of a dead worker by itself
            logger.warning("vllm-admission: no idle headroom reading: %s", error)
        else:
            if sampling_ranks := [free for free in readings if free is not None]:
                self._core.scheduler.note_headroom(min(sampling_ranks))

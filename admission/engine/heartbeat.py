"""Keeps an idle engine's policy, headroom reading and metrics current.

An idle core blocks on its input queue. That wait is cut into beats, on the
core's own thread, and still returns only with a real input. The busy loop
therefore never turns for a beat, and no data-parallel wave starts.
"""

import logging
import queue
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import DPEngineCoreProc, EngineCoreProc

from admission.engine.reporter import Reporter, reporter_of
from admission.engine.seams import wrap

logger = logging.getLogger("vllm.admission")

SEAMS = (
    "vllm.v1.engine.core:DPEngineCoreProc.run_busy_loop",
    "vllm.v1.engine.core:EngineCore.checkpoint_state",
    "vllm.v1.engine.core:EngineCore.is_sleeping",
    "vllm.v1.engine.core:EngineCoreProc._process_input_queue",
    "vllm.v1.engine.core:EngineCoreProc.is_running",
    "vllm.v1.engine.core:EngineCoreProc.run_busy_loop",
)

BEAT_SECONDS = 1.0
# A worker process spins for a second after each call, so readings are sparser.
READING_SECONDS = 5.0
READING_TIMEOUT_SECONDS = 5.0


class Heartbeat:
    def __init__(self, core: Any, reporter: Reporter) -> None:
        self._core = core
        self._reporter = reporter
        now = time.monotonic()
        self._next_beat = now + BEAT_SECONDS
        self._next_reading = now + READING_SECONDS
        self._reading_failed = False

    def wait_for_input(
        self, get: Callable[..., Any], block: bool = True, timeout: float | None = None
    ) -> Any:
        """`Queue.get`, beating for as long as it blocks."""
        if not block or timeout is not None:
            return get(block, timeout)
        while True:
            # By the clock, so that a trickle of health checks cannot put it off.
            if time.monotonic() >= self._next_beat:
                self._beat()
                self._next_beat = time.monotonic() + BEAT_SECONDS
            try:
                return get(True, max(self._next_beat - time.monotonic(), 0))
            except queue.Empty:
                continue

    def _beat(self) -> None:
        core = self._core
        checkpoint_state, _ = core.checkpoint_state()
        if not core.is_running() or not checkpoint_state.is_restored:
            return
        # Asleep, the card is empty; paused, its weights may be changing.
        if time.monotonic() >= self._next_reading and not core.is_sleeping():
            self._read_headroom()
            self._next_reading = time.monotonic() + READING_SECONDS
        self._reporter.report()

    def _read_headroom(self) -> None:
        try:
            readings = self._core.model_executor.collective_rpc(
                "admission_headroom", timeout=READING_TIMEOUT_SECONDS
            )
        except Exception as error:
            # vLLM learns of a dead worker by itself, through the input queue.
            if not self._reading_failed and self._core.is_running():
                logger.warning("vllm-admission: no idle headroom reading: %s", error)
            self._reading_failed = True
            return
        self._reading_failed = False
        if sampling_ranks := [free for free in readings if free is not None]:
            self._core.scheduler.note_headroom(min(sampling_ranks))


def install() -> None:
    def beat_while_idle(run_busy_loop: Callable[..., None], core: Any) -> None:
        if reporter := reporter_of(core):
            wrap(core.input_queue, "get")(Heartbeat(core, reporter).wait_for_input)
        run_busy_loop(core)

    wrap(EngineCoreProc, "run_busy_loop")(beat_while_idle)
    wrap(DPEngineCoreProc, "run_busy_loop")(beat_while_idle)

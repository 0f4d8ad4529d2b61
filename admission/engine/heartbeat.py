"""Keeps an idle engine's policy, headroom reading and metrics current.

An idle engine core blocks on its input queue. We wake that wait at intervals, on
the core's own thread, but return from it only with a real input. vLLM's loop
therefore never takes an extra turn, which would wake other data-parallel engines.
"""

import logging
import queue
import time
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("vllm.admission")

# Half the reports' interval, so that a lone request never finds one due.
BEAT_SECONDS = 0.5
# A worker process spins for a second after each call, so readings are sparser.
READING_SECONDS = 5.0
READING_TIMEOUT_SECONDS = 5.0


class Heartbeat:
    def __init__(self, core: Any) -> None:
        self._core = core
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
        core.scheduler.reporter.report()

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

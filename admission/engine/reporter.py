"""The engine core's end of the metrics: it drains the scheduler's tally."""

import logging
import time
from collections.abc import Callable
from typing import Any

from vllm import envs

from admission.engine.settings import settings_of
from admission.metrics.tally import Update
from admission.metrics.traffic_log import TrafficLog

logger = logging.getLogger("vllm.admission")

REPORT_INTERVAL_SECONDS = 0.5


class Reporter:
    """Hands the scheduler's tally to `send`, and writes the periodic log line.

    Until a front end subscribes there is no `send` and updates are dropped, so
    that they cannot pile up behind one that never will, such as the Rust one.
    """

    def __init__(self, scheduler: Any, engine: int, log_traffic: bool) -> None:
        self.engine = engine
        self.send: Callable[[list[Update]], None] | None = None
        self._scheduler = scheduler
        self._reported_at = time.monotonic()
        self._log_traffic = log_traffic
        self._traffic = TrafficLog(envs.VLLM_LOG_STATS_INTERVAL, self._reported_at)
        self._last_reload_ok = True

    def after_step(self, has_outputs: bool) -> None:
        # The last answer of a burst leaves after its counts, so that a client
        # that then reads the metrics finds itself in them.
        is_last = has_outputs and not self._scheduler.has_unfinished_requests()
        if is_last or time.monotonic() - self._reported_at >= REPORT_INTERVAL_SECONDS:
            self.report()

    def report(self) -> None:
        self._reported_at = time.monotonic()
        self._scheduler.tick()
        updates = self._scheduler.tally.drain()
        for name, labels, _ in updates:
            if name == "policy_reloads":
                self._last_reload_ok = labels == ("ok",)
        updates.append(
            ("policy_last_reload_successful", (), [float(self._last_reload_ok)])
        )
        if self.send is not None:
            self.send(updates)
        if self._log_traffic:
            self._traffic.note(updates)
            if line := self._traffic.line(self._reported_at):
                logger.info("Engine %03d: vllm-admission: %s", self.engine, line)


def reporter_of(core: Any) -> Reporter | None:
    """An `EngineCore`'s reporter, or None if it has the plugin off."""
    try:
        return core.admission_reporter
    except AttributeError:
        core.admission_reporter = None
        if settings_of(core.vllm_config) is not None:
            # A core in the caller's process has no index of its own.
            default = core.vllm_config.parallel_config.data_parallel_index
            engine = getattr(core, "engine_index", default)
            core.admission_reporter = Reporter(
                core.scheduler, engine, log_traffic=core.collect_stats
            )
        return core.admission_reporter

"""Drains an engine's tally into the log line, and towards its front end."""

import logging
import time
from collections.abc import Callable

from admission.metrics.tally import Tally, Update
from admission.metrics.traffic_log import TrafficLog

logger = logging.getLogger("vllm.admission")

REPORT_INTERVAL_SECONDS = 1.0


class Reporter:
    """Until a front end subscribes there is no `send`, and updates are dropped.

    So they cannot pile up behind one that never will, such as vLLM's Rust front end.
    """

    def __init__(
        self,
        tally: Tally,
        refresh_gauges: Callable[[], None],
        engine: int,
        log_seconds: float | None,
    ) -> None:
        self.send: Callable[[list[Update]], None] | None = None
        self._tally = tally
        self._refresh_gauges = refresh_gauges
        self._engine = engine
        self._reported_at = time.monotonic()
        self._traffic = log_seconds and TrafficLog(log_seconds, self._reported_at)
        self._last_reload_ok = True
        self._has_news = False

    def after_step(self, was_plain: bool, is_last: bool) -> None:
        # After scoring, counts leave ahead of the last answer, so that a client that
        # then reads the metrics finds itself in them. Plain traffic is spared that.
        self._has_news |= not was_plain
        is_due = time.monotonic() - self._reported_at >= REPORT_INTERVAL_SECONDS
        if is_due or (is_last and self._has_news):
            self.report()

    def report(self) -> None:
        self._reported_at, self._has_news = time.monotonic(), False
        self._refresh_gauges()
        updates = self._tally.drain()
        for name, labels, _ in updates:
            if name == "policy_reloads":
                self._last_reload_ok = labels == ("ok",)
        updates.append(
            ("policy_last_reload_successful", (), [float(self._last_reload_ok)])
        )
        if self.send is not None:
            self.send(updates)
        if self._traffic:
            self._traffic.note(updates)
            if line := self._traffic.line(self._reported_at):
                logger.info("Engine %03d: vllm-admission: %s", self._engine, line)

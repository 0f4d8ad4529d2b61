"""Pulls the engines' tallies into the Prometheus metrics of this process.

Unlike `SchedulerStats`, a utility call is answered by an engine that is idle or has
its stats off. Whichever API server asks gets the news, and Prometheus's
multiprocess mode joins the servers.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry
from vllm.v1.engine.core_client import InprocClient

from admission.engine.messages import PULL_METRICS
from admission.metrics.series import Metrics
from admission.metrics.tally import Tally

PULL_SECONDS = 1.0
# An engine answers between steps. A scrape does not wait for a longer one.
SCRAPE_WAIT_SECONDS = 1.0
# An engine that has been scaled away never answers.
_GIVE_UP_SECONDS = 60.0

_published: list[CollectorRegistry] = []


class Exporter:
    def __init__(self, client: Any, vllm_config: Any) -> None:
        self.tally = Tally()
        self._client = client
        self._first_engine = vllm_config.parallel_config.data_parallel_index
        registry = CollectorRegistry(auto_describe=True)
        self.metrics = Metrics(registry, vllm_config.model_config.served_model_name)
        # As with vLLM's own metrics, /metrics shows the process's newest engine.
        if _published:
            REGISTRY.unregister(_published.pop())
        REGISTRY.register(registry)
        _published.append(registry)
        self._timer: asyncio.TimerHandle | None = None
        self._pulling: asyncio.Task[None] | None = None
        self._pulled_at = 0.0

    def export(self) -> None:
        """Drain the front end's own tally, under the first engine that it serves."""
        self.metrics.record(self._first_engine, self.tally.drain())

    def pull_offline(self) -> None:
        if isinstance(self._client, InprocClient):
            self.metrics.record(*getattr(self._client.engine_core, PULL_METRICS)())
        else:
            self.metrics.record(*self._client.call_utility(PULL_METRICS))

    async def pull(self) -> None:
        await asyncio.wait([self._start_pull()], timeout=SCRAPE_WAIT_SECONDS)

    def keep_pulling(self) -> None:
        """It has no effect outside an event loop, nor once it has had one."""
        if self._timer is None:
            with suppress(RuntimeError):
                self._pull_and_repeat(asyncio.get_running_loop())

    def _pull_and_repeat(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._client.resources.engine_dead:
            self._start_pull()
            self._timer = loop.call_later(PULL_SECONDS, self._pull_and_repeat, loop)

    def _start_pull(self) -> asyncio.Task[None]:
        self.export()  # generations grow at every step, which is too often for this
        is_lost = time.monotonic() - self._pulled_at > _GIVE_UP_SECONDS
        if self._pulling is None or self._pulling.done() or is_lost:
            self._pulling = asyncio.create_task(self._pull_all())
            self._pulled_at = time.monotonic()
        return self._pulling

    async def _pull_all(self) -> None:
        try:
            answers = await self._client.call_utility_all_async(PULL_METRICS)
        except Exception:
            return  # the engine is ending, or has logged the cause
        for engine, updates in answers:
            self.metrics.record(engine, updates)

"""The host gate in a front end, and each call's ticket for it."""

import asyncio
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.outputs import RequestError

from admission import headroom
from admission.controller.host_gate import HostGate
from admission.controller.refusals import Refusal
from admission.engine.messages import request_error
from admission.metrics.tally import Tally
from admission.policy import Policy
from admission.policy.source import PolicySource

_REVIEW_SECONDS = 0.1


class Gate(HostGate):
    """Follows the policy file and the clock, and exports what it counts."""

    def __init__(
        self,
        vllm_config: Any,
        policy_source: PolicySource,
        tally: Tally,
        export: Callable[[], None],
        renderer: Any,
    ) -> None:
        servers = vllm_config.parallel_config._api_process_count
        policy = policy_source.policy
        super().__init__(policy, headroom.free_host_bytes, tally, servers)
        self.vllm_config = vllm_config
        # A copy, since a poll would take the reload from an in-process scheduler.
        self.policy_source = copy.copy(policy_source)
        self.export = export
        # Rendering marks items as sent, and later requests would leave them out.
        self.forget_media = renderer.queue_mm_cache_invalidations
        self._reviewer: asyncio.Task[None] | None = None

    def follow_policy(self) -> Policy:
        self.policy_source.poll(time.monotonic())
        self.policy = self.policy_source.policy
        return self.policy

    def count_bad_parameter(self) -> None:
        self._count("refuse")
        self._tally.count("refusals", "parameter", self.policy.mode)
        self.export()

    def keep_reviewing(self) -> None:
        if self._reviewer is None or self._reviewer.done():
            self._reviewer = asyncio.create_task(self._review_while_any_wait())

    async def _review_while_any_wait(self) -> None:
        while self.waiting:
            await asyncio.sleep(_REVIEW_SECONDS)
            self.follow_policy()
            self.review(time.monotonic())
            self.export()


@dataclass(eq=False)
class Ticket:
    """One call's results are in host memory together, so they share one."""

    gate: Gate
    needed_bytes: int = 0
    priority: int = 0
    disconnect: Callable[[], None] = lambda: None
    # Hashes of the multimodal items that the engine has yet to see.
    media: list[str] = field(default_factory=list)
    # The most that one request takes for a moment beyond what it keeps.
    passing_bytes: int = 0
    arrived_at: float = 0.0
    sending_since: float | None = None
    refusal: Refusal | None = None

    _has_entered: bool = False
    _wait_over: asyncio.Event | None = None

    def check_alone(self) -> None:
        """Raise if an offline batch's results cannot fit the machine."""
        self.gate.check_alone(self, time.monotonic())
        if self.refusal:
            self.gate.export()
        self.raise_if_refused()

    def charge(self) -> RequestError | None:
        """Tell the gate what the call needs now. Only the first time may queue it."""
        gate, now = self.gate, time.monotonic()
        if gate.holds(self):
            gate.grow(self, now)
        elif not self._has_entered:
            self._has_entered = True
            gate.enter(self, now)
            if self.refusal is None and not gate.holds(self):
                self._wait_over = asyncio.Event()
        return self._error

    async def wait(self) -> None:
        """Return once the call holds its bytes, or raise its refusal."""
        self.gate.follow_policy()
        if self.charge() or self._wait_over:
            self.gate.forget_media(self.media)
            self.media = []
        self.gate.export()
        if self._wait_over:
            self.gate.keep_reviewing()
            await self._wait_over.wait()
        self.raise_if_refused()

    def raise_if_refused(self) -> None:
        if error := self._error:
            raise error.to_exception()

    def wake(self) -> None:
        assert self._wait_over is not None
        self._wait_over.set()
        self._wait_over = None

    def close(self) -> None:
        self._has_entered = True  # so that it never does
        self.gate.leave(self, time.monotonic())
        self.gate.export()

    @property
    def _error(self) -> RequestError | None:
        if self.refusal is None or self.gate.policy.mode != "enforce":
            return None
        return request_error(self.refusal)

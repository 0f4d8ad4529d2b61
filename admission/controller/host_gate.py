"""Which calls may have results in host memory, and in what order."""

import bisect
import logging
import math
from collections.abc import Callable
from typing import Literal, Protocol

from admission.controller.refusals import Refusal, result_too_large
from admission.metrics.tally import Tally
from admission.policy import Policy
from admission.policy.sizes import format_size

logger = logging.getLogger("vllm.admission")

AUTO_SHARE = 0.25
# A client that reads nothing for this long loses its place to calls that need it.
STALL_SECONDS = 10.0
# Keeps the work of one release constant. `review` reaches the other waiters.
MAX_WAITERS_SCANNED = 128
_READING_SECONDS = 1.0


class Call(Protocol):
    """What the gate knows of a call."""

    needed_bytes: int
    priority: int
    arrived_at: float
    # Since when a piece of its response has waited for the client, if one does.
    sending_since: float | None
    refusal: Refusal | None

    def wake(self) -> None: ...

    def disconnect(self) -> None: ...


class HostGate:
    """Lets whole calls in while their results fit in host memory.

    A call that fits is let in at once, whoever is waiting. It never waits while
    it holds bytes, so calls cannot deadlock. Room that comes free is offered by
    priority (lowest first), then by age.

    The largest call in flight is not counted against an `auto` budget, so small
    calls and a large one never keep each other out. A budget that the operator set
    is strict: there, a call can wait for as long as smaller ones keep coming.

    In observe mode every call is let in at once, and the rest is only counted.
    """

    def __init__(
        self,
        policy: Policy,
        read_free_bytes: Callable[[], int],
        tally: Tally,
        servers: int = 1,
    ) -> None:
        self.policy = policy
        self.held_bytes = 0
        self.waiting: list[Call] = []
        self._held: dict[Call, int] = {}
        self._read_free_bytes = read_free_bytes
        # The memory that calls could fill, what they have filled included.
        self._machine_bytes = 0
        self._read_at = -math.inf
        self._tally = tally
        self._servers = servers

    def holds(self, call: Call) -> bool:
        return call in self._held

    def enter(self, call: Call, now: float) -> None:
        """Let in, queue or refuse a new call."""
        call.arrived_at = now
        self._read_machine(now)
        enforcing = self.policy.mode == "enforce"
        if self._refuse_if_above(call, self._limit_bytes) and enforcing:
            return
        fits = self._fits(call, self.held_bytes, self._largest_bytes())
        if not fits and call.refusal is None:
            self._count("defer")
        if fits or not enforcing:
            self._hold(call)
        else:
            bisect.insort(self.waiting, call, key=lambda c: (c.priority, c.arrived_at))
            self._tally.set("waiting_calls", len(self.waiting))

    def grow(self, call: Call, now: float) -> None:
        """Follow a running call's `needed_bytes`. It may be refused, never queued."""
        extra_bytes = call.needed_bytes - self._held[call]
        self._read_machine(now)
        if call.refusal or self._refuse_if_above(call, self._limit_bytes):
            return
        if not extra_bytes or self.held_bytes + extra_bytes <= self._machine_bytes:
            self._hold(call)
            return
        self._refuse_for_now(call, "host_memory", self._machine_bytes)
        if self.policy.mode == "enforce":
            for stalled in self._stalled(now):
                self._disconnect(stalled)

    def check_alone(self, call: Call, now: float) -> None:
        """For an offline batch, which has the machine to itself and holds nothing."""
        self._read_machine(now)
        if call.refusal is None:
            self._refuse_if_above(call, self._machine_bytes)

    def leave(self, call: Call, now: float) -> None:
        """Free whatever a call holds or waits for."""
        if self.holds(call):
            self.held_bytes -= self._held.pop(call)
            self._tally.set("host_bytes", self.held_bytes)
            self._let_in(self.waiting[:MAX_WAITERS_SCANNED], now)
        elif call in self.waiting:
            self._end_wait(call, now)

    def review(self, now: float) -> None:
        """Apply the clock and the current policy to the calls that wait."""
        self._read_machine(now)
        self._let_in(list(self.waiting), now)
        max_wait = self.policy.queue.max_wait
        for call in list(self.waiting):
            if max_wait is not None and now - call.arrived_at >= max_wait:
                self._refuse_for_now(call, "wait_limit", self._share_bytes)
            if call.refusal or self._refuse_if_above(call, self._limit_bytes):
                self._end_wait(call, now)

        # One at a time, and only if their room would let some call in.
        if stalled := self._stalled(now):
            live = [size for call, size in self._held.items() if call not in stalled]
            room = sum(live), max(live, default=0)
            if any(self._fits(call, *room) for call in self.waiting):
                self._disconnect(max(stalled, key=self._held.__getitem__))

    def _read_machine(self, now: float) -> None:
        if now - self._read_at < _READING_SECONDS:
            return
        # Calls may have allocated anything from none to all of what they hold.
        least = self._read_free_bytes()
        most = least + self.held_bytes
        self._machine_bytes = min(max(self._machine_bytes, least), most)
        self._read_at = now

    @property
    def _limit_bytes(self) -> int:
        """The most that one call may take."""
        budget = self.policy.memory.host_budget
        return (
            self._machine_bytes if budget is None else min(budget, self._machine_bytes)
        )

    @property
    def _share_bytes(self) -> int:
        """This server's part of the budget."""
        auto = self.policy.memory.host_budget is None
        return int(self._limit_bytes * (AUTO_SHARE if auto else 1)) // self._servers

    def _largest_bytes(self) -> int:
        return max(self._held.values(), default=0)

    def _fits(self, call: Call, held_bytes: int, largest_bytes: int) -> bool:
        total_bytes = held_bytes + call.needed_bytes
        if total_bytes > self._limit_bytes:
            return False
        largest_bytes = max(largest_bytes, call.needed_bytes)
        # With several servers, a call may fit a set budget but no server's part.
        if self.policy.memory.host_budget is None or largest_bytes > self._share_bytes:
            total_bytes -= largest_bytes
        return total_bytes <= self._share_bytes

    def _let_in(self, waiters: list[Call], now: float) -> None:
        largest_bytes = self._largest_bytes() if waiters else 0
        for call in waiters:
            if self._fits(call, self.held_bytes, largest_bytes):
                largest_bytes = max(largest_bytes, call.needed_bytes)
                self._hold(call)
                self._end_wait(call, now)

    def _hold(self, call: Call) -> None:
        self.held_bytes += call.needed_bytes - self._held.get(call, 0)
        self._held[call] = call.needed_bytes
        self._tally.set("host_bytes", self.held_bytes)

    def _end_wait(self, call: Call, now: float) -> None:
        self.waiting.remove(call)
        self._tally.set("waiting_calls", len(self.waiting))
        self._tally.observe("defer_seconds", now - call.arrived_at)
        call.wake()

    def _stalled(self, now: float) -> set[Call]:
        return {
            call
            for call in self._held
            if call.sending_since is not None
            and now - call.sending_since >= STALL_SECONDS
        }

    def _disconnect(self, call: Call) -> None:
        logger.warning(
            "vllm-admission: disconnecting a client that has read nothing for %g s; "
            "other calls need the %s of host memory that its answer holds",
            STALL_SECONDS,
            format_size(self._held[call]),
        )
        call.sending_since = None
        call.disconnect()

    def _refuse_if_above(self, call: Call, limit_bytes: int) -> bool:
        if call.needed_bytes <= limit_bytes:
            return False
        refusal = result_too_large(call.needed_bytes, limit_bytes)
        if limit_bytes < self._machine_bytes:
            advice = ", or raise memory.host_budget in the policy"
            refusal = refusal._replace(message=refusal.message + advice)
        self._refuse(call, refusal)
        return True

    def _refuse_for_now(
        self, call: Call, reason: Literal["host_memory", "wait_limit"], room_bytes: int
    ) -> None:
        others_bytes = self.held_bytes - self._held.get(call, 0)
        message = (
            f"this call's logprobs need {format_size(call.needed_bytes)} of host "
            f"memory, and other calls hold {format_size(others_bytes)} of the "
            f"{format_size(room_bytes)} there is: retry later"
        )
        if reason == "wait_limit":
            message += ", or raise queue.max_wait or memory.host_budget in the policy"
        self._refuse(call, Refusal(reason, message, retryable=True))

    def _refuse(self, call: Call, refusal: Refusal) -> None:
        call.refusal = refusal
        self._count("refuse")
        self._tally.count("refusals", refusal.reason, self.policy.mode)

    def _count(self, action: str) -> None:
        self._tally.count("decisions", action, self.policy.mode)

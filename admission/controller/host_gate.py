"""Which calls may have results in host memory, and in what order."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from admission.controller.refusals import Refusal
from admission.metrics.tally import Tally
from admission.policy import Policy
from admission.policy.sizes import format_size

AUTO_SHARE = 0.25
# For this long a waiting call lets anything that fits go past it.
PATIENCE_SECONDS = 5.0
# Keeps the work of one release constant, however long the queue.
MAX_WAITERS_SCANNED = 128

_ASK_FOR_LESS = "Ask for fewer logprobs, tokens or choices, or fewer prompts a call"


@dataclass(eq=False)
class Booking:
    """One call's claim on the gate."""

    # What its results are sure to take, and what to set aside for them. The two
    # differ because nobody knows where a generation will stop.
    needed_bytes: int = 0
    expected_bytes: int = 0
    priority: int = 0
    # Called when a wait ends, whichever way.
    wake: Callable[[], None] = lambda: None
    refusal: Refusal | None = None
    arrived_at: float = field(default=0.0, init=False)


class HostGate:
    """Admits whole calls while their results fit the host budget.

    A call takes all its bytes at once and never waits while it holds any, so
    calls cannot deadlock. Waiters go by priority (lowest first), then by age.
    Others pass the first of them freely for `PATIENCE_SECONDS`, and after that
    only into room that it will not need, so only a higher priority can keep it
    waiting for good. A call above this server's share of the budget runs alone.

    In observe mode every call is admitted at once, and the rest is only counted.
    """

    def __init__(
        self, policy: Policy, free_bytes: int, tally: Tally, servers: int = 1
    ) -> None:
        self.policy = policy
        self.held_bytes = 0
        self.waiting: list[Booking] = []
        self._held: dict[Booking, int] = {}
        self._free_bytes = free_bytes
        self._tally = tally
        self._servers = servers

    def enter(self, booking: Booking, now: float) -> None:
        """Admit, queue or refuse a new call."""
        booking.arrived_at = now
        if self._refuse_if_too_large(booking) and self._enforcing:
            return
        if not self._enforcing:
            if booking.refusal is None and not self._fits(booking, self.held_bytes):
                self._count("defer")
            self._hold(booking, self._claim_bytes(booking))
            return
        bisect.insort(self.waiting, booking, key=_order)
        self._admit_waiters(now, newcomer=booking)
        if not self.holds(booking):
            self._count("defer")

    def grow(self, booking: Booking) -> None:
        """Follow an admitted call's `needed_bytes`. It may be refused, never queued."""
        extra_bytes = booking.needed_bytes - self._held[booking]
        booking.expected_bytes = 0  # from here on, only what it does take counts
        if booking.refusal or extra_bytes <= 0 or self._refuse_if_too_large(booking):
            return
        if self.held_bytes + extra_bytes > self._free_bytes:
            self._refuse_for_now(booking, "host_memory", self._free_bytes)
        else:
            self._hold(booking, booking.needed_bytes)

    def leave(self, booking: Booking, now: float) -> None:
        """Free whatever a call holds or waits for."""
        if self.holds(booking):
            self.held_bytes -= self._held.pop(booking)
            self._tally.set("host_bytes", self.held_bytes)
        elif booking in self.waiting:
            self._end_wait(booking, now)
        self._admit_waiters(now)

    def review(self, now: float) -> None:
        """Apply the clock and the current policy to the calls that wait."""
        max_wait = self.policy.queue.max_wait
        self._admit_waiters(now)
        for booking in list(self.waiting):
            if max_wait is not None and now - booking.arrived_at >= max_wait:
                self._refuse_for_now(booking, "wait_limit", self._share_bytes)
            if booking.refusal or self._refuse_if_too_large(booking):
                self._end_wait(booking, now)
        self._admit_waiters(now)

    def holds(self, booking: Booking) -> bool:
        return booking in self._held

    @property
    def _enforcing(self) -> bool:
        return self.policy.mode == "enforce"

    @property
    def _limit_bytes(self) -> int:
        """The most that one call may take."""
        budget = self.policy.memory.host_budget
        return self._free_bytes if budget is None else min(budget, self._free_bytes)

    @property
    def _share_bytes(self) -> int:
        """The most that this server's calls may take side by side."""
        auto = self.policy.memory.host_budget is None
        return int(self._limit_bytes * (AUTO_SHARE if auto else 1)) // self._servers

    def _claim_bytes(self, booking: Booking) -> int:
        return max(booking.needed_bytes, min(booking.expected_bytes, self._limit_bytes))

    def _fits(self, booking: Booking, beside_bytes: int) -> bool:
        total_bytes = beside_bytes + self._claim_bytes(booking)
        return beside_bytes == 0 or total_bytes <= self._share_bytes

    def _admit_waiters(self, now: float, newcomer: Booking | None = None) -> None:
        first = None
        for booking in list(itertools.islice(self.waiting, MAX_WAITERS_SCANNED)):
            if not self._fits(booking, self.held_bytes):
                first = first or booking
            elif first is None or self._may_pass(booking, first, now):
                self._hold(booking, self._claim_bytes(booking))
                if booking is newcomer:
                    self.waiting.remove(booking)
                else:
                    self._end_wait(booking, now)

    def _may_pass(self, booking: Booking, first: Booking, now: float) -> bool:
        patient = now - first.arrived_at < PATIENCE_SECONDS
        if patient and booking.priority == first.priority:
            return True
        passed_bytes = sum(
            size for other, size in self._held.items() if _order(other) >= _order(first)
        )
        return self._fits(first, passed_bytes + self._claim_bytes(booking))

    def _hold(self, booking: Booking, size_bytes: int) -> None:
        self.held_bytes += size_bytes - self._held.get(booking, 0)
        self._held[booking] = size_bytes
        self._tally.set("host_bytes", self.held_bytes)

    def _end_wait(self, booking: Booking, now: float) -> None:
        self.waiting.remove(booking)
        self._tally.observe("defer_seconds", now - booking.arrived_at)
        booking.wake()

    def _refuse_if_too_large(self, booking: Booking) -> bool:
        budgeted = self._limit_bytes < self._free_bytes
        # A budget that the operator set is a promise, so it takes no chances.
        size_bytes = max(booking.needed_bytes, booking.expected_bytes * budgeted)
        if size_bytes <= self._limit_bytes:
            return False
        message = (
            f"{_shortfall(size_bytes, self._limit_bytes)}. {_ASK_FOR_LESS}"
            f"{', or raise memory.host_budget' if budgeted else ''}."
        )
        self._refuse(booking, Refusal("host_memory", message, retryable=False))
        return True

    def _refuse_for_now(
        self,
        booking: Booking,
        reason: Literal["host_memory", "wait_limit"],
        room_bytes: int,
    ) -> None:
        others_bytes = self.held_bytes - self._held.get(booking, 0)
        advice = "Retry later"
        if reason == "wait_limit":
            advice += ", or raise queue.max_wait or memory.host_budget"
        left_bytes = max(room_bytes - others_bytes, 0)
        shortfall = _shortfall(self._claim_bytes(booking), left_bytes)
        message = f"{shortfall} beside other calls. {advice}."
        self._refuse(booking, Refusal(reason, message, retryable=True))

    def _refuse(self, booking: Booking, refusal: Refusal) -> None:
        booking.refusal = refusal
        self._count("refuse")
        self._tally.count("refusals", refusal.reason, self.policy.mode)

    def _count(self, action: str) -> None:
        self._tally.count("decisions", action, self.policy.mode)


def _order(booking: Booking) -> tuple[int, float]:
    return booking.priority, booking.arrived_at


def _shortfall(needed_bytes: int, available_bytes: int) -> str:
    return (
        f"this call's logprobs need {format_size(needed_bytes)} of host memory "
        f"({needed_bytes} bytes), and {format_size(available_bytes)} "
        f"({available_bytes} bytes) is available"
    )

"""How many bytes a step may use, learnt from the workers' reports."""

import math

from admission.controller.plan import StepReport
from admission.policy import Memory

# The floor workspace: what a worker holds for scoring, beside vLLM's profiled peak.
RESERVE_BYTES = {"cpu": 8 << 20, "cuda": 32 << 20}
# Peaks are not exact: allocators round up, and other threads allocate too.
MEASUREMENT_SLACK_BYTES = 4 << 20
# A larger error ends in a failed allocation, and the ceiling deals with that.
MAX_CORRECTION = 2.0
CORRECTION_DECAY = 0.98
REGROWTH = 1.5
MIN_REGROWTH_BYTES = 64 << 10
_DEFAULT_SHARE = Memory().headroom_share


def is_underestimate(report: StepReport) -> bool:
    return report.measured_bytes > report.estimated_bytes + MEASUREMENT_SLACK_BYTES


class Budget:
    """Until the first reading, only the policy's cap applies.

    `headroom_bytes` is what a worker could allocate beside the floor workspace,
    `reserve_bytes`. Scoring keeps within `allowed_bytes` of it, which the worker holds.
    """

    def __init__(
        self,
        headroom_bytes: float = math.inf,
        reserve_bytes: int = 0,
        allowed_bytes: float = math.inf,
    ) -> None:
        self.headroom_bytes = headroom_bytes
        self._allowed_bytes = allowed_bytes
        self._reserve_bytes = self._floor_bytes = reserve_bytes
        self._startup_bytes = headroom_bytes + reserve_bytes
        # How far measured peaks have lately been above their estimates.
        self._correction = 1.0
        # Set by a failed allocation, and raised again as steps succeed.
        self._ceiling_bytes = math.inf

    @property
    def is_recovering(self) -> bool:
        return self._ceiling_bytes != math.inf

    def step_bytes(self, memory: Memory) -> float:
        return min(self._steady_bytes(memory), self._ceiling_bytes)

    def plain_bytes(self, memory: Memory) -> float:
        """What vLLM's own sampler may take untouched: all there is, as in stock.

        An operator who lowered the share, or set a cap, meant it for the sampler too.
        """
        if memory.headroom_share < _DEFAULT_SHARE:
            return self.step_bytes(memory)
        room = self.headroom_bytes + self._floor_bytes
        return min(room, memory.budget or math.inf, self._ceiling_bytes)

    def capacity_bytes(self, memory: Memory) -> float:
        """What a request could have if it were alone, judged as at start-up."""
        return min(self._startup_bytes, memory.budget or math.inf)

    def learn(self, report: StepReport, memory: Memory) -> None:
        # A headroom below 0 means that part of the floor workspace is gone too.
        self.headroom_bytes = max(report.headroom_bytes, 0)
        self._floor_bytes = max(self._reserve_bytes + min(report.headroom_bytes, 0), 0)
        self._correction = max(self._correction * CORRECTION_DECAY, 1.0)
        if is_underestimate(report):
            ratio = report.measured_bytes / max(report.estimated_bytes, 1)
            self._correction = min(max(self._correction, ratio), MAX_CORRECTION)

        if report.failed_allocations:
            # The step may have been far below the budget, and still too large.
            failed_bytes = report.estimated_bytes or math.inf
            self._ceiling_bytes = min(self.step_bytes(memory), failed_bytes) / 2
        elif self.is_recovering:
            grown = max(self._ceiling_bytes * REGROWTH, MIN_REGROWTH_BYTES)
            recovered = grown >= self._steady_bytes(memory)
            self._ceiling_bytes = math.inf if recovered else grown

    def _steady_bytes(self, memory: Memory) -> float:
        headroom_bytes = min(self.headroom_bytes, self._allowed_bytes)
        room = max(memory.headroom_share * headroom_bytes, self._floor_bytes)
        return min(room, memory.budget or math.inf) / self._correction

"""A worker's sampling stage: a fresh reading before, retries during, a report after."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch

from admission.controller.budget import RESERVE_BYTES
from admission.controller.plan import StepPlan, StepReport
from admission.cost.step import Shapes, chunk_sizes
from admission.engine.messages import REPORT_KEY, WorkerProfile
from admission.engine.worker.ranks import TensorParallelRanks
from admission.engine.worker.stopwatch import Stopwatch
from admission.headroom import Probe, probe_for
from admission.scoring.failures import hold, is_allocation_failure

logger = logging.getLogger("vllm.admission")

T = TypeVar("T")


class SamplingStage:
    """Every rank reaches the same decisions, from readings that they agree on."""

    def __init__(
        self,
        runner: Any,
        shapes: Shapes,
        ranks: TensorParallelRanks,
        with_reserve: bool,
    ) -> None:
        self.shapes = shapes
        self.ranks = ranks
        self.stopwatch = Stopwatch(runner.device)
        self.sent_plan: StepPlan | None = None
        # The plan that was sent, fitted to the memory that is really there.
        self.plan: StepPlan | None = None
        # Set where trying would fail inside a collective, which nothing survives.
        self.is_hopeless = False
        self.sampling_failed = False
        self._runner = runner
        self._probe: Probe | None = None
        self._headroom_bytes = 0
        self._failed_allocations = 0
        # For the steps that the scheduler sent before it heard of a failure.
        self._standing_plans: list[StepPlan] = []
        self._reserve: object = None
        self._reserve_bytes = RESERVE_BYTES.get(runner.device.type, 0) * with_reserve
        self._take_reserve()

    @property
    def is_warming_up(self) -> bool:
        return self._probe is None

    @property
    def probe(self) -> Probe:
        assert self._probe is not None, "steps with a plan come after the profile"
        return self._probe

    def profile(self) -> WorkerProfile:
        """Ends warm-up. Measuring peaks sooner would upset vLLM's KV sizing."""
        self._probe = probe_for(self._runner.device)
        headroom_bytes = max(self.ranks.least(self._free_bytes()), 0)
        return WorkerProfile(headroom_bytes, self._reserve_bytes, self.shapes)

    def idle_headroom_bytes(self) -> int:
        if (free_bytes := self._free_bytes()) > self._reserve_bytes:
            self._take_reserve()
        return max(free_bytes, 0)

    def begin(self) -> None:
        self.plan, self.is_hopeless, self.sampling_failed = None, False, False
        if self._standing_plans:
            standing = self._standing_plans.pop()
            self.sent_plan = self.sent_plan or standing
        if self.sent_plan is None:
            return
        plan = self.sent_plan
        free_bytes = self.ranks.least(self._free_bytes())
        self._headroom_bytes = max(free_bytes, 0)
        if self._reserve_bytes:  # there is none in observe mode
            plan = self._fit(plan, free_bytes)
        self.plan = plan
        self.probe.reset_peak()

    def attempt(self, work: Callable[[], T]) -> T | None:
        """The work's result, or None if an allocation failed."""
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if self.is_warming_up or not is_allocation_failure(error):
                raise
        self._reserve = None
        self._failed_allocations += 1
        return None

    def attempt_ever_smaller(
        self, work: Callable[[int], T], chunk_rows: int
    ) -> T | None:
        # The last size comes twice, since the first failure frees the reserve.
        for rows in (*chunk_sizes(chunk_rows), 1):
            if (result := self.attempt(partial(work, rows))) is not None:
                return result
        return None

    def finish(self) -> dict[Any, torch.Tensor]:
        """The tensors that report this step to the scheduler."""
        if self.plan is None or self.sent_plan is None:
            # With other ranks, a failure waits for a step in which all of them report.
            if not self._failed_allocations or self.ranks.size > 1:
                return {}
            return self._report(self.idle_headroom_bytes(), 0, 0)
        estimated_bytes = self.plan.estimated_bytes(self.shapes)
        return self._report(
            self._headroom_bytes, estimated_bytes, self.probe.peak_bytes()
        )

    def _fit(self, plan: StepPlan, free_bytes: int) -> StepPlan:
        room = plan.headroom_share * free_bytes
        floor_bytes = self._reserve_bytes + min(free_bytes, 0)
        plan = plan.shrunk_to(
            self.shapes, max(room, floor_bytes) - plan.load.result_bytes
        )
        needed_bytes = plan.estimated_bytes(self.shapes)
        if needed_bytes <= room:
            self._take_reserve()
        else:
            self._reserve = None
        if self.ranks.size > 1 and needed_bytes > free_bytes + self._reserve_bytes:
            self.is_hopeless = True
            self._failed_allocations += 1
        return plan

    def _report(
        self, headroom: int, estimated: int, peak: int
    ) -> dict[Any, torch.Tensor]:
        peak, failures = self.ranks.most(peak, self._failed_allocations)
        self._failed_allocations = 0
        if failures:
            logger.warning(
                "vllm-admission: sampling ran out of memory; taking smaller steps"
            )
        if failures and self.plan:
            # They may fail too, and ranks can tell each other only in a planned step.
            self._standing_plans = [self.plan.without_scoring()] * (
                self.shapes.steps_in_flight - 1
            )
        microseconds = int(1e6 * self.stopwatch.take_seconds())
        report = StepReport(
            headroom, estimated, peak, failures, self.sampling_failed, microseconds
        )
        return {REPORT_KEY: torch.tensor(report, dtype=torch.int64, device="cpu")}

    def _free_bytes(self) -> int:
        """Free beside the reserve: negative if it has been let go and is in use."""
        owed = self._reserve_bytes if self._reserve is None else 0
        return self.probe.free_bytes() - owed

    def _take_reserve(self) -> None:
        if self._reserve is None and self._reserve_bytes:
            with suppress(RuntimeError, MemoryError):  # a neighbour was quicker
                self._reserve = hold(self._reserve_bytes, self._runner.device)

"""A worker's sampling stage: a reading before, retries during, a report after."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from admission.controller.plan import StepPlan, StepReport
from admission.cost.step import Shapes, chunk_sizes, whole_sampler_bytes
from admission.engine.worker.memory import WorkerMemory
from admission.engine.worker.ranks import TensorParallelRanks
from admission.engine.worker.stopwatch import Stopwatch
from admission.scoring.failures import is_allocation_failure

logger = logging.getLogger("vllm.admission")


# Of the steps that fit in the floor workspace, one in this many takes a reading.
READING_INTERVAL_STEPS = 64


class SamplingStage:
    """Every rank reaches the same decisions, from readings that they agree on.

    They confer as a planned step begins, and as it finishes. A step with no plan
    costs nothing here unless one of its allocations fails.
    """

    def __init__(
        self,
        shapes: Shapes,
        memory: WorkerMemory,
        ranks: TensorParallelRanks,
        stopwatch: Stopwatch,
        may_tile: Callable[[], bool],
    ) -> None:
        self.shapes = shapes
        self.ranks = ranks
        self.stopwatch = stopwatch
        # While vLLM sizes the KV cache, a failed allocation is for vLLM to see.
        self.is_warming_up = True
        self.sent_plan: StepPlan | None = None
        # The plan that was sent, fitted to the memory that is really there.
        self.plan: StepPlan | None = None
        # Some rank has no room for the step, and would fail inside a collective,
        # where the others could not be told.
        self.must_skip = False
        self.sampling_failed = False
        # Whether this step's head is a plain matmul, on every rank.
        self.is_tiled = shapes.head.tiled
        # The jobs for which some rank had no memory. The others must drop them too.
        self.lost_jobs: set[int] = set()
        self._may_tile = may_tile
        self._memory = memory
        self._headroom_bytes = 0  # as the ranks last agreed
        self._steps_until_reading = 0
        self._is_measured = False
        self._estimated_bytes = 0
        self._failed_allocations = 0
        # For the steps that the scheduler sent before it heard of a failure.
        self._fallback_plans: list[StepPlan] = []

    def expire_reading(self) -> None:
        """Make the next planned step take a reading. Call it on every rank."""
        self._steps_until_reading = 0

    def begin(self) -> None:
        plan = self.sent_plan
        if self._fallback_plans:
            fallback = self._fallback_plans.pop()
            plan = plan or fallback
        self.plan, self.must_skip, self.sampling_failed = plan, False, False
        if plan is None:
            return
        self._estimated_bytes = plan.estimated_bytes(self.shapes)
        self._is_measured = self._needs_reading(plan)
        self.lost_jobs.clear()
        reading = [self._memory.headroom_bytes()] if self._is_measured else []
        may_tile = bool(plan.jobs) and self._may_tile()
        is_tiled, *reading = self.ranks.least_of([may_tile, *reading])
        self.is_tiled = bool(is_tiled)
        if not self._is_measured:
            self._steps_until_reading -= 1
            return
        self._steps_until_reading = READING_INTERVAL_STEPS - 1
        (self._headroom_bytes,) = reading
        if self._memory.reserve_bytes:  # observe mode has none, and fits nothing
            self._fit(plan)
        self._memory.probe.reset_peak()

    def raise_estimate(self, scoring_bytes: int) -> None:
        """Scoring will take more than the plan says, within the step's budget."""
        if self.plan is not None:
            needed_bytes = scoring_bytes + self.plan.load.result_bytes
            self._estimated_bytes = max(self._estimated_bytes, needed_bytes)

    def attempt[T](self, work: Callable[[], T]) -> T | None:
        """The work's result, or None if an allocation failed."""
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if self.is_warming_up or not is_allocation_failure(error):
                raise
            is_inside_torch = isinstance(error, torch.OutOfMemoryError | MemoryError)
        # Not sooner: the error keeps the failed work's tensors alive.
        if is_inside_torch:  # it emptied its cache before it gave up
            self._memory.restore()
        else:  # Triton, cuBLAS and NCCL cannot use what torch has cached
            self._memory.lend()
        self._failed_allocations += 1
        return None

    def attempt_ever_smaller[T](
        self, work: Callable[[int], T], chunk_rows: int
    ) -> T | None:
        for rows in chunk_sizes(chunk_rows):
            if (result := self.attempt(partial(work, rows))) is not None:
                return result
        # The last failure may have made room outside torch.
        return self.attempt(partial(work, 1))

    def finish(self) -> StepReport | None:
        if self._failed_allocations:
            self._memory.restore()
        if self.plan is not None:
            return self._finish_planned(self.plan)
        # With no collective, only the rank whose output the scheduler reads can report.
        # The others keep their count for the next planned step.
        if not self._failed_allocations or not self.ranks.is_first:
            return None
        if self.ranks.size == 1:
            self.expire_reading()
        headroom_bytes = self._memory.headroom_bytes()
        return self._report(headroom_bytes, 0, 0, self._failed_allocations)

    def _needs_reading(self, plan: StepPlan) -> bool:
        """A little scoring fits in memory that is held, whatever a reading would say.

        A plan with no scoring is sent only when memory is short.
        """
        held_bytes = min(self._memory.reserve_bytes, self._headroom_bytes // 4)
        return (
            not plan.jobs
            or not self._steps_until_reading
            or self._estimated_bytes > held_bytes
        )

    def _fit(self, sent: StepPlan) -> None:
        reserve_bytes = self._memory.reserve_bytes
        free_bytes = self._headroom_bytes + reserve_bytes
        share_bytes = sent.headroom_share * self._headroom_bytes
        room_bytes = max(share_bytes, min(reserve_bytes, free_bytes))
        if self._estimated_bytes <= room_bytes:
            return
        plan = sent.shrunk_to(self.shapes, room_bytes - sent.load.result_bytes)
        if whole_sampler_bytes(self.shapes, sent.load) <= free_bytes:
            plan = replace(plan, sampler_chunk_rows=sent.sampler_chunk_rows)
        self.plan, self._estimated_bytes = plan, plan.estimated_bytes(self.shapes)
        if self.ranks.size > 1 and self._estimated_bytes > free_bytes:
            self.must_skip = True
            self._failed_allocations += 1

    def _finish_planned(self, plan: StepPlan) -> StepReport:
        peak = self._memory.probe.peak_bytes() if self._is_measured else None
        peak, failures, sampling_failed, *are_lost = self.ranks.most(
            -1 if peak is None else peak,
            self._failed_allocations,
            self.sampling_failed,
            *(index in self.lost_jobs for index in range(len(plan.jobs))),
        )
        self.sampling_failed = bool(sampling_failed)
        self.lost_jobs = {index for index, is_lost in enumerate(are_lost) if is_lost}
        if failures:
            self.expire_reading()
            # They may fail too, and ranks can tell each other only in a planned step.
            steps_on_the_way = self.shapes.steps_in_flight - 1
            self._fallback_plans = [plan.without_scoring()] * steps_on_the_way
        estimated_bytes = self._estimated_bytes if failures or peak >= 0 else 0
        return self._report(self._headroom_bytes, estimated_bytes, peak, failures)

    def _report(
        self, headroom_bytes: int, estimated_bytes: int, peak_bytes: int, failures: int
    ) -> StepReport:
        self._failed_allocations = 0
        if failures:
            logger.warning(
                "vllm-admission: sampling ran out of memory; taking smaller steps"
            )
        return StepReport(
            headroom_bytes,
            estimated_bytes,
            max(peak_bytes, 0),
            failures,
            self.sampling_failed,
            int(1e6 * self.stopwatch.take_seconds()),
        )

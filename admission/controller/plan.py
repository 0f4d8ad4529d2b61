"""What the scheduler tells the workers about a step, and what comes back."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from admission.cost.sampler import sampler_bytes
from admission.cost.scoring import scoring_bytes
from admission.cost.step import Load, Output, Shapes, largest_chunk


class Span(NamedTuple):
    """Prompt rows [start, end) of a request. Row i scores token i + 1."""

    req_id: str
    start: int
    end: int


def rows_in(spans: Iterable[Span], output: Output) -> int:
    """As the scorer counts them: one for each target."""
    return sum(span.end - span.start for span in spans) * output.num_targets


@dataclass(frozen=True)
class Job:
    """The spans that want the same output, and so share passes over the head."""

    output: Output
    spans: tuple[Span, ...]
    chunk_rows: int
    # What to score in each of the spans' rows. The scheduler fills these in last.
    targets: np.ndarray | None = None  # int32 [rows]
    given_ids: np.ndarray | None = None  # int32 [rows, output.num_given]
    temperatures: np.ndarray | None = None  # float32 [rows]; None if all are 1

    @property
    def rows(self) -> int:
        return rows_in(self.spans, self.output)

    def span_rows(self) -> Iterator[tuple[Span, slice]]:
        """Each span, and where its rows are among the job's."""
        row, each = 0, self.output.num_targets
        for span in self.spans:
            yield span, slice(row, row := row + (span.end - span.start) * each)


@dataclass(frozen=True)
class StepPlan:
    load: Load
    sampler_chunk_rows: int
    jobs: tuple[Job, ...] = ()
    headroom_share: float = 1.0
    # Nothing smaller could be scheduled, so a failure now is final.
    is_floor: bool = False
    # All that the step may use, for a worker that must choose other chunks.
    budget_bytes: float = math.inf

    def estimated_bytes(self, shapes: Shapes) -> int:
        """Sampling and scoring do not overlap; their results do."""
        scoring = [_scoring_cost(shapes, job)(job.chunk_rows) for job in self.jobs]
        sampling = _sampler_cost(shapes, self.load)(self.sampler_chunk_rows)
        return max([sampling, *scoring]) + self.load.result_bytes

    def without_scoring(self) -> "StepPlan":
        load = Load(self.load.sample_rows, self.load.sampling)
        return StepPlan(load, self.sampler_chunk_rows, (), self.headroom_share)

    def shrunk_to(self, shapes: Shapes, workspace_bytes: float) -> "StepPlan":
        """The same rows, in chunks no larger than the workspace allows."""
        if self.estimated_bytes(shapes) - self.load.result_bytes <= workspace_bytes:
            return self
        fit = partial(largest_chunk, limit_bytes=workspace_bytes)
        sampler_rows = self.sampler_chunk_rows
        if shapes.sampler.can_chunk(self.load.sampling.logprobs_width > 0):
            sampler_rows = fit(sampler_rows, _sampler_cost(shapes, self.load))
        jobs = tuple(
            replace(job, chunk_rows=fit(job.chunk_rows, _scoring_cost(shapes, job)))
            for job in self.jobs
        )
        return replace(self, sampler_chunk_rows=sampler_rows, jobs=jobs)


class StepReport(NamedTuple):
    """From the tightest rank. All integers, so that it travels as one tensor."""

    headroom_bytes: int
    # Both after the worker has fitted the plan to its own reading.
    estimated_bytes: int = 0
    measured_bytes: int = 0
    failed_allocations: int = 0
    # True if the step's sampled tokens are placeholders that must be dropped.
    sampling_failed: int = False
    scoring_microseconds: int = 0


def _sampler_cost(shapes: Shapes, load: Load) -> "partial[int]":
    return partial(sampler_bytes, shapes.sampler, load.sampling, load.sample_rows)


def _scoring_cost(shapes: Shapes, job: Job) -> "partial[int]":
    return partial(scoring_bytes, shapes.head, job.rows, top_k=job.output.top_k)

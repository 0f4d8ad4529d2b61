"""Admit, shrink, split, defer or refuse."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from admission.controller import refusals
from admission.controller.budget import Budget, is_underestimate
from admission.controller.plan import Job, Span, StepPlan, StepReport, rows_in
from admission.controller.record import Claim, Demand, Record, shared_demand
from admission.controller.refusals import Refusal
from admission.controller.step import StepBudget, floor_bytes, preferred_chunk
from admission.controller.waiting import Waiting
from admission.cost.scoring import needed_chunk
from admission.cost.step import Load, Output, Shapes, whole_sampler_bytes
from admission.metrics.tally import Tally
from admission.policy import Policy
from admission.policy.sizes import format_size
from admission.reuse.sheet import ScoreSheet

logger = logging.getLogger("vllm.admission")

# Smaller steps are tried first, but other traffic can keep a step off the floor.
MAX_FAILURES_IN_PLACE = 8
WARNING_INTERVAL_SECONDS = 10.0


class Controller:
    """One step is `open_step`, `offer` and `grant` for each request, `plan`, `learn`.

    A step for which `has_room` holds needs only the last two.
    """

    def __init__(
        self,
        shapes: Shapes,
        policy: Policy,
        budget: Budget,
        tally: Tally,
        clock: Callable[[], float],
    ) -> None:
        self.shapes = shapes
        self.policy = policy
        self.budget = budget
        self.records: dict[str, Record] = {}
        self._tally = tally
        self.clock = clock
        self._demands: Counter[Demand] = Counter()
        self._costliest: Load | None = None
        self._last_question: object = None
        self._had_room = False
        self._floor_bytes = lru_cache(1024)(partial(floor_bytes, shapes))
        self._sampler_bytes = lru_cache(1024)(partial(whole_sampler_bytes, shapes))
        self._waiting = Waiting()
        self._step = self._new_step()
        self._cut_short: set[str] = set()
        self._refusals: dict[str, Refusal] = {}
        self._warned_at = -math.inf

    @property
    def budget_bytes(self) -> float:
        return self.budget.step_bytes(self.policy.memory)

    def track(self, req_id: str, record: Record) -> None:
        """Track a request until `forget`, and refuse it if it could never be served."""
        self.records[req_id] = record
        self._count_demand(record.demand, 1)
        capacity = self.budget.capacity_bytes(self.policy.memory)
        if (needed := self._floor_bytes(record.demand, record.min_rows)) > capacity:
            is_cap = capacity == self.policy.memory.budget
            self.refuse(req_id, refusals.too_large(record, needed, capacity, is_cap))
        else:
            self._decide(req_id, "admit")

    def sheet_of(self, req_id: str) -> ScoreSheet | None:
        record = self.records.get(req_id)
        return record.sheet if record else None

    def end_scoring(self, req_id: str) -> None:
        """From now on the request only decodes."""
        record = self.records[req_id]
        self._count_demand(record.demand, -1)
        record.demand, record.sheet = shared_demand(record.demand.sampling, None), None
        self._count_demand(record.demand, 1)

    def forget(self, req_id: str) -> None:
        self.end_wait(req_id)
        self._refusals.pop(req_id, None)
        record = self.records.pop(req_id)
        self._count_demand(record.demand, -1)

    def refuse(self, req_id: str, refusal: Refusal) -> None:
        if self._decide(req_id, "refuse"):
            self._tally.count("refusals", refusal.reason, self.policy.mode)
            self._refusals[req_id] = refusal

    def take_refusals(self) -> dict[str, Refusal]:
        taken, self._refusals = self._refusals, {}
        return taken

    def is_plain(self, sample_rows: int) -> bool:
        """Whether any step of that size can run as vLLM would run it, unplanned."""
        return not self.is_tight(self._worst_load(sample_rows, scoring_rows=1))

    def is_tight(self, load: Load) -> bool:
        """Whether the workers need a plan for this load."""
        if load.scoring_rows or self._waiting or self.budget.is_recovering:
            return True
        return not self._samples_whole(load)

    def has_room(self, sample_rows: int, scoring_rows: int) -> bool:
        """Whether any step of that size fits, whichever requests are in it."""
        load, memory = self._worst_load(sample_rows, scoring_rows), self.policy.memory
        # Most steps ask just what the last one did.
        question = load, self.budget_bytes, self.budget.plain_bytes(memory), self.policy
        if question != self._last_question:
            self._last_question, self._had_room = question, self._new_step().fits(load)
        return self._had_room

    def open_step(self, running: Iterable[Claim], has_turns: bool = False) -> None:
        """Share out the budget ahead of vLLM, which asks in an order of its own."""
        self._step = self._new_step()
        for claim in self._waiting.line_up(running, self.records, has_turns):
            record = self.records[claim.req_id]
            self._step.grant(claim, record, self._step.rows_for(claim, record))

    def offer(self, claim: Claim) -> int | None:
        """The scoring rows that the claim may have, or None if it is deferred."""
        record = self.records[claim.req_id]
        rows = self._step.rows_for(claim, record)
        if rows is None:
            self._defer(claim, record)
        elif rows < claim.scoring_rows:
            self._cut_short.add(claim.req_id)
        return rows

    def grant(self, claim: Claim, rows: int | None) -> None:
        """What it takes of the offer in the end; None if it sits out."""
        self._step.grant(claim, self.records[claim.req_id], rows)

    def end_wait(self, req_id: str) -> None:
        if (seconds := self._waiting.end(req_id, self.clock())) is not None:
            self._tally.observe("defer_seconds", seconds)

    def plan(self, scheduled: Sequence[Claim]) -> StepPlan:
        """Choose the chunks for the rows that were scheduled in the end."""
        load = self.load_of(scheduled)
        spans: dict[Output, list[Span]] = defaultdict(list)
        for req_id, rows, first_row, *_ in scheduled:
            if rows and (output := self.records[req_id].demand.output):
                spans[output].append(Span(req_id, first_row, first_row + rows))
            if req_id in self._cut_short:
                self._decide(req_id, "split")
            if self._waiting:
                self.end_wait(req_id)
        self._cut_short.clear()

        min_rows = self.records[scheduled[0].req_id].min_rows
        preferred = StepPlan(
            load,
            sampler_chunk_rows=load.sample_rows,
            jobs=tuple(self._job(output, spans[output]) for output in spans),
            headroom_share=self.policy.memory.headroom_share,
            is_floor=len(scheduled) == 1 and load.scoring_rows <= min_rows,
            budget_bytes=self.budget_bytes,
        )
        results = load.result_bytes * self.shapes.steps_in_flight
        plan = preferred.shrunk_to(self.shapes, self.budget_bytes - results)
        if plan is not preferred and self._samples_whole(load):
            plan = replace(plan, sampler_chunk_rows=load.sample_rows)

        if plan.sampler_chunk_rows < preferred.sampler_chunk_rows:
            for claim in scheduled:
                self._decide(claim.req_id, "shrink")
        for job, preferred_job in zip(plan.jobs, preferred.jobs, strict=True):
            self._tally.observe("chunk_rows", min(job.rows, job.chunk_rows))
            for span in job.spans if job.chunk_rows < preferred_job.chunk_rows else ():
                self._decide(span.req_id, "shrink")
        return plan

    def observe(self, scheduled: Sequence[Claim], was_capped: bool) -> StepPlan:
        """Count what enforcing would have done, and describe the step as it is."""
        granted = self._step.cut_to_grants(scheduled) if was_capped else scheduled
        if granted:
            self.plan(granted)
        for claim in scheduled if self._waiting else ():
            self.end_wait(claim.req_id)  # it has run all the same
        load = self.load_of(scheduled)
        return StepPlan(load, load.sample_rows)

    def warn_if_at_risk(self, stock_bytes: int) -> None:
        """For observe mode, in which vLLM's own sampling stage needs this much."""
        headroom, now = self.budget.headroom_bytes, self.clock()
        if stock_bytes > headroom and now - self._warned_at > WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            logger.warning(
                "vllm-admission: vLLM's sampling stage needs %s for the next step and "
                "%s is free, which may end the engine; mode: enforce would prevent it",
                format_size(stock_bytes),
                format_size(int(headroom)),
            )

    def load_of(self, claims: Iterable[Claim]) -> Load:
        load = Load()
        for claim in claims:
            demand = self.records[claim.req_id].demand
            load = demand.added_to(load, claim.sample_rows, claim.scoring_rows)
        return load

    def learn(self, report: StepReport) -> None:
        self.budget.learn(report, self.policy.memory)
        if is_underestimate(report):
            self._tally.count("underestimates")
        if report.failed_allocations:
            self._tally.count("oom_recoveries", amount=report.failed_allocations)
        if report.estimated_bytes:
            self._tally.observe("step_estimated_bytes", report.estimated_bytes)
            self._tally.observe("step_measured_bytes", report.measured_bytes)
        if microseconds := report.scoring_microseconds:
            self._tally.count("scoring_seconds", amount=microseconds / 1e6)

    def note_failure(self, req_id: str, position: int, was_floor: bool) -> None:
        """A step got no memory for this request. Refuse it if no smaller one would."""
        record = self.records[req_id]
        last_position, count = record.failures
        count = count + 1 if position == last_position else 1
        record.failures = position, count
        if was_floor or count >= MAX_FAILURES_IN_PLACE:
            needed, headroom = (
                self._floor_bytes(record.demand, record.min_rows),
                self.budget.headroom_bytes,
            )
            self.refuse(req_id, refusals.out_of_memory(needed, headroom))

    def usual_chunk_rows(self) -> int:
        """The chunk that a long prompt would get now, at k=1."""
        return self._new_step().least_chunk(top_k=1)

    def set_gauges(self) -> None:
        self._tally.set("deferred_requests", len(self._waiting))
        if self.budget.headroom_bytes != math.inf:
            self._tally.set("headroom_bytes", self.budget.headroom_bytes)
            self._tally.set("budget_bytes", int(self.budget_bytes))

    def _new_step(self) -> StepBudget:
        plain_bytes = self.budget.plain_bytes(self.policy.memory)
        return StepBudget(
            self.shapes, self.budget_bytes, plain_bytes, self.policy.scoring
        )

    def _samples_whole(self, load: Load) -> bool:
        """Whether vLLM's sampler has room to run as it does in stock."""
        plain_bytes = self.budget.plain_bytes(self.policy.memory)
        return self._sampler_bytes(load) <= plain_bytes

    def _job(self, output: Output, spans: list[Span]) -> Job:
        top_k, rows = output.top_k, rows_in(spans, output)
        chunk_rows = preferred_chunk(self.shapes, self.policy.scoring, top_k)
        chunk_rows = needed_chunk(self.shapes.head, rows, top_k, chunk_rows)
        return Job(output, tuple(spans), chunk_rows)

    def _worst_load(self, sample_rows: int, scoring_rows: int) -> Load:
        if self._costliest is None:
            self._costliest = _costliest_row(frozenset(self._demands))
        _, sampling, _, top_k, row_bytes = self._costliest
        rows = scoring_rows if row_bytes else 0
        return Load(sample_rows, sampling, rows, top_k, rows * row_bytes)

    def _count_demand(self, demand: Demand, change: int) -> None:
        kinds = len(self._demands)
        self._demands[demand] += change
        if not self._demands[demand]:
            del self._demands[demand]
        if len(self._demands) != kinds:
            self._costliest = None

    def _defer(self, claim: Claim, record: Record) -> None:
        self._decide(claim.req_id, "defer")
        waited = self._waiting.turn_away(claim, self.clock())
        max_wait = self.policy.queue.max_wait
        if max_wait is not None and waited > max_wait and claim.is_new:
            if self._step.lacks_rows_for(claim, record):
                refusal = refusals.waited_for_rows(max_wait, self.policy.scoring)
            else:
                needed = self._floor_bytes(record.demand, record.min_rows)
                refusal = refusals.waited_for_memory(
                    max_wait, needed, self.budget_bytes
                )
            self.refuse(claim.req_id, refusal)

    def _decide(self, req_id: str, action: str) -> bool:
        """Count an action, unless the request has had it before."""
        record = self.records[req_id]
        if action in record.decisions:
            return False
        record.decisions += (action,)
        self._tally.count("decisions", action, self.policy.mode)
        return True


@lru_cache(maxsize=256)
def _costliest_row(demands: frozenset[Demand]) -> Load:
    """One row that asks for all that any of these does."""
    load = Load()
    for demand in demands:
        load = demand.added_to(load, 0, 1)
    row_bytes = max((demand.row_bytes for demand in demands), default=0)
    return load._replace(score_bytes=row_bytes)

"""Admit, shrink, split, defer or refuse."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from admission.controller import refusals
from admission.controller.budget import Budget, is_underestimate
from admission.controller.claims import Claim, Demand, Ticket
from admission.controller.plan import Job, Span, StepPlan, StepReport
from admission.controller.refusals import Refusal
from admission.controller.step import StepBudget, load_bytes, preferred_chunk
from admission.controller.waiting import Waiting
from admission.cost.step import Load, Output, Shapes
from admission.metrics.tally import Tally
from admission.policy import Policy

# Smaller steps are tried first, but other traffic can keep a step off the floor.
MAX_FAILURES_IN_PLACE = 8


class Controller:
    """One step is `open_step`, a `grant` for each candidate, `plan`, then `learn`.

    A step for which `has_room` holds needs neither of the first two.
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
        self.tickets: dict[str, Ticket] = {}
        self._tally = tally
        self._clock = clock
        self._demands: Counter[Demand] = Counter()
        self._costliest: Load | None = None
        self._waiting = Waiting()
        self._step = self._new_step()
        self._cut_short: set[str] = set()
        self._refusals: dict[str, Refusal] = {}

    @property
    def budget_bytes(self) -> float:
        return self.budget.step_bytes(self.policy.memory)

    def admit(self, req_id: str, ticket: Ticket) -> None:
        """Track a request until `forget`, and refuse it if it could never be served."""
        self.tickets[req_id] = ticket
        self._count_demand(ticket.demand, 1)
        capacity = self.budget.capacity_bytes(self.policy.memory)
        if (needed := self._floor_bytes(ticket)) > capacity:
            is_cap = capacity == self.policy.memory.budget
            self.refuse(req_id, refusals.too_large(ticket, needed, capacity, is_cap))
        else:
            self._decide(req_id, "admit")

    def end_scoring(self, req_id: str) -> None:
        """From now on the request only decodes."""
        ticket = self.tickets[req_id]
        self._count_demand(ticket.demand, -1)
        ticket.demand = Demand(ticket.demand.sampling)
        self._count_demand(ticket.demand, 1)

    def forget(self, req_id: str) -> None:
        self.end_wait(req_id)
        self._refusals.pop(req_id, None)
        self._count_demand(self.tickets.pop(req_id).demand, -1)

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
        workspace = load_bytes(self.shapes, load, load.sample_rows, 0)
        results = load.result_bytes * self.shapes.steps_in_flight
        return workspace + results > self.budget_bytes

    def plain_plan(self, sample_rows: int) -> StepPlan:
        """For a plain step that takes a reading."""
        share = self.policy.memory.headroom_share
        return StepPlan(self._worst_load(sample_rows, 0), sample_rows, (), share)

    def has_room(self, sample_rows: int, scoring_rows: int) -> bool:
        """Whether any step of that size fits, whichever requests are in it."""
        return self._new_step().fits(self._worst_load(sample_rows, scoring_rows))

    def open_step(self, running: Iterable[Claim]) -> None:
        """Share out the budget ahead of vLLM, which asks in an order of its own."""
        self._step = self._new_step()
        for claim in self._waiting.line_up(running, self.tickets):
            self._step.grant(claim, self.tickets[claim.req_id])

    def grant(self, claim: Claim) -> int | None:
        """The scoring rows that the claim may have, or None if it is deferred."""
        ticket = self.tickets[claim.req_id]
        rows = self._step.grant(claim, ticket)
        if rows is None:
            self._defer(claim, ticket)
        elif rows < claim.scoring_rows:
            self._cut_short.add(claim.req_id)
        return rows

    def end_wait(self, req_id: str) -> None:
        if (seconds := self._waiting.end(req_id, self._clock())) is not None:
            self._tally.observe("defer_seconds", seconds)

    def plan(self, scheduled: Sequence[Claim]) -> StepPlan:
        """Choose the chunks for the rows that were scheduled in the end."""
        load = self.load_of(scheduled)
        spans: dict[Output, list[Span]] = defaultdict(list)
        for req_id, rows, first_row, *_ in scheduled:
            for output in self.tickets[req_id].demand.outputs if rows else ():
                spans[output].append(Span(req_id, first_row, first_row + rows))
            if req_id in self._cut_short:
                self._decide(req_id, "split")
            if self._waiting:
                self.end_wait(req_id)
        self._cut_short.clear()

        min_rows = self.tickets[scheduled[0].req_id].min_rows
        preferred = StepPlan(
            load,
            sampler_chunk_rows=load.sample_rows,
            jobs=tuple(self._job(output, spans[output]) for output in spans),
            headroom_share=self.policy.memory.headroom_share,
            is_floor=len(scheduled) == 1 and load.scoring_rows <= min_rows,
        )
        results = load.result_bytes * self.shapes.steps_in_flight
        plan = preferred.shrunk_to(self.shapes, self.budget_bytes - results)

        if plan.sampler_chunk_rows < preferred.sampler_chunk_rows:
            for claim in scheduled:
                self._decide(claim.req_id, "shrink")
        for job, preferred_job in zip(plan.jobs, preferred.jobs, strict=True):
            self._tally.observe("chunk_rows", job.chunk_rows)
            for span in job.spans if job.chunk_rows < preferred_job.chunk_rows else ():
                self._decide(span.req_id, "shrink")
        return plan

    def load_of(self, claims: Iterable[Claim]) -> Load:
        load = Load()
        for claim in claims:
            demand = self.tickets[claim.req_id].demand
            load = demand.added_to(load, claim.sample_rows, claim.scoring_rows)
        return load

    def learn(self, report: StepReport) -> None:
        self.budget.learn(report, self.policy.memory)
        if is_underestimate(report):
            self._tally.count("underestimates")
        if report.failed_allocations:
            self._tally.count("oom_recoveries", amount=report.failed_allocations)

    def note_failure(self, req_id: str, position: int, was_floor: bool) -> None:
        """A step got no memory for this request. Refuse it if no smaller one would."""
        ticket = self.tickets[req_id]
        last_position, count = ticket.failures
        count = count + 1 if position == last_position else 1
        ticket.failures = position, count
        if was_floor or count >= MAX_FAILURES_IN_PLACE:
            needed, headroom = self._floor_bytes(ticket), self.budget.headroom_bytes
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
        return StepBudget(self.shapes, self.budget_bytes, self.policy.scoring)

    def _job(self, output: Output, spans: list[Span]) -> Job:
        rows = sum(span.end - span.start for span in spans)
        chunk_rows = preferred_chunk(self.shapes, self.policy.scoring, output.top_k)
        return Job(output, tuple(spans), min(rows, chunk_rows))

    def _floor_bytes(self, ticket: Ticket) -> int:
        rows = ticket.min_rows if ticket.demand.outputs else 0
        load = ticket.demand.added_to(Load(), 1, rows)
        return load_bytes(self.shapes, load, 1, 1) + load.result_bytes

    def _worst_load(self, sample_rows: int, scoring_rows: int) -> Load:
        if self._costliest is None:
            load = Load()
            for demand in self._demands:
                load = demand.added_to(load, 0, 1)
            row_bytes = max((demand.row_bytes for demand in self._demands), default=0)
            self._costliest = load._replace(score_bytes=row_bytes)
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

    def _defer(self, claim: Claim, ticket: Ticket) -> None:
        self._decide(claim.req_id, "defer")
        waited = self._waiting.turn_away(claim, self._clock())
        max_wait = self.policy.queue.max_wait
        if max_wait is not None and waited > max_wait and claim.is_new:
            needed = self._floor_bytes(ticket)
            refusal = refusals.waited_too_long(max_wait, needed, self.budget_bytes)
            self.refuse(claim.req_id, refusal)

    def _decide(self, req_id: str, action: str) -> bool:
        """Count an action, unless the request has had it before."""
        ticket = self.tickets[req_id]
        if action in ticket.decisions:
            return False
        ticket.decisions += (action,)
        self._tally.count("decisions", action, self.policy.mode)
        return True

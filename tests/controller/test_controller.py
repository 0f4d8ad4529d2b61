"""The decisions, step by step, with no vLLM and a clock that the test moves."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.controller.budget import Budget
from admission.controller.controller import MAX_FAILURES_IN_PLACE, Controller
from admission.controller.plan import StepReport
from admission.controller.record import Claim, Demand, Record
from admission.cost.sampler import TOP_P, SamplerShape, Sampling
from admission.cost.step import Output, Shapes
from admission.cost.tiling import HeadShape
from admission.metrics.tally import Tally
from admission.policy import parse_policy

MIB = 1 << 20
SHAPES = Shapes(HeadShape(128_256, 256, 2), SamplerShape(128_256, 2))
FILTERED = Sampling(processed=True, filters=TOP_P)


class Bench:
    def __init__(self, headroom_mib, policy=""):
        self.time = SimpleNamespace(now=0.0)
        self.controller = Controller(
            SHAPES,
            parse_policy(policy.encode(), origin="test"),
            Budget(headroom_mib * MIB),
            Tally(),
            lambda: self.time.now,
        )
        self.rows_left = {}

    def add(self, req_id, rows=0, top_k=1, sampling=Sampling()):  # noqa: B008
        demand = Demand(sampling, Output(top_k) if rows else None)
        self.controller.track(req_id, Record(demand, arrival=len(self.rows_left)))
        self.rows_left[req_id] = rows

    def grant(self, claim):
        self.controller.grant(claim, rows := self.controller.offer(claim))
        return rows

    def step(self):
        """Each request's rows in the step, and its plan."""
        claims = [
            Claim(i, rows, is_prefill=rows > 0) for i, rows in self.rows_left.items()
        ]
        self.controller.open_step(claims)
        granted = [
            claim._replace(scoring_rows=rows)
            for claim in claims
            if (rows := self.grant(claim)) is not None
        ]
        plan = self.controller.plan(granted)
        for req_id, rows, *_ in granted:
            self.rows_left[req_id] -= rows
            if rows and not self.rows_left[req_id]:
                del self.rows_left[req_id]
        return {claim.req_id: claim.scoring_rows for claim in granted}, plan

    def decisions(self, req_id):
        return set(self.controller.records[req_id].decisions) - {"admit"}


@pytest.mark.parametrize(
    ("headroom_mib", "top_k", "is_whole", "chunk_rows", "decisions"),
    [
        (200, 1, True, 512, set()),
        (10, 1, True, 256, {"shrink"}),
        (3, 1, False, 32, {"shrink", "split"}),
        (60, 1000, False, 112, {"split"}),
        (10, 1000, False, 8, {"shrink", "split"}),
    ],
)
def test_it_takes_the_first_action_that_fits(
    headroom_mib, top_k, is_whole, chunk_rows, decisions
):
    bench = Bench(headroom_mib)
    bench.add("a", 8000, top_k)
    rows, plan = bench.step()
    assert (rows["a"] == 8000, plan.jobs[0].chunk_rows) == (is_whole, chunk_rows)
    assert bench.decisions("a") == decisions


def test_each_request_is_scored_at_its_own_k():
    bench = Bench(200)
    for req_id, top_k in ("a", 1), ("b", 1000), ("c", 1):
        bench.add(req_id, 100, top_k)
    jobs = bench.step()[1].jobs
    assert [(job.output.top_k, job.rows) for job in jobs] == [(1, 200), (1000, 100)]


def test_the_sampler_is_chunked_before_decodes_are_capped():
    for headroom_mib, decodes, chunk_rows in (
        (400, 256, 256),
        (120, 256, 64),
        (40, 98, 16),
    ):
        bench = Bench(headroom_mib)
        for number in range(256):
            bench.add(str(number), sampling=FILTERED)
        assert bench.controller.is_plain(256) == (headroom_mib == 400)
        rows, plan = bench.step()
        assert (len(rows), plan.sampler_chunk_rows) == (decodes, chunk_rows)


def test_a_low_reading_slows_a_request_and_never_refuses_it():
    bench = Bench(200)
    bench.controller.learn(StepReport(headroom_bytes=0))
    bench.add("a", 3)
    steps = [bench.step() for _ in range(3)]
    assert [(rows, plan.is_floor) for rows, plan in steps] == [({"a": 1}, True)] * 3
    assert not bench.controller.take_refusals()


def test_only_what_could_never_fit_is_refused():
    bench = Bench(3)
    bench.add("wide", 5, 128_256)
    bench.add("long", 1_000_000)
    ((req_id, refusal),) = bench.controller.take_refusals().items()
    assert (req_id, refusal.retryable) == ("wide", False)
    assert "3 MiB is available: ask for fewer logprobs" in refusal.message


def test_a_wait_ends_in_a_refusal_only_past_the_limit():
    bench = Bench(200, "{scoring: {max_rows_per_step: 10}, queue: {max_wait: 5}}")
    bench.add("a", 100)
    bench.add("b", 100)
    for bench.time.now, refused in (0, []), (5, []), (6, ["b"]):
        assert bench.step()[0] == {"a": 10}
        assert list(bench.controller.take_refusals()) == refused


def test_a_failure_halves_the_budget_and_successes_grow_it_back():
    controller = Bench(100).controller
    controller.learn(StepReport(100 * MIB, 80 * MIB, failed_allocations=1))
    budgets = []
    for _ in range(3):
        budgets.append(controller.budget_bytes / MIB)
        controller.learn(StepReport(100 * MIB))
    assert budgets == [40, 60, 80]


def test_an_underestimate_corrects_later_steps():
    controller = Bench(100).controller
    controller.learn(StepReport(100 * MIB, 30 * MIB, measured_bytes=48 * MIB))
    assert controller.budget_bytes == 50 * MIB


def test_failures_refuse_a_request_only_at_the_floor_or_with_no_progress():
    bench = Bench(100)
    for req_id in "floor", "stuck", "moving":
        bench.add(req_id, 100)
    bench.controller.note_failure("floor", 0, was_floor=True)
    for attempt in range(MAX_FAILURES_IN_PLACE):
        bench.controller.note_failure("stuck", 7, was_floor=False)
        bench.controller.note_failure("moving", attempt, was_floor=False)
    assert list(bench.controller.take_refusals()) == ["floor", "stuck"]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    headroom_mib=st.integers(16, 400),
    prompts=st.lists(
        st.tuples(
            st.integers(1, 3000), st.sampled_from([0, 1, 20, 256, 257, 1000, 9000])
        ),
        min_size=1,
        max_size=5,
    ),
    decodes=st.lists(
        st.sampled_from([Sampling(), FILTERED, Sampling(logprobs_width=5000)]),
        max_size=30,
    ),
)
def test_no_plan_exceeds_the_budget_and_every_row_gets_one_step(
    headroom_mib, prompts, decodes
):
    bench = Bench(headroom_mib)
    for number, sampling in enumerate(decodes):
        bench.add(f"decode {number}", sampling=sampling)
    for number, (rows, top_k) in enumerate(prompts):
        bench.add(str(number), rows, top_k)
    planned = 0
    while any(bench.rows_left.values()):
        plan = bench.step()[1]
        if plan.sampler_chunk_rows == plan.load.sample_rows:
            # As in stock, vLLM's own sampler may have all the headroom.
            assert plan.estimated_bytes(SHAPES) <= headroom_mib * MIB
            plan = replace(plan, load=plan.load._replace(sample_rows=0))
        assert plan.estimated_bytes(SHAPES) <= bench.controller.budget_bytes
        planned += sum(job.rows for job in plan.jobs)
    assert planned == sum(rows for rows, _ in prompts)

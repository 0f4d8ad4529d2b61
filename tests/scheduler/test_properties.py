"""Seeded random traffic, held to its budget and to its counters."""

import random

import pytest

from tests.support import plain, random_tokens, scoring
from tests.support.bare import BareEngine
from tests.support.bare_worker import true_scores

STEMS = [random_tokens(200, seed=seed) for seed in range(3)]


def random_policy(rng):
    return f"""
memory: {{budget: {rng.choice(["auto", "700KiB", "1MiB", "4MiB"])}}}
scoring: {{max_rows_per_step: {rng.choice(["null", "null", 7, 70])}}}
cache: {{size: {rng.choice([0, "20KiB", "1MiB", "1MiB"])}}}
"""


def random_engine(rng):
    engine = BareEngine(
        random_policy(rng),
        sealed=rng.random() < 0.5,
        blocks=rng.choice([20, 40, 1000]),
        async_scheduling=rng.random() < 0.7,
        scheduling_policy=rng.choice(["fcfs", "priority"]),
        max_num_batched_tokens=rng.choice([64, 512]),
    )
    engine.scheduler.lender.step_tokens = rng.choice([0, 400])
    return engine


def add_random_request(rng, engine, req_id, call=None):
    """Returns its prompt, its k and its first row."""
    length = rng.choice([2, 16, 17, 33, 48, 49, rng.randint(2, 200)])
    prompt = rng.choice(STEMS)[:length] + rng.choices(
        [3, 4], k=rng.choice([0, 1, 1, 20])
    )
    top_k, tokens = rng.choice([None, 0, 1, 1, 5, 300]), rng.choice([1, 1, 30])
    start = rng.choice([0, 0, 0, rng.randrange(len(prompt) - 1)])
    params = plain(tokens)
    if top_k is not None:
        params = scoring(top_k, max_tokens=tokens, prompt_logprob_start=start)
    engine.add(req_id, prompt, params, call, priority=rng.randrange(3))
    return prompt, top_k, start


@pytest.mark.parametrize("seed", range(40))
def test_each_row_is_scored_once_and_no_plan_exceeds_its_budget(seed):
    rng = random.Random(seed)
    engine, asked = random_engine(rng), {}
    controller = engine.scheduler.controller
    while len(asked) < 40 or engine.scheduler.has_requests():
        for _ in range(rng.choice([0, 0, 1, 6]) * (len(asked) < 40)):
            req_id = str(len(asked))
            asked[req_id] = add_random_request(rng, engine, req_id)
        budget = controller.budget_bytes
        engine.step()
        if plan := engine.last_plan:
            in_flight = plan.load.result_bytes * (controller.shapes.steps_in_flight - 1)
            assert plan.estimated_bytes(controller.shapes) + in_flight <= budget
    engine.run()

    expected = {
        req_id: (true_scores(prompt)[start:], top_k)
        for req_id, (prompt, top_k, start) in asked.items()
        if top_k is not None
    }
    assert engine.scores == expected
    assert sorted(engine.finished) == sorted(asked)
    counts = engine.counts()
    counted = counts["scored_rows", "computed"] + counts["scored_rows", "cache"]
    assert counted == sum(len(rows) for rows, _ in expected.values())
    engine.assert_at_rest()

"""Reuse when a request is preempted, a step is lost, or the engine is paused."""

import pytest
from vllm.v1.core.sched.interface import PauseState

from tests.support import plain, random_tokens, scoring
from tests.support.bare import BareEngine
from tests.support.bare_worker import true_scores


@pytest.mark.parametrize(
    "params", [scoring(prompt_logprob_start=460), plain(1)], ids=["scored", "plain"]
)
def test_no_block_is_read_that_a_preempted_chunk_never_wrote(params):
    prompt, preemptions = random_tokens(480), 0
    for steps_before in range(15):
        engine = BareEngine(
            sealed=True,
            blocks=37,
            scheduling_policy="priority",
            max_num_batched_tokens=128,
            long_prefill_token_threshold=64,
        )
        engine.add("early", prompt, params, priority=1)
        early = engine.scheduler.requests["early"]
        for _ in range(1 + steps_before % 5):
            engine.step()
        urgent = random_tokens(200 + 50 * (steps_before // 5), seed=1)
        engine.add("urgent", urgent, plain(30))
        engine.run()
        preemptions += early.num_preemptions
        if params.prompt_logprobs is not None:
            assert engine.scores["early"][0] == true_scores(prompt)[460:]
        engine.assert_at_rest()
    assert preemptions


@pytest.mark.parametrize("steps_before", range(3))
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_step_that_never_returns_leaves_no_gap(family, steps_before):
    engine = BareEngine("scoring: {max_rows_per_step: 100}", sealed=True, family=family)
    prompt = random_tokens(301)
    for name in ("first", "sibling"):
        engine.add(name, prompt, scoring())
    for _ in range(steps_before):
        engine.step()
    engine.lose_a_step()
    engine.run()
    engine.add("later", prompt, scoring())
    engine.run()
    assert [rows for rows, _ in engine.scores.values()] == [true_scores(prompt)] * 3
    engine.assert_at_rest()


def test_blocks_that_vllm_evicts_are_not_borrowed():
    engine, prompt = BareEngine(sealed=True), random_tokens(300)
    engine.add("first", prompt, scoring())
    engine.run()
    engine.scheduler.kv_cache_manager.evict_blocks(set(range(1, 1000)))
    engine.add("second", prompt, scoring())
    assert engine.run() == [{"second": 300}]


@pytest.mark.parametrize("policy", ["", "queue: {order: fair}"])
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_pause_waits_for_those_that_wait_for_a_sibling(family, policy):
    engine = BareEngine(policy, family=family, max_num_batched_tokens=8192)
    engine.scheduler.lender.step_tokens = 0
    stem = random_tokens(1214)
    rollouts = {str(n): [*stem, *random_tokens(20, seed=1 + n)] for n in range(6)}
    for name, prompt in rollouts.items():
        engine.add(name, prompt, scoring(), "one")
    engine.step()
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    engine.add("late", stem, scoring())
    engine.run()
    assert sorted(engine.finished) == list(rollouts)

    engine.worker.weights += 1
    engine.scheduler.model_changed()
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.run()
    expected = {name: (true_scores(p), 1) for name, p in rollouts.items()}
    assert engine.scores == expected | {"late": (true_scores(stem, 1), 1)}
    engine.assert_at_rest()

"""The token-gap target and fair order, in vLLM's real scheduler."""

import itertools
import random
from collections import Counter

import pytest
from vllm.v1.request import RequestStatus

from admission.engine.messages import Tags, set_tags
from tests.support import plain, random_tokens, scoring
from tests.support.bare import BareEngine, TimedEngine
from tests.support.bare_worker import true_scores

TARGET = "latency: {max_token_gap: 0.05}\n"
FAIR = "queue: {order: fair}\n"
OPTIONS = {"max_num_batched_tokens": 1024, "blocks": 4000}
FLOODS = {
    "scored": scoring(1),
    "start row": scoring(1, prompt_logprob_start=1500),
    "plain": plain(1),
}
seeds = itertools.count()


def add_call(engine, call, count, length, params, **options):
    for index in range(count):
        prompt = random_tokens(length, seed=next(seeds))
        engine.add(f"{call}-{index}", prompt, params, call, **options)


def chat_beside(engine, params, steps=100):
    add_call(engine, "chat", 2, 8, plain(steps + 50))
    engine.step()
    add_call(engine, "flood", steps // 2, 2000, params)
    return [engine.step() for _ in range(steps)]


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("flood", FLOODS)
def test_steps_fill_the_target_and_no_decode_sits_out(flood, is_async):
    engine = TimedEngine(TARGET, async_scheduling=is_async, **OPTIONS)
    steps = chat_beside(engine, FLOODS[flood])
    assert all(step["chat-0"] == step["chat-1"] == 1 for step in steps)
    seconds = engine.seconds[20:]
    assert max(seconds) <= 1.2 * 0.05
    assert sum(seconds) / len(seconds) >= 0.9 * 0.05
    assert 150 <= engine.gauge("step_token_limit") <= 420
    engine.run()
    assert len(engine.finished) == 52
    engine.assert_at_rest()


@pytest.mark.parametrize("policy", [TARGET, FAIR, TARGET + FAIR])
@pytest.mark.parametrize("flood", FLOODS)
def test_one_callers_steps_are_unchanged_while_nobody_decodes(policy, flood):
    def steps_under(policy):
        engine = TimedEngine(policy, **OPTIONS)
        add_call(engine, "flood", 10, 2000, FLOODS[flood])
        return engine.run()

    assert steps_under(policy) == steps_under("")


def test_with_neither_key_the_steps_and_the_queue_are_stocks():
    def steps_of(engine):
        add_call(engine, "chat", 2, 8, plain(30))
        add_call(engine, "flood", 5, 2000, plain(1))
        add_call(engine, "short", 1, 20, plain(1))
        return engine.run(), type(engine.scheduler.waiting)

    assert steps_of(BareEngine(**OPTIONS)) == steps_of(
        BareEngine(plugin=False, **OPTIONS)
    )


def test_the_step_launched_over_a_streams_last_token_is_limited_too():
    engine = TimedEngine(TARGET, async_scheduling=True, **OPTIONS)
    add_call(engine, "chat", 1, 8, plain(30))
    engine.step()
    add_call(engine, "flood", 20, 2000, plain(1))
    while "chat-0" not in engine.finished:
        assert sum(engine.step().values()) < 500
    assert sum(engine.step().values()) == 1024


def test_observe_mode_shows_a_limit_and_applies_none():
    engine = TimedEngine("mode: observe\n" + TARGET + FAIR, **OPTIONS)
    steps = chat_beside(engine, plain(1), steps=60)
    assert {sum(step.values()) for step in steps[:50]} == {1024}
    assert engine.gauge("step_token_limit") == pytest.approx(400, rel=0.25)
    assert not engine.gauge("token_gap_out_of_reach")


def test_a_target_below_a_decode_step_is_flagged_until_it_is_raised():
    engine = TimedEngine("latency: {max_token_gap: 0.005}", **OPTIONS)
    steps = chat_beside(engine, scoring(1), steps=60)
    assert min(sum(step.values()) for step in steps) >= 2 + 16
    assert engine.gauge("token_gap_out_of_reach") == 1
    engine.set_policy(TARGET)
    for _ in range(3):
        engine.step()
    assert engine.gauge("token_gap_out_of_reach") == 0


def test_a_prompt_that_cannot_be_cut_is_served_whole():
    options = {"max_num_batched_tokens": 4096, "enable_chunked_prefill": False}
    engine = TimedEngine(TARGET, **options)
    steps = chat_beside(engine, plain(1), steps=6)
    assert [sum(step.values()) for step in steps] == [2002] * 3 + [2] * 3


@pytest.mark.parametrize("length", [100, 4000])
@pytest.mark.parametrize("limit", ["", TARGET, "scoring: {max_rows_per_step: 300}\n"])
@pytest.mark.parametrize("params", [scoring(1), plain(1)], ids=["scored", "plain"])
def test_a_short_call_passes_a_large_one_within_three_steps(params, limit, length):
    engine = TimedEngine(FAIR + limit, **OPTIONS)
    add_call(engine, "chat", 1, 8, plain(500))
    add_call(engine, "large", 72_000 // length, length, params)
    for _ in range(25):
        engine.step()
    for call in range(10):
        add_call(engine, f"short{call}", 1, 100, params)
        steps = [engine.step() for _ in range(3)]
        assert f"short{call}-0" in engine.finished
        assert all("chat-0" in step for step in steps)
        engine.step()
        # Prompts that have begun hold KV, so giving way must not begin more of them.
        assert sum(r.is_prefill_chunk for r in engine.scheduler.running) <= 2


def test_a_prompts_last_chunk_gives_way_if_it_would_fill_the_step():
    engine = BareEngine(FAIR, **OPTIONS)
    add_call(engine, "large", 2, 2048, plain(1))
    engine.step()
    add_call(engine, "short", 1, 200, plain(1))
    assert engine.step() == {"large-0": 824, "short-0": 200}


@pytest.mark.parametrize("limit", ["", "scoring: {max_rows_per_step: 300}\n"])
def test_fifty_callers_get_equal_shares(limit):
    engine, served = BareEngine(FAIR + limit, **OPTIONS), Counter()
    for caller in range(50):
        length = (50, 100, 250)[caller % 3]
        add_call(engine, str(caller), 4000 // length, length, scoring(0))
    while served.total() < 50 * 3000:
        step = engine.step()
        assert step
        for req_id, tokens in step.items():
            served[req_id.partition("-")[0]] += tokens
    assert list(served.values()) == pytest.approx([3000] * 50, rel=0.1)


def test_a_user_has_one_share_however_many_calls_they_make():
    engine, served = BareEngine(FAIR, **OPTIONS), Counter()
    for call in range(100):
        set_tags(params := plain(1), Tags(call=str(call), user="many"))
        engine.add(f"many-{call}", random_tokens(200, seed=next(seeds)), params)
    add_call(engine, "one", 100, 200, plain(1))
    for _ in range(20):
        for req_id, tokens in engine.step().items():
            served[req_id.partition("-")[0]] += tokens
    assert served["one"] == pytest.approx(served["many"], rel=0.1)


def test_siblings_keep_their_reuse_among_other_callers():
    def computed_tokens(policy):
        engine = BareEngine(policy, max_num_batched_tokens=1024, blocks=300)
        for caller, question in itertools.product(range(12), range(4)):
            stem = random_tokens(800, seed=100 * caller + question)
            for choice in range(4):
                req_id = f"{caller}-{question}-{choice}"
                engine.add(req_id, [*stem, 3 + choice], scoring(1), str(caller))
        engine.run()
        return engine.computed_tokens

    assert computed_tokens(FAIR) <= 1.05 * computed_tokens("")


def test_room_that_is_left_in_vain_costs_few_steps():
    def steps_under(policy):
        options = {"max_num_batched_tokens": 64, "scheduling_policy": "priority"}
        engine = BareEngine(policy, blocks=260, **options)
        add_call(engine, "long", 1, 4000, plain(1), priority=1)
        for _ in range(45):
            engine.step()
        add_call(engine, "urgent", 1, 2000, plain(1))  # the KV cache is too full for it
        for count in range(100):
            if "long-0" in engine.finished:
                return count
            engine.step()

    assert steps_under(FAIR) <= steps_under("") + 6


@pytest.mark.parametrize("seed", range(25))
def test_random_traffic_under_live_edits_is_answered_whole(seed):
    rng, prompts = random.Random(seed), {}
    engine = TimedEngine(
        TARGET + FAIR,
        blocks=rng.choice([30, 1000]),
        async_scheduling=rng.random() < 0.7,
        scheduling_policy=rng.choice(["fcfs", "priority"]),
        max_num_batched_tokens=rng.choice([64, 512]),
    )
    stems, aborted = [random_tokens(300, seed=stem) for stem in range(3)], set()
    while len(prompts) < 60:
        for _ in range(rng.choice([0, 0, 1, 5])):
            req_id = str(len(prompts))
            prompt = [*rng.choice(stems)[: rng.randint(1, 300)], rng.choice([3, 4])]
            tokens = rng.choice([1, 1, 30])
            params = rng.choice([plain(tokens), scoring(1, max_tokens=tokens)])
            prompts[req_id] = prompt if params.prompt_logprobs else None
            call = rng.choice([None, "a", "b", req_id])
            engine.add(req_id, prompt, params, call, priority=rng.randrange(2))
        if rng.random() < 0.1:
            rows = f"scoring: {{max_rows_per_step: {rng.choice(['null', 70])}}}\n"
            target = rng.choice(["", "latency: {max_token_gap: 0.015}\n"])
            engine.set_policy(rows + target + rng.choice(["", FAIR, FAIR]))
        if rng.random() < 0.1 and engine.scheduler.requests:
            aborted.add(victim := rng.choice(list(engine.scheduler.requests)))
            engine.scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
        engine.step()
    engine.run()
    assert set(engine.finished) == prompts.keys() - aborted
    for req_id in engine.finished:
        if prompt := prompts[req_id]:
            assert engine.scores[req_id][0] == true_scores(prompt)
    engine.assert_at_rest()
    queue = engine.scheduler._time.turns
    assert queue is None or not queue._turns._levels


class SlowToHandOver(TimedEngine):
    """The scheduler takes 0.2 ms for each prompt that ends, and 20 ns a logprob."""

    def execute(self, scheduled):
        output = super().execute(scheduled)
        for req_id in scheduled.num_scheduled_tokens:
            request = self.scheduler.requests[req_id]
            top_k = request.sampling_params.prompt_logprobs
            if top_k is not None and not request.is_prefill_chunk:
                self.seconds[-1] += 2e-4 + 2e-8 * request.num_tokens * (1 + top_k)
        return output


@pytest.mark.parametrize("shape", ["every prefix", "many endings"])
def test_the_time_to_hand_over_reused_rows_counts_against_the_target(shape):
    engine, stem = (
        SlowToHandOver(TARGET, max_num_seqs=256, **OPTIONS),
        random_tokens(3000),
    )
    add_call(engine, "chat", 1, 8, plain(1000))
    engine.step()
    for n in range(500):
        prompt = [*stem[: n + 1], 5] if shape == "every prefix" else [*stem, 10 + n, 5]
        engine.add(str(n), prompt, scoring(20), "call")
    while len(engine.finished) < 500:
        engine.step()
    assert max(engine.seconds) <= 1.1 * 0.05

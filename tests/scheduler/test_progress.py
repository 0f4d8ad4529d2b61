"""Where two features could end the engine, block its queue or starve a request."""

import itertools
from unittest import mock

import pytest

from admission.engine.versions import IS_0_35
from tests.support import plain, random_tokens, scoring
from tests.support.bare import BareEngine, TimedEngine
from tests.support.bare_worker import true_scores

FAIR = "queue: {order: fair}"


@pytest.mark.skipif(IS_0_35, reason="it pads no request for drafts")
@pytest.mark.parametrize("gap", [0.0108, 0.012, 0.05])
def test_a_request_that_is_padded_for_drafts_is_not_cut(gap):
    engine = TimedEngine(f"latency: {{max_token_gap: {gap}}}", drafts=3)
    prompt = random_tokens(33)
    engine.add("chat", prompt, plain(400))
    for number in range(600):  # each has one token left after its cache hit
        engine.add(str(number), prompt, plain(2))
        if number % 20 == 0:
            engine.step()
    engine.run()
    assert len(engine.finished) == 601
    engine.assert_at_rest()


@pytest.mark.parametrize("together", [False, True])
def test_a_copy_is_given_up_when_the_cache_just_holds_the_window(together):
    engine = BareEngine(sealed=True, blocks=1 + 512 // 16, max_model_len=512)
    engine.scheduler.lender.step_tokens = 0
    prompts = {
        name: [*random_tokens(506), token, token] for token, name in enumerate("ab")
    }
    for name, prompt in prompts.items():
        engine.add(name, prompt, scoring())
        if not together:
            engine.run()
    engine.run()
    assert engine.scores == {name: (true_scores(p), 1) for name, p in prompts.items()}
    assert engine.computed_tokens <= 508 + 16


@pytest.mark.parametrize("order", [1, -1], ids=["shortest first", "longest first"])
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_each_prefix_of_a_document_is_planned_once(family, order):
    engine = BareEngine(family=family, max_num_seqs=256, blocks=4000)
    document = random_tokens(400)
    prompts = [[*document[:end], 5] for end in range(1, 401)][::order]
    for name, prompt in enumerate(prompts):
        engine.add(str(name), prompt, scoring(), "one")
    lender = engine.scheduler.lender
    plans = lender._plan = mock.Mock(wraps=lender._plan)
    looks = lender.consider = mock.Mock(wraps=lender.consider)
    engine.run()
    assert plans.call_count <= 1.05 * len(prompts)
    assert looks.call_count <= 4 * len(prompts)
    assert engine.computed_tokens <= sum(map(len, prompts)) / 3
    for name, prompt in enumerate(prompts):
        assert engine.scores[str(name)][0] == true_scores(prompt)


@pytest.mark.parametrize("shared", [6, 24])
def test_a_short_call_does_not_wait_for_another_s_long_prompt(shared):
    engine = BareEngine(FAIR, sealed=True, max_num_batched_tokens=256)
    long = random_tokens(4000)
    engine.add("long", long, scoring(), "theirs")
    engine.step()
    for number in range(4):
        engine.add(str(number), [*long[:shared], *[5 + number] * 9], scoring(), "ours")
    for _ in range(4):
        engine.step()
    assert sorted(engine.finished) == list("0123")


def test_a_long_prompt_gets_a_place_among_many_short_chats():
    def steps_under(policy):
        engine, names = BareEngine(policy, blocks=2000), itertools.count()
        for step in range(1000):
            if step == 30:
                engine.add("long", random_tokens(4000, seed=1), plain(1), "long")
            for _ in range(40 - len(engine.scheduler.requests.keys() - {"long"})):
                name = str(number := next(names))
                engine.add(name, random_tokens(100), plain(5 + number % 20), name)
            engine.step()
            if "long" in engine.finished:
                break
        return step - 30

    assert steps_under(FAIR) <= 4 * steps_under("")

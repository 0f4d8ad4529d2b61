import itertools
import random
from collections import Counter

import pytest

from admission.latency.turns import Turns

numbers = itertools.count()


def add(turns, caller, tokens, count=1, priority=0):
    for _ in range(count):
        turns.add((caller, tokens, next(numbers)), caller, priority, tokens)


def serve_next(turns):
    turns.take(prompt := turns.peek())
    turns.serve(prompt, prompt[1], 0)
    return prompt


def test_fifty_callers_get_equal_tokens_whatever_their_prompts():
    turns, rng, served = Turns(), random.Random(0), Counter()
    for caller in range(50):
        tokens = rng.choice([20, 300, 2000])
        add(turns, caller, tokens, count=50_000 // tokens)
    while served.total() < 50 * 30_000:
        caller, tokens, _ = serve_next(turns)
        served[caller] += tokens
    assert [served[caller] for caller in range(50)] == pytest.approx(
        [30_000] * 50, rel=0.1
    )


def test_short_calls_go_first_however_many_have_gone_before():
    turns = Turns()
    add(turns, "large", 2000, count=500)
    for call in range(400):
        add(turns, call, 200)
        assert serve_next(turns)[0] == call
        assert serve_next(turns)[0] == "large"


def test_an_endless_stream_of_new_callers_starves_nobody():
    turns, callers = Turns(), itertools.count()
    add(turns, "large", 2000, count=100)
    for _ in range(4):
        add(turns, next(callers), 100)
    served = Counter()
    for _ in range(2000):
        caller, tokens, _ = serve_next(turns)
        served[caller == "large"] += tokens
        if caller != "large":
            add(turns, next(callers), 100)
    assert served[True] == pytest.approx(served.total() / 5, rel=0.2)


def test_a_caller_that_sends_one_prompt_at_a_time_gets_no_more_than_its_share():
    turns, served = Turns(), Counter()
    add(turns, "batch", 1000, count=200)
    add(turns, "loop", 300)
    for _ in range(300):
        caller, tokens, _ = serve_next(turns)
        served[caller] += tokens
        if caller == "loop":
            add(turns, "loop", 300)
    assert served["loop"] == pytest.approx(served["batch"], rel=0.1)


def test_a_late_caller_has_no_credit_for_being_away():
    turns = Turns()
    add(turns, "early", 100, count=100)
    for _ in range(50):
        serve_next(turns)
    add(turns, "late", 100, count=100)
    assert Counter(serve_next(turns)[0] for _ in range(20)) == {"early": 10, "late": 10}


def test_a_prompt_that_is_put_back_keeps_its_place_among_equals():
    turns = Turns()
    add(turns, "a", 100)
    add(turns, "b", 100)
    turns.take(first := turns.peek())
    turns.put_back(first)
    assert turns.peek() == first


def test_priority_comes_before_turns():
    turns = Turns()
    add(turns, "low", 10, priority=1)
    add(turns, "high", 5000, count=2)
    assert [serve_next(turns)[0] for _ in range(3)] == ["high", "high", "low"]


def test_generated_tokens_count_against_a_caller_that_is_waiting():
    turns = Turns()
    add(turns, "writer", 10, count=5)
    add(turns, "reader", 1000)
    serve_next(turns)
    turns.charge("writer", 0, 4000)
    assert serve_next(turns)[0] == "reader"


@pytest.mark.parametrize("seed", range(5))
def test_each_callers_order_is_kept_and_nothing_is_left_behind(seed):
    turns, rng, live = Turns(), random.Random(seed), []
    for _ in range(2000):
        action = rng.choice(["add", "add", "serve", "skip", "abort"])
        if action == "add" or not live:
            caller, tokens = rng.randrange(6), rng.randrange(1, 500)
            live.append(prompt := (caller, tokens, next(numbers)))
            turns.add(prompt, caller, caller % 2, tokens)
        elif action == "serve":
            prompt = serve_next(turns)
            assert prompt == next(p for p in live if p[0] == prompt[0])
            live.remove(prompt)
        elif action == "skip":
            taken = []
            while turns and len(taken) < 3:
                taken.append(turns.peek())
                turns.take(taken[-1])
            for prompt in reversed(taken):
                turns.put_back(prompt)
        else:
            turns.forget(live.pop(rng.randrange(len(live))))
        assert len(turns) == len(live)
    assert sorted(turns) == sorted(live)
    for prompt in live:
        turns.forget(prompt)
    assert not (turns._levels or turns._callers or turns._line)

"""Features crossed at random, on vLLM's real scheduler and beside stock's."""

import pytest

from tests.scheduler.fuzzer import Player, scenario
from tests.support.bare import Unfinished
from tests.support.bare_worker import NAN_TOKEN, true_scores

QUICK_SEEDS, ALL_SEEDS = 48, 1000


def as_stock_finishes_it(drawn):
    """With the fewest blocks that vLLM accepts, stock may preempt a hybrid for ever."""
    for _ in range(4):
        try:
            Player(drawn, plugin=False).play()
        except Unfinished:
            drawn.options["blocks"] += 2
        else:
            return drawn
    pytest.skip("stock does not finish")


def assert_rows_are_right(player):
    engine = player.engine
    for req_id in engine.finished:
        ask, weights = player.asked[req_id]
        if ask.top_k is None:
            continue
        rows, top_k = engine.scores[req_id]
        num_rows = len(ask.labels) or len(ask.prompt) - 1 - ask.first_row
        assert (len(rows), top_k) == (num_rows, ask.top_k)
        assert engine.hidden.get(req_id) == (rows if ask.hidden else None)
        # No row may come from weights that were gone before it was asked for.
        versions = range(weights, engine.worker.weights + 1)
        allowed = [true_scores(ask.prompt, w)[ask.first_row :] for w in versions]
        if ask.labels:
            prompts = [[*ask.prompt[:-1], label] for label in ask.labels]
            allowed = [[true_scores(p, w)[-1] for p in prompts] for w in versions]
        allowed += [[-1] * len(rows)] * (NAN_TOKEN in ask.prompt)
        assert all(row in ok for row, *ok in zip(rows, *allowed, strict=True)), req_id


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK_SEEDS))
        for seed in range(ALL_SEEDS)
    ],
)
def test_what_stock_finishes_is_finished_on_the_right_kv(seed):
    ours = Player(as_stock_finishes_it(scenario(seed)), plugin=True)
    ours.play()

    engine = ours.engine
    assert {*engine.finished, *engine.errors, *ours.aborted} == ours.asked.keys()
    codes = {error.code for error in engine.errors.values()}
    assert codes <= ({"out_of_memory"} if ours.was_short_of_memory else set())
    assert_rows_are_right(ours)
    engine.assert_at_rest()

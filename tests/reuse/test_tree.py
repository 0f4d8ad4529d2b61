import random
import tracemalloc

import numpy as np
import pytest

from admission.cost.step import Output
from admission.reuse.blocks import BlockLedger
from admission.reuse.lender import Lender
from admission.reuse.planner import Planner
from admission.reuse.run import Prompt
from admission.reuse.sheet import ScoreSheet
from admission.reuse.trust import Call, Trust


def lender_of(size_bytes):
    ledger = BlockLedger(16, [], can_copy=False)
    return Lender(ledger, Trust(), size_bytes, step_tokens=400)


def sheet_for(tokens, top_k=1, first_row=0, **options):
    tokens = np.array(tokens, np.int32)
    prompt = Prompt(tokens, tokens, first_row, Output(top_k), **options)
    return ScoreSheet("", prompt, len(tokens), Call(0))


def known_rows(lender, *args, **kwargs):
    sheet = sheet_for(*args, **kwargs)
    planner = Planner(lender.ledger, sheet, stale_until=0, now=1, step_cost=0)
    pieces = planner.rows(lender.tree.path(sheet.prompt))
    return pieces[-1].end if pieces else 0


def score(lender, *args, **kwargs):
    """Borrow what is known and compute the rest. Each row's score is its target."""
    sheet = sheet_for(*args, **kwargs)
    assert lender.consider(sheet, now=1, num_requests=1)
    lender.take_loan(sheet, now=1)
    run = sheet.run
    targets, width = (
        sheet.prompt.tokens[1 + run.first_row :],
        1 + sheet.prompt.output.top_k,
    )
    lender.advance(run, len(sheet.prompt.tokens), now=1)
    sheet.add_own_rows(run, len(targets))
    ids = targets[:, None].repeat(width, axis=1)
    ranks = targets.astype(np.int64)
    run.fill({"token_ids": ids, "logprobs": ids.astype(np.float32), "ranks": ranks})
    joined = sheet.joined()
    lender.close(sheet)
    return joined


@pytest.mark.parametrize("seed", range(20))
def test_it_knows_exactly_the_longest_common_prefix(seed):
    rng, lender, seen = random.Random(seed), lender_of(1 << 30), [[]]
    for _ in range(60):
        tokens = rng.choices([5, 6, 7], [8, 1, 1], k=rng.randint(2, 30))
        common = max(
            sum(
                tokens[:n] == other[:n]
                for n in range(1, 1 + min(len(tokens), len(other)))
            )
            for other in seen
        )
        assert known_rows(lender, tokens) == max(common - 1, 0)
        assert score(lender, tokens)["ranks"].tolist() == tokens[1:]
        seen.append(tokens)


def test_rows_answer_only_what_they_hold():
    lender, tokens = lender_of(1 << 20), range(50)
    score(lender, tokens, top_k=5)
    assert [known_rows(lender, tokens, k) for k in (0, 5, 6)] == [49, 49, 0]
    assert score(lender, tokens, top_k=2)["logprobs"].shape == (49, 3)
    assert known_rows(lender, tokens, 5) == 49
    assert known_rows(lender, tokens, temperature=0.5) == 0
    assert known_rows(lender, tokens, given_ids=np.array([[3]])) == 0
    assert known_rows(lender, tokens, scope="another adapter") == 0


def test_an_answer_shares_no_memory_with_the_tree():
    lender = lender_of(1 << 20)
    score(lender, range(50))["ranks"][:] = 0
    assert score(lender, range(50))["ranks"].tolist() == list(range(1, 50))


def test_the_least_recently_used_goes_first_and_a_shared_prefix_last():
    lender = lender_of(1 << 20)
    prompts = {name: [*range(20), *[ord(name)] * 30] for name in "abcde"}
    for name in "abcda":
        score(lender, prompts[name])
    lender.resize(lender.tree.used_bytes + 100)
    score(lender, prompts["e"])
    known = {name: known_rows(lender, prompt) for name, prompt in prompts.items()}
    assert known == {"a": 49, "b": 19, "c": 49, "d": 49, "e": 49}


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 1000},
        {"top_k": 2000, "first_row": 100},
        {"first_row": 100, "given_ids": np.zeros((99, 5000), np.int32)},
        {"first_row": 100, "given_ids": np.zeros((1, 300_000), np.int32)},
    ],
    ids=["wide", "a start row", "ids for each row", "ids for all rows"],
)
def test_one_large_prompt_pushes_nothing_out(options):
    lender = lender_of(1 << 20)
    score(lender, range(50))
    score(lender, range(100, 300), **options)
    assert known_rows(lender, range(50)) == 49


@pytest.mark.parametrize(("length", "top_k"), [(2, 0), (17, 1), (300, 20), (64, 1000)])
def test_a_full_tree_takes_no_more_than_its_size(length, top_k):
    size_bytes, rng = 2 << 20, np.random.default_rng(0)
    tracemalloc.start()
    lender = lender_of(size_bytes)
    for _ in range(3 * size_bytes // (2000 + 8 * length * top_k)):
        score(lender, [1000] * 9 + list(rng.integers(1000, 99_999, length)), top_k)
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.6 * size_bytes < held_bytes <= size_bytes

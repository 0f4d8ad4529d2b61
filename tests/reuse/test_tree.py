import random
import tracemalloc

import numpy as np
import pytest

from admission.cost.step import Output
from admission.reuse.blocks import BlockLedger
from admission.reuse.lender import Lender
from admission.reuse.run import Prompt
from admission.reuse.sheet import ScoreSheet


def lender_of(size_bytes):
    return Lender(BlockLedger(16, [], can_copy=False), size_bytes, step_tokens=400)


def sheet_for(tokens, top_k=1, **options):
    tokens = np.array(tokens, np.int32)
    return ScoreSheet(Prompt(tokens, tokens, 0, Output(top_k), **options), len(tokens))


def known_rows(lender, *args, **kwargs):
    return lender.offer(sheet_for(*args, **kwargs), now=1, num_waiting=1).end_row


def score(lender, *args, **kwargs):
    """Borrow what is known and compute the rest. Each row's score is its target."""
    sheet = sheet_for(*args, **kwargs)
    sheet.loan = lender.offer(sheet, now=1, num_waiting=1)
    run = lender.admit(sheet, now=1)
    targets, width = (
        sheet.prompt.tokens[1 + run.first_row :],
        1 + sheet.prompt.output.top_k,
    )
    run.scheduled = len(sheet.prompt.tokens)
    sheet.add_own_rows(run, len(targets))
    ids = targets[:, None].repeat(width, axis=1)
    ranks = targets.astype(np.int64)
    run.fill({"token_ids": ids, "logprobs": ids.astype(np.float32), "ranks": ranks})
    joined = sheet.joined()
    sheet.close()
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


def test_one_large_prompt_pushes_nothing_out():
    lender = lender_of(1 << 20)
    score(lender, range(50))
    score(lender, range(100, 300), top_k=1000)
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

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.cost.tiling import shortlist_columns
from admission.scoring import Head, Query, score
from tests.scoring.conftest import ThreadRanks, assert_right, problem

# Four units in the last place of a logit near 8.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.032, torch.bfloat16: 0.25}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("top_k", [0, 1, 20, 300])
def test_scores_equal_a_log_softmax(device, dtype, top_k):
    hidden, weight, targets = problem(70, 20_011, dtype=dtype, device=device)
    scores = score(hidden, weight, targets, top_k)
    assert_right(scores, hidden @ weight.T, targets, top_k, TOLERANCES[dtype])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    rows=st.integers(0, 80),
    vocab_size=st.sampled_from([1, 31, 32, 33, 100, 8192, 8193, 8225, 17_000]),
    top_k=st.sampled_from([-1, 0, 1, 2, 33, 256, 257, 5000]),
    workspace_mib=st.sampled_from([None, 2, 4]),
)
def test_any_shape(rows, vocab_size, top_k, workspace_mib):
    hidden, weight, targets = problem(rows, vocab_size, 8)
    top_k = min(top_k, vocab_size)
    scores = score(
        hidden, weight, targets, top_k, workspace_mib and workspace_mib << 20
    )
    assert_right(scores, hidden @ weight.T, targets, top_k % (vocab_size + 1))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_greedy_target_has_the_same_bits_in_both_places(device, dtype):
    hidden, weight, _ = problem(200, 9000, 256, dtype, device)
    best = (hidden @ weight.T).argmax(1)
    token_ids, logprobs, ranks = score(hidden, weight, best, top_k=5)
    assert logprobs[:, 1:][token_ids[:, 1:] == token_ids[:, :1]].equal(logprobs[:, 0])
    assert ranks.min() == 1


def test_ties_count_against_the_target():
    scores = score(torch.ones(1, 4), torch.ones(100, 4), torch.tensor([7]))
    assert scores.ranks.tolist() == [100]


def test_a_wide_top_k_survives_several_prunings():
    vocab_size, top_k = 90_001, 200
    assert shortlist_columns(top_k, vocab_size) < vocab_size / 3
    hidden, weight, targets = problem(9, vocab_size, 8)
    scores = score(hidden, weight, targets, top_k)
    assert_right(scores, hidden @ weight.T, targets, top_k)


def test_a_target_outside_the_vocabulary_scores_as_in_vllm():
    hidden, weight, _ = problem(2, 100)
    token_ids, logprobs, ranks = score(hidden, weight, torch.tensor([-100, 100]), 1)
    assert token_ids[:, 0].tolist() == [-100, 100]
    assert logprobs[:, 0].tolist() == [-torch.inf] * 2
    assert ranks.tolist() == [101, 101]
    assert token_ids[:, 1].tolist() == (hidden @ weight.T).argmax(1).tolist()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("per_row", [False, True], ids=["for all rows", "for each"])
def test_temperature_entropy_and_given_ids(device, dtype, per_row):
    hidden, weight, targets = problem(70, 20_011, dtype=dtype, device=device)
    temperature = torch.linspace(0.7, 2, 70, device=device) if per_row else 0.7
    given_ids = torch.randint(20_011, (70, 300) if per_row else (3,), device=device)
    options = {
        "given_ids": given_ids.int(),
        "temperature": temperature,
        "entropy": True,
    }
    scores = score(hidden, weight, targets, 5, **options)

    logits = ((hidden @ weight.T).double().T / temperature).T
    assert_right(scores, logits, targets, 5, TOLERANCES[dtype])
    truth = logits.log_softmax(1)
    close = {"rtol": 0, "atol": TOLERANCES[dtype], "check_dtype": False}
    expected = truth.gather(1, given_ids.expand(70, -1))
    torch.testing.assert_close(scores.given_logprobs, expected, **close)
    torch.testing.assert_close(scores.entropy, -(truth.exp() * truth).sum(1), **close)


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_an_extreme_temperature_gives_its_limit(device, temperature):
    hidden, weight, _ = problem(3, 100, device=device)
    best = (hidden @ weight.T).argmax(1)
    scores = score(hidden, weight, best, temperature=temperature, entropy=True)
    limit = pytest.approx([0 if temperature < 1 else 4.60517] * 3, abs=1e-4)
    assert scores.entropy.tolist() == limit
    assert (-scores.logprobs[:, 0]).tolist() == limit


def test_a_row_of_nan_spoils_no_other(device):
    hidden, weight, targets = problem(40, 20_011, device=device)
    sound = score(hidden, weight, targets, 5)
    hidden[7, 0] = torch.nan
    scores, others = score(hidden, weight, targets, 5), torch.arange(40) != 7
    assert scores.logprobs[7].isnan().all()
    assert all(a[others].equal(b[others]) for a, b in zip(scores, sound, strict=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 101}, "from 0 to the vocabulary size"),
        ({"top_k": 1.0}, "must be an integer"),
        ({"workspace_bytes": 10}, "need at least"),
        ({"targets": torch.zeros(3, dtype=torch.long)}, "3 targets for 2 rows"),
        ({"targets": [1, 2]}, "must be a tensor"),
        ({"weight": torch.zeros(100, 5)}, r"\[vocabulary, 32\]"),
        ({"weight": torch.zeros(100, 32).half()}, "must both be"),
        ({"temperature": 0}, "above 0"),
        ({"temperature": float("nan")}, "above 0"),
        ({"temperature": torch.tensor([1.0, -1.0])}, "above 0"),
        ({"temperature": torch.ones(3)}, r"one number or \[2\]"),
        ({"temperature": "1"}, "a number or a tensor"),
        ({"given_ids": torch.zeros(3, 1, dtype=torch.long)}, "3 rows, not 2"),
        ({"given_ids": torch.zeros(3)}, "given_ids must be int32"),
        ({"entropy": 1}, "True or False"),
    ],
)
def test_bad_input_is_named(change, message):
    given = dict(zip(("hidden", "weight", "targets"), problem(2, 100), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        score(**given | change)


@pytest.mark.parametrize("most_rows", [0, 4])
def test_a_rank_that_is_short_of_memory_retries_alone_or_fails_all(most_rows):
    class FullHead(Head):
        def write_logits(self, hidden, start, out):
            torch.empty((len(hidden) > most_rows) << 40, dtype=torch.uint8)
            super().write_logits(hidden, start, out)

    hidden, weight, targets = problem(50, 200)
    heads = [
        Head(weight[:100], 200, scale=0.5),
        FullHead(weight[100:], 200, 100, scale=0.5),
    ]
    for outcome in ThreadRanks(2).score(heads, hidden, Query(targets, 1)):
        if most_rows:
            assert_right(outcome.result(), hidden @ weight.T / 2, targets, 1)
        else:
            assert outcome.result() is None


def test_no_shape_waits_for_a_compile():
    from torch._dynamo.utils import counters

    score(*problem(1, 64))
    before = dict(counters["stats"])
    for rows, vocab_size, top_k in [(1, 32, 0), (2, 8192, 1), (700, 9001, 40)]:
        score(*problem(rows, vocab_size), top_k)
    assert dict(counters["stats"]) == before


def test_it_needs_neither_a_compiler_nor_vllm(tmp_path):
    program = """
import sys
sys.modules["vllm"] = None
import admission.headroom
from admission.scoring import score
from tests.scoring.conftest import assert_right, problem
hidden, weight, targets = problem(50, 9001)
assert_right(score(hidden, weight, targets, 3), hidden @ weight.T, targets, 3)
"""
    env = os.environ | {"CXX": "no-such-c++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "did not compile" in result.stderr

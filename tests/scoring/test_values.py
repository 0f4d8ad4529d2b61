import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.cost.scoring import HeadShape
from admission.cost.tiling import tiling_for
from admission.scoring import (
    Head,
    LogitsScorer,
    TiledScorer,
    is_allocation_failure,
    score,
)
from tests.scoring.conftest import assert_right, problem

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
    vocab_size, top_k = 70_001, 200
    assert tiling_for("cpu").shortlist_columns(top_k, vocab_size) < vocab_size / 3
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


@pytest.mark.parametrize("tiled", [True, False])
def test_bias_soft_cap_scale_and_named_ids(tiled):
    hidden, weight, targets = problem(40, 9001)
    bias, rows = torch.linspace(-1, 1, 9001), torch.arange(5, 40, 2)

    def logits_of(states):
        return 0.5 * 3 * ((states @ weight.T + bias) / 3).tanh()

    scorer = LogitsScorer(logits_of, HeadShape(9001, 32, 4))
    if tiled:
        scorer = TiledScorer(Head(weight, 9001, 0, bias, scale=0.5, soft_cap=3.0))
    logits = logits_of(hidden[rows])
    assert_right(
        scorer.score(hidden, rows, targets[rows], 4, 8), logits, targets[rows], 4
    )

    named = torch.tensor([0, 9000, -1]).expand(len(rows), 3)
    expected = logits.log_softmax(1)[:, [0, 9000, 0]].index_fill(
        1, torch.tensor(2), -torch.inf
    )
    torch.testing.assert_close(scorer.score_ids(hidden, rows, named, 8), expected)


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
    ],
)
def test_bad_input_is_named(change, message):
    given = dict(zip(("hidden", "weight", "targets"), problem(2, 100), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        score(**given | change)


class ThreadRanks:
    """Tensor-parallel ranks as threads, which note the largest tensor sent."""

    def __init__(self, size):
        self.size, self.most_sent = size, 0
        self.barrier = threading.Barrier(size, timeout=20)
        self.values = {}

    def exchange(self, value):
        self.values[threading.get_ident()] = value
        self.barrier.wait()
        values = [self.values[thread] for thread in sorted(self.values)]
        self.barrier.wait()
        return values

    def all_reduce(self, tensor):
        return sum(self.exchange(tensor.clone()))

    def all_gather(self, tensor):
        self.most_sent = max(self.most_sent, tensor.numel())
        return torch.cat(self.exchange(tensor))

    def least(self, value):
        return min(self.exchange(value))

    def score(self, heads, hidden, targets, top_k):
        def work(head):
            rows = torch.arange(len(hidden))
            return TiledScorer(head, self).score(hidden, rows, targets, top_k, 32)

        with ThreadPoolExecutor(self.size) as pool:
            return [pool.submit(work, head) for head in heads]


@pytest.mark.parametrize("top_k", [0, 5, 600])
def test_shards_exchange_no_logits(top_k):
    hidden, weight, targets = problem(50, 9500)
    edges = [(0, 9000), (9000, 9500), (9500, 9500)]  # the last is all padding
    ranks = ThreadRanks(3)
    heads = [Head(weight[start:end], 9500, start) for start, end in edges]
    for outcome in ranks.score(heads, hidden, targets, top_k):
        assert_right(outcome.result(), hidden @ weight.T, targets, top_k)
    assert ranks.most_sent <= 50 * (3 + 2 * top_k)


def test_one_rank_out_of_memory_fails_all_and_strands_none():
    class FullHead(Head):
        def write_logits(self, hidden, start, out):
            torch.empty(1 << 40, dtype=torch.uint8)

    hidden, weight, targets = problem(50, 200)
    heads = [Head(weight[:100], 200), FullHead(weight[100:], 200, 100)]
    for outcome in ThreadRanks(2).score(heads, hidden, targets, 1):
        assert is_allocation_failure(outcome.exception())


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

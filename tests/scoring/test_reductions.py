"""Both reductions against float64, on logits chosen to be awkward.

Without a GPU, Triton's kernels run in its interpreter. The logits are exact in any
order of summation, so ranks must be equal and ties abound.
"""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from admission.scoring import Head, ModelHead, Query, Scorer
from tests.scoring.conftest import (
    ThreadRanks,
    WideningMatmul,
    logits_of,
    needs_gpu,
    needs_interpreter,
    scorer_for,
)

INF, NAN = torch.inf, torch.nan
ODD = 8192 + 1035  # a band, a vector for every lane, and part of one more

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, on NaN


class Way(NamedTuple):
    device: str  # of the tensors
    changes: dict  # to the scorer's shape


WAYS = {
    "torch": Way("cpu", {}),
    "triton": Way("cpu", {"device": "cuda"}),
    "gpu without kernels": Way("cpu", {"device": "cuda", "lacks_kernels": True}),
    "gpu": Way("cuda", {}),
}
MARKS = {"triton": needs_interpreter, "gpu": needs_gpu}


@pytest.fixture(params=[pytest.param(name, marks=MARKS.get(name, ())) for name in WAYS])
def way(request, monkeypatch):
    # Lets a small chunk cut a small vocabulary into several tiles.
    monkeypatch.setattr("admission.cost.tiling.MIN_GPU_BANDS", 1)
    return WAYS[request.param]


def whole_numbers(way, rows, vocab_size=ODD, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rows)
    hidden = torch.randint(-2, 3, (rows, 16), generator=generator)
    weight = torch.randint(-2, 3, (vocab_size, 16), generator=generator) / 4
    targets = torch.randint(vocab_size, (rows,), generator=generator)
    head = Head(weight.to(way.device, dtype), vocab_size)
    return hidden.to(way.device, dtype), head, targets.to(way.device)


def every_option(targets, top_k, vocab_size=ODD):
    rows, device = len(targets), targets.device
    given = torch.tensor([0, vocab_size - 1, -1, vocab_size, 2**32], device=device)
    given = torch.cat((given.expand(rows, -1), targets[:, None]), dim=1)
    temperatures = torch.linspace(0.5, 2, rows, device=device)
    return Query(targets, top_k, given, temperatures, entropy=True)


def assert_exact(scores, logits, query):
    vocab_size, top_k = logits.shape[1], query.top_k
    scaled = logits.double()
    if query.temperatures is not None:
        scaled = scaled / query.temperatures[:, None]
    logprobs = scaled.log_softmax(1)
    truth = scaled if query.raw_logits else logprobs

    def look_up(table, ids):
        inside = ids.clamp(0, vocab_size - 1).long()
        return table.gather(1, inside).masked_fill(inside != ids, -INF)

    def assert_close(ours, theirs):
        options = {"rtol": 1e-6, "atol": 1e-4, "equal_nan": True}
        torch.testing.assert_close(ours, theirs.float(), **options)

    token_ids, values, ranks = scores
    assert token_ids[:, 0].equal(query.targets.int())
    for row in token_ids[:, 1:].tolist():
        assert len({token for token in row if 0 <= token < vocab_size}) == top_k
    assert_close(values, look_up(truth, token_ids))
    assert_close(values[:, 1:], truth.topk(top_k).values)
    counts = (logits >= look_up(logits, query.targets[:, None])).sum(1)
    is_known = (query.targets >= 0) & (query.targets < vocab_size)
    assert ranks.equal(counts.where(is_known, vocab_size + 1))
    if query.given_ids is not None:
        assert_close(scores.given_logprobs, look_up(truth, query.given_ids))
    if query.entropy:
        assert_close(scores.entropy, torch.special.entr(logprobs.exp()).sum(1))
    assert (scores.entropy is None) != query.entropy


@pytest.mark.parametrize("top_k", [0, 1, 20, 100, 300])
def test_each_size_of_top_k(way, top_k):
    hidden, head, targets = whole_numbers(way, 2)
    query = Query(targets, top_k)
    scores = scorer_for(head, **way.changes).score(hidden, query, chunk_rows=2)
    assert_exact(scores, logits_of(head, hidden), query)


@pytest.mark.parametrize("tiled", [True, False], ids=["tiled", "model"])
@pytest.mark.parametrize("top_k", [3, 260])
@pytest.mark.parametrize("raw_logits", [False, True], ids=["logprobs", "logits"])
def test_every_option_with_a_bias_a_cap_and_a_scale(way, tiled, top_k, raw_logits):
    hidden, head, targets = whole_numbers(way, 5)
    bias = (torch.arange(ODD, device=way.device) % 5) / 4
    head = replace(head, bias=bias, soft_cap=6, scale=0.5)
    positions = torch.tensor([4, 0, 2], device=way.device)
    query = every_option(targets[:3], top_k)
    query = query._replace(positions=positions, raw_logits=raw_logits)
    scores = scorer_for(head, tiled, **way.changes).score(hidden, query, chunk_rows=2)
    assert_exact(scores, logits_of(head, hidden[positions]), query)
    assert scores.given_logprobs[:, -1].equal(scores.logprobs[:, 0])


def awkward_rows():
    noise = (
        torch.randint(-20, 20, (ODD,), generator=torch.Generator().manual_seed(0)) / 4
    )
    few = torch.full((ODD,), -INF).index_fill(0, torch.tensor([2, 5000, ODD - 1]), 1)
    late = noise.masked_fill(torch.arange(ODD) < 8200, -INF)
    return {
        "all equal": (torch.ones(ODD), 7),
        "ascending": (torch.arange(ODD) / 512, 100),
        "descending": (torch.arange(ODD) / -512, 0),
        "fewer finite than k": (few, 5000),
        "a target at -inf": (few, 9000),
        "a first band of -inf": (late, 9000),
        "masked with the lowest float": (few.clamp_min(torch.finfo().min), 2),
        "far from zero": (noise - 4096, 9),
        "all NaN": (torch.full((ODD,), NAN), 3),
        "one NaN": (noise.index_fill(0, torch.tensor(8500), NAN), 3),
        "all -inf": (torch.full((ODD,), -INF), 3),
        "a negative target": (noise, -100),
        "a target past the end": (noise, ODD),
    }


@pytest.mark.parametrize("name", awkward_rows())
def test_an_awkward_row_in_tiles(way, name):
    row, target = awkward_rows()[name]
    # The bias is the row.
    zeros = torch.zeros(ODD, 1, device=way.device)
    head = Head(zeros, ODD, bias=row.to(way.device))
    query = every_option(torch.tensor([target], device=way.device), 5)
    query = query._replace(temperatures=None)
    scores = scorer_for(head, **way.changes).score(zeros[:1], query, chunk_rows=1)
    assert_exact(scores, head.bias[None], query)


def test_awkward_rows_of_a_model_spoil_no_other_and_are_only_read(way):
    rows, targets = zip(*awkward_rows().values(), strict=True)
    # As vLLM's are: a view that leaves out the vocabulary's padding.
    padded = torch.full((len(rows), ODD + 53), NAN, device=way.device)
    logits = padded[:, :ODD].copy_(torch.stack(rows))
    before = padded.clone()
    head = ModelHead(lambda hidden: logits, ODD, torch.float32)
    shape = replace(Head(logits.T, ODD).shape(), tiled=False, **way.changes)
    query = every_option(torch.tensor(targets, device=way.device), 5)
    query = query._replace(temperatures=query.temperatures + 0.5)
    assert_exact(Scorer(head, shape).score(logits, query, 16), logits, query)
    assert padded.view(torch.int32).equal(before.view(torch.int32))


@pytest.mark.parametrize("vocab_size", [1, 15, 32, 257, 1025])
def test_k_is_the_whole_of_a_small_vocabulary(way, vocab_size):
    hidden, head, targets = whole_numbers(way, 2, vocab_size)
    query = every_option(targets, vocab_size, vocab_size)
    scores = scorer_for(head, **way.changes).score(hidden, query, chunk_rows=64)
    assert_exact(scores, logits_of(head, hidden), query)


def test_every_budget_gives_the_same_bits(way):
    hidden, head, targets = whole_numbers(way, 3, 3 * 8192 - 100)
    query = every_option(targets, 4, head.vocab_size)
    scorer = scorer_for(head, **way.changes)
    first, *others = (scorer.score(hidden, query, rows) for rows in (1, 2, 3, 6, 4096))
    assert_exact(first, logits_of(head, hidden), query)
    for other in others:
        assert all(map(torch.equal, first, other))
        assert first.entropy.equal(other.entropy)


def test_a_target_in_the_top_k_has_the_same_bits_in_both_places(way):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(n, 300, generator=generator) for n in (4, ODD))
    head = Head(weight.to(way.device) / 8, ODD, soft_cap=30, scale=0.7)
    hidden = hidden.to(way.device)
    query = every_option(logits_of(head, hidden).argmax(1), 2)
    scores = scorer_for(head, **way.changes).score(hidden, query, chunk_rows=4)
    assert scores.token_ids[:, 1].equal(scores.token_ids[:, 0])
    assert scores.logprobs[:, 1].equal(scores.logprobs[:, 0])
    assert scores.ranks.tolist() == [1] * 4


@pytest.mark.parametrize("widens", [False, True], ids=["float16", "float32 head"])
def test_a_16_bit_model(way, widens):
    hidden, head, targets = whole_numbers(way, 2, dtype=torch.float16)
    head = replace(head, bias=head.weight[:, 0].contiguous(), scale=1.1, widens=widens)
    query = every_option(targets, 5)
    with WideningMatmul():
        scores = scorer_for(head, **way.changes).score(hidden, query, chunk_rows=2)
    assert_exact(scores, logits_of(head, hidden), query)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_model_may_change_the_type_of_its_logits(way, dtype):
    hidden, head, targets = whole_numbers(way, 2, 2000, torch.float16)
    scorer = scorer_for(head, tiled=False, **way.changes)
    logits = logits_of(head, hidden).to(dtype)
    scorer.head = replace(scorer.head, compute_logits=lambda hidden: logits)
    query = Query(targets, 5)
    assert_exact(scorer.score(hidden, query, 2), logits, query)


@pytest.mark.parametrize(
    ("vocab_size", "size", "width", "top_k"),
    # In the first, the third shard is smaller than k and the fourth is all padding.
    # In the last, the head has more padding than usual.
    [(35, 4, 16, 20), (2 * ODD, 2, 9248, 0), (2 * ODD, 2, 9248, 5), (600, 2, 384, 300)],
)
def test_shards_exchange_no_logits(way, vocab_size, size, width, top_k):
    hidden, head, targets = whole_numbers(way, 3, vocab_size)
    head = replace(head, soft_cap=6)
    heads = [
        replace(head, weight=head.weight[start : start + width], vocab_start=start)
        for start in range(0, size * width, width)
    ]
    targets[0] = vocab_size - 1
    query, ranks = every_option(targets, top_k, vocab_size), ThreadRanks(size)
    for outcome in ranks.score(heads, hidden, query, 2, **way.changes):
        assert_exact(outcome.result(), logits_of(head, hidden), query)
    assert ranks.most_sent <= 3 * (5 + 2 * top_k + query.given_ids.shape[1])

"""What a call costs a GPU in launches and memory, counted without one."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch

from admission.cost.scoring import (
    full_speed_rows,
    needed_chunk,
    result_bytes,
    scoring_bytes,
)
from admission.cost.step import largest_chunk
from admission.cost.tiling import HeadShape
from admission.scoring import ModelHead, Scorer
from tests.scoring.conftest import scorer_for
from tests.scoring.fake_cuda import fake_problem, watch_scoring

MIB = 1 << 20
HEADS = [(128_256, 4096), (151_936, 1024), (50_257, 768), (262_147, 2560)]
UPLOAD = 1  # an engine's one copy of a job's arrays to the device


def at_full_speed(head, hidden, query):
    scorer = scorer_for(head)
    chunk_rows = full_speed_rows(scorer.shape, query.top_k)
    chunk_rows = needed_chunk(scorer.shape, len(query.targets), query.top_k, chunk_rows)
    return watch_scoring(scorer, hidden, query, chunk_rows)


@pytest.mark.parametrize(("vocab_size", "hidden_size"), HEADS)
@pytest.mark.parametrize("widens", [False, True], ids=["bfloat16", "float32 head"])
def test_two_launches_a_tile_and_ten_more(vocab_size, hidden_size, widens):
    for rows, top_k in [(1, 0), (20, 1), (128, 256), (3000, 20), (8192, 128)]:
        with fake_problem(rows, vocab_size, hidden_size, top_k) as (
            hidden,
            head,
            query,
        ):
            head = replace(head, widens=widens, soft_cap=30.0)
            watch = at_full_speed(head, hidden, query)
        launches = watch.launches.total() + UPLOAD
        # The last few columns of an odd vocabulary are a tile of their own.
        assert launches <= 2 * watch.launches["mm"] + 10
        assert watch.launches["mm"] <= 2 + rows * vocab_size * head.dtype.itemsize / (
            32 * MIB
        )
        assert rows > 128 or launches <= 16
        assert watch.largest_bytes <= 64 * MIB
        assert rows < 8192 or watch.largest_bytes == 64 * MIB


@pytest.mark.parametrize("rows", [20, 2000])
def test_temperature_entropy_and_given_ids_add_no_launch(rows):
    with fake_problem(rows, 151_936, 1024, 20) as (hidden, head, query):
        asks_more = query._replace(
            given_ids=torch.empty(rows, 500, dtype=torch.int64),
            temperatures=torch.empty(rows),
            entropy=True,
        )
        plain, more = (at_full_speed(head, hidden, q) for q in (query, asks_more))
    assert more.launches == plain.launches


def scorer_through_the_model(head):
    """As vLLM's head does, it multiplies by a padded weight and drops the padding."""
    shape = replace(head.shape(), tiled=False)
    weight = head.weight.new_empty(shape.padded_vocab_size, shape.hidden_size)
    own = ModelHead(
        lambda hidden: (hidden @ weight.T)[:, : head.vocab_size],
        head.vocab_size,
        head.dtype,
    )
    return Scorer(own, shape)


def test_the_models_own_head_goes_through_the_same_kernel():
    with fake_problem(2048, 50_257, 768, 20) as (hidden, head, query):
        watch = watch_scoring(scorer_through_the_model(head), hidden, query, 1024)
    assert watch.launches == {
        "index_select": 2,
        "mm": 2,
        "reduce_tile": 2,
        "finish_rows": 1,
    }


@pytest.mark.parametrize("way", ["tiled", "model", "no kernels"])
@pytest.mark.parametrize(
    ("vocab_size", "dtype"),
    [(32_000, torch.bfloat16), (151_937, torch.float32)],
    ids=str,
)
def test_the_estimate_covers_every_tensor(way, vocab_size, dtype):
    for rows, top_k in itertools.product([1, 45, 600], [0, 20, 1000, 20_000]):
        with fake_problem(rows, vocab_size, 512, top_k, dtype) as (hidden, head, query):
            scorer = (
                scorer_for(head) if way == "tiled" else scorer_through_the_model(head)
            )
            if way == "no kernels":
                scorer = Scorer(scorer.head, replace(scorer.shape, lacks_kernels=True))
            chunk_rows = full_speed_rows(scorer.shape, top_k)
            peak = watch_scoring(scorer, hidden, query, chunk_rows).peak_bytes
        estimate = scoring_bytes(scorer.shape, rows, chunk_rows, top_k)
        estimate += result_bytes(rows, top_k)
        assert peak <= estimate, (rows, top_k)
        # It also counts what does not show here: a sort's scratch at the widest k,
        # and the copy of an odd vocabulary's logits that a model has not padded.
        is_tight = way == "tiled" or (way == "model" and vocab_size == 32_000)
        if is_tight and top_k <= 1000 and peak > 8 * MIB:
            assert estimate <= 1.25 * peak, (rows, top_k)


def test_a_budget_takes_the_tile_down_to_1_mib():
    with fake_problem(200, 32_000, 64, 20) as (hidden, head, query):
        scorer = scorer_for(head)
        for budget in (1.2 * MIB, 8 * MIB, 16 * MIB):
            cost = partial(scoring_bytes, scorer.shape, 200, top_k=20)
            chunk_rows = largest_chunk(full_speed_rows(scorer.shape, 20), cost, budget)
            watch = watch_scoring(scorer, hidden, query, chunk_rows)
            assert watch.peak_bytes <= budget + result_bytes(200, 20)
            assert watch.largest_bytes >= 0.95 * MIB


def test_a_streams_first_matmul_is_charged_for_the_workspace_of_cublas():
    shape = HeadShape(32_000, 64, 2, device="cuda")
    first = replace(shape, is_first_matmul=True)
    assert scoring_bytes(first, 1, 1, 0) - scoring_bytes(shape, 1, 1, 0) >= 32 * MIB

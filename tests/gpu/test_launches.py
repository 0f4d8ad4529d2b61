"""What a scoring call costs a GPU in launches, waits and memory."""

import itertools
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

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
from admission.scoring import Head, ModelHead, Query, Scorer
from tests import phantom
from tests.gpu.conftest import needs_phantom
from tests.peaks import peak_bytes
from tests.scoring.conftest import scorer_for

pytestmark = needs_phantom

MIB = 1 << 20
HEADS = [(128_256, 4096), (151_936, 1024), (50_257, 768), (262_147, 2560)]
UPLOAD = 1  # an engine's one copy of a job's arrays to the device


class Cost(NamedTuple):
    launches: int
    tile_bytes: list[int]  # of each matmul
    peak_bytes: int


def problem(rows, vocab_size, hidden_size, top_k, dtype=torch.bfloat16):
    """Hidden states, a head, and a query whose rows are scattered as in a step."""
    ids = torch.empty(rows, dtype=torch.int64, device="cuda")
    return (
        ids.new_empty(2 * rows, hidden_size, dtype=dtype),
        Head(ids.new_empty(vocab_size, hidden_size, dtype=dtype), vocab_size),
        Query(ids, top_k, positions=ids),
    )


def cost_of(scorer, hidden, query, chunk_rows):
    score = partial(scorer.score, hidden, query, chunk_rows)
    score()  # compiles, and gives cuBLAS its workspace
    tiles, multiply = [], Head._multiply

    def note_tile(head, hidden, columns, out):
        tiles.append(out.nbytes)
        multiply(head, hidden, columns, out)

    launches, waits = phantom.launches(), phantom.waits()
    with mock.patch.object(Head, "_multiply", note_tile):
        peak = peak_bytes(score, "cuda")
    assert phantom.waits() == waits
    return Cost(phantom.launches() - launches, tiles, peak)


def at_full_speed(head, hidden, query):
    scorer = scorer_for(head)
    chunk_rows = full_speed_rows(scorer.shape, query.top_k)
    chunk_rows = needed_chunk(scorer.shape, len(query.targets), query.top_k, chunk_rows)
    return cost_of(scorer, hidden, query, chunk_rows)


@pytest.mark.parametrize(("vocab_size", "hidden_size"), HEADS)
@pytest.mark.parametrize("widens", [False, True], ids=["bfloat16", "float32 head"])
def test_two_launches_a_tile_and_ten_more(vocab_size, hidden_size, widens):
    for rows, top_k in [(1, 0), (20, 1), (128, 256), (3000, 20), (8192, 128)]:
        hidden, head, query = problem(rows, vocab_size, hidden_size, top_k)
        head = replace(head, widens=widens, soft_cap=30.0)
        launches, tiles, _ = at_full_speed(head, hidden, query)
        # The last few columns of an odd vocabulary are a tile of their own.
        assert len(tiles) < launches + UPLOAD <= 2 * len(tiles) + 10
        assert len(tiles) <= 2 + rows * vocab_size * head.dtype.itemsize / (32 * MIB)
        assert rows > 128 or launches + UPLOAD <= 16
        assert max(tiles) <= 64 * MIB
        assert rows < 8192 or max(tiles) == 64 * MIB


@pytest.mark.parametrize("rows", [20, 2000])
def test_temperature_entropy_and_given_ids_add_no_launch(rows):
    hidden, head, query = problem(rows, 151_936, 1024, 20)
    asks_more = query._replace(
        given_ids=query.targets.new_empty(rows, 500),
        temperatures=torch.empty(rows, device="cuda"),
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
    hidden, head, query = problem(2048, 50_257, 768, 20)
    cost = cost_of(scorer_through_the_model(head), hidden, query, 1024)
    # For each chunk a gather, a matmul and a reduction, and one launch at the end.
    assert cost.launches == 2 * 3 + 1


@pytest.mark.parametrize("way", ["tiled", "model", "no kernels"])
@pytest.mark.parametrize(
    ("vocab_size", "dtype"),
    [(32_000, torch.bfloat16), (151_937, torch.float32)],
    ids=str,
)
def test_the_estimate_covers_the_allocator_s_peak(way, vocab_size, dtype):
    for rows, top_k in itertools.product([1, 45, 600], [0, 20, 1000, 20_000]):
        hidden, head, query = problem(rows, vocab_size, 512, top_k, dtype)
        scorer = scorer_for(head) if way == "tiled" else scorer_through_the_model(head)
        if way == "no kernels":
            scorer = Scorer(scorer.head, replace(scorer.shape, lacks_kernels=True))
        chunk_rows = full_speed_rows(scorer.shape, top_k)
        peak = cost_of(scorer, hidden, query, chunk_rows).peak_bytes
        estimate = scoring_bytes(scorer.shape, rows, chunk_rows, top_k)
        estimate += result_bytes(rows, top_k)
        assert peak <= estimate, (rows, top_k)
        # It also allows for a sort's scratch at the widest k, and for the copy of an
        # odd vocabulary's logits that a model has not padded.
        is_tight = way == "tiled" or (way == "model" and vocab_size == 32_000)
        if is_tight and top_k <= 1000 and peak > 8 * MIB:
            assert estimate <= 1.25 * peak, (rows, top_k)


def test_a_budget_takes_the_tile_down_to_1_mib():
    hidden, head, query = problem(200, 32_000, 64, 20)
    scorer = scorer_for(head)
    for budget in (1.2 * MIB, 8 * MIB, 16 * MIB):
        cost = partial(scoring_bytes, scorer.shape, 200, top_k=20)
        chunk_rows = largest_chunk(full_speed_rows(scorer.shape, 20), cost, budget)
        _, tiles, peak = cost_of(scorer, hidden, query, chunk_rows)
        assert peak <= budget + result_bytes(200, 20)
        assert max(tiles) >= 0.95 * MIB


def test_a_streams_first_matmul_is_charged_for_the_workspace_of_cublas():
    shape = HeadShape(32_000, 64, 2, device="cuda")
    hidden, head, _ = problem(8, 32_000, 64, 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        peak = peak_bytes(lambda: hidden @ head.weight[:64].T, "cuda")
    first = replace(shape, is_first_matmul=True)
    assert scoring_bytes(shape, 1, 1, 0) < peak <= scoring_bytes(first, 1, 1, 0)

"""The cost model against the allocator's own record."""

import itertools

import pytest
import torch

from admission.cost.scoring import (
    full_speed_rows,
    needed_chunk,
    result_bytes,
    scoring_bytes,
)
from admission.cost.tiling import HeadShape, tile_for
from admission.scoring import Head, Query, score
from tests.peaks import peak_bytes
from tests.scoring.conftest import needs_gpu, problem, scorer_for

MIB = 1 << 20


@pytest.mark.parametrize("tiled", [True, False], ids=["tiled", "logits"])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)
@pytest.mark.parametrize(
    "vocab_size", [32_000, pytest.param(151_937, marks=pytest.mark.slow)]
)
def test_it_is_never_low_and_within_a_quarter_above_8_mib(
    device, vocab_size, dtype, tiled
):
    misses = []
    for rows, top_k in itertools.product(
        [1, 45, 600], [0, 1, 20, 128, 1000, vocab_size]
    ):
        if top_k == vocab_size and rows > 45:
            continue
        hidden, weight, targets = problem(rows, vocab_size, 64, dtype, device)
        scorer = scorer_for(Head(weight, vocab_size), tiled)
        scorer.warm_up()
        if device == "cuda":  # as an engine's start-up does, give cuBLAS its workspace
            score(hidden, weight, targets)
        chunk = full_speed_rows(scorer.shape, top_k)
        arguments = (
            hidden,
            Query(targets, top_k, positions=torch.arange(rows, device=device)),
            chunk,
        )
        measured = peak_bytes(lambda s=scorer, a=arguments: s.score(*a), device)
        estimate = scoring_bytes(scorer.shape, rows, chunk, top_k) + result_bytes(
            rows, top_k
        )
        if estimate < measured or (measured > 8 * MIB and estimate > 1.25 * measured):
            misses.append(
                (rows, top_k, round(estimate / MIB, 1), round(measured / MIB, 1))
            )
    assert not misses


@needs_gpu
def test_a_first_call_on_a_stream_leaves_room_for_the_workspace_of_cublas():
    inputs, limit = problem(3000, 50_000, 256, torch.bfloat16, "cuda"), 48 * MIB
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        measured = peak_bytes(lambda: score(*inputs, 20, limit), "cuda")
    assert measured <= limit + result_bytes(3000, 20)


@pytest.mark.parametrize("top_k", [0, 20, 1000])
def test_a_workspace_is_kept_to(device, top_k):
    hidden, weight, targets = problem(300, 50_000, 256, torch.bfloat16, device)
    limit = 4 * MIB if device == "cpu" else 16 * MIB
    score(hidden, weight, targets)
    measured = peak_bytes(lambda: score(hidden, weight, targets, top_k, limit), device)
    assert measured <= limit + result_bytes(300, top_k)


@pytest.mark.parametrize("itemsize", [2, 4])
def test_rows_that_fit_the_chunk_are_one_matmul(itemsize):
    shape = HeadShape(32_000, 64, itemsize)
    for rows in range(1, 513):
        chunk_rows = needed_chunk(shape, rows, 1, full_speed_rows(shape, 1))
        assert tile_for(shape, rows, chunk_rows, 1).rows >= rows

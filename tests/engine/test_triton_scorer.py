"""A real engine whose scorer is the GPU's kernels, run by Triton's interpreter."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest

from admission.engine.worker import head
from tests.scoring.conftest import needs_interpreter, spoiled
from tests.support import (
    assert_matches_transformers,
    generate,
    guarded,
    metric,
    random_tokens,
    scoring,
)

pytestmark = needs_interpreter

PROMPTS = [random_tokens(12, seed=seed) for seed in range(3)]
TOP_KS = [0, 1, 20]


@contextmanager
def with_triton(model):
    shape_of = head.shape_here

    def on_a_gpu(*args, **kwargs):
        return replace(shape_of(*args, **kwargs), device="cuda")

    with mock.patch.object(head, "shape_here", on_a_gpu), guarded(model) as llm:
        yield llm


def assert_right(llm, model):
    outputs = generate(llm, PROMPTS, [scoring(top_k) for top_k in TOP_KS])
    for output, top_k in zip(outputs, TOP_KS, strict=True):
        assert_matches_transformers(output, model, top_k)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_it_gives_transformers_values(models, name):
    with with_triton(models(name)) as llm:
        assert metric(llm, "info", scorer="triton") == 1
        assert_right(llm, models(name))


def test_with_a_spoiled_kernel_start_up_falls_back_and_the_answers_are_right(models):
    with (
        spoiled("reduce_tile", "width", lambda width: width - 8, SLOTS=32),
        mock.patch.object(head.logger, "warning") as warning,
        with_triton(models("llama")) as llm,
    ):
        assert "k=32 and entropy=False disagrees" in str(warning.call_args)
        assert metric(llm, "info", scorer="vllm") == 1
        assert_right(llm, models("llama"))

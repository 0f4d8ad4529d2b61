"""Model families, features and executors against stock, with mixed requests."""

import pytest
import torch
from PIL import Image
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

import admission
from tests.support import (
    NGRAM,
    assert_same_outputs,
    core_of,
    engine,
    generate,
    guarded,
    metric,
    plain,
    random_tokens,
    reuse_every_token,
    scoring,
    seal,
    set_policy,
    stock_outputs,
)
from tests.support.models import IMAGE_TOKEN_ID

slow = pytest.mark.slow
SMALL = {
    "block_size": 16,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 16,
    "max_model_len": 2048,
}
SPLITTING = "scoring: {max_rows_per_step: 40}"
STEM = random_tokens(150)
MIXED = [
    ([*STEM, 20], scoring(3, max_tokens=4, logprobs=2)),
    (random_tokens(30, seed=1), plain(8)),
    ([*STEM, 21], scoring(1)),
    (STEM[:70], plain(8, temperature=0.8, top_p=0.9, seed=3)),
    (random_tokens(90, seed=2), scoring(0, prompt_logprob_start=40)),
    (STEM[:9], plain(8, structured_outputs=StructuredOutputsParams(regex="[a-f]{40}"))),
]


def assert_parity(model, requests=MIXED, stock_changes=None, **options):
    """Split across steps, then from the cache, then whole. Returns if it was tiled."""
    prompts, params = map(list, zip(*requests, strict=True))
    options = SMALL | options
    expected = stock_outputs(model, prompts, params, **options | (stock_changes or {}))
    with guarded(model, **options) as llm:
        seal(llm)
        reuse_every_token(llm)
        for policy in (SPLITTING, "", "cache: {size: 0}"):
            set_policy(llm, policy)
            assert_same_outputs(generate(llm, prompts, params), expected)
        assert metric(llm, "decisions_total", action="split") > 0
        assert metric(llm, "scored_rows_total", source="cache") > 0
        return core_of(llm).scheduler.controller.shapes.head.tiled


@pytest.mark.parametrize(
    "family",
    [
        "gemma2",
        "phi",
        "padded",
        "hybrid",
        "delta",
        *(
            pytest.param(name, marks=slow)
            for name in ("llama", "qwen", "cohere", "granite", "gpt2", "moe")
        ),
    ],
)
def test_model_families(models, family):
    assert assert_parity(models(family), enable_prefix_caching=True)


@pytest.mark.parametrize(
    "options",
    [
        {"async_scheduling": False},
        {"scheduling_policy": "priority"},
        {"pipeline_parallel_size": 2},
        pytest.param({"tensor_parallel_size": 2}, marks=slow),
        pytest.param({"env": {"ADMISSION_TESTBED_WARMUP": "1"}}, marks=slow),
    ],
    ids=str,
)
def test_engine_options(models, options):
    assert_parity(models("llama"), **options)


@slow
@pytest.mark.parametrize("family", ["padded", "phi", "gemma2"])
def test_sharded_heads(models, family):
    assert assert_parity(models(family), tensor_parallel_size=2)


def test_speculation_against_a_run_without_it(models):
    lengths = [457, 512, 513, 1714]
    requests = [
        ((random_tokens(9, seed=n) * 200)[:n], scoring(1, max_tokens=8))
        for n in lengths
    ]
    without = {"speculative_config": None}
    assert_parity(
        models("llama"), requests + MIXED[:3], without, speculative_config=NGRAM
    )


@pytest.mark.slow
def test_speculating_decodes_take_turns_in_a_small_budget(models):
    prompts = [random_tokens(5, seed=seed) * 6 for seed in range(12)]
    expected = stock_outputs(models("llama"), prompts, plain(12), **SMALL)
    with guarded(models("llama"), speculative_config=NGRAM, **SMALL) as llm:
        set_policy(llm, "memory: {budget: 150KiB}")
        assert_same_outputs(generate(llm, prompts, plain(12)), expected)
        assert metric(llm, "decisions_total", action="defer") > 0


@pytest.mark.parametrize("whole_items", [False, True])
def test_images(models, whole_items):
    def request(colour):
        tokens = [*STEM[:30], IMAGE_TOKEN_ID, *STEM[30:80]]
        image = Image.new("RGB", (32, 32), colour)
        return {
            "prompt_token_ids": tokens,
            "multi_modal_data": {"image": image},
        }, scoring(2)

    requests = [request("red"), request("blue"), request("red"), *MIXED[:2]]
    assert_parity(models("multimodal"), requests, disable_chunked_mm_input=whole_items)


def test_prompt_embeddings(models):
    embeds = torch.randn(2, 90, 64, generator=torch.Generator().manual_seed(0))
    requests = [({"prompt_embeds": each}, plain(4, logprobs=2)) for each in embeds]
    assert_parity(models("llama"), requests + MIXED[:3], enable_prompt_embeds=True)


def test_beam_search_and_chat(models):
    results = []
    for start in (engine, guarded):
        with start(models("llama"), **SMALL) as llm:
            params = BeamSearchParams(beam_width=3, max_tokens=5)
            (beams,) = llm.beam_search([{"prompt_token_ids": STEM[:20]}], params)
            messages = [{"role": "user", "content": "héllo 世界"}]
            chats = llm.chat([messages] * 2, scoring(2, max_tokens=3), use_tqdm=False)
            results.append(([beam.tokens for beam in beams.sequences], chats))
    assert results[1][0] == results[0][0]
    assert_same_outputs(results[1][1], results[0][1])


def test_it_stands_aside_for_a_pooling_model(models):
    vectors = []
    for start in (engine, guarded):
        with start(models("llama"), runner="pooling") as llm:
            assert not isinstance(core_of(llm).scheduler, admission.Scheduler)
            vectors.append(llm.embed([STEM], use_tqdm=False)[0].outputs.embedding)
    assert vectors[0] == vectors[1]

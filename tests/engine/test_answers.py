"""The same answers as stock and as transformers, whatever is asked and the budget."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support import (
    assert_matches_transformers,
    assert_same_outputs,
    core_of,
    engine,
    finish,
    generate,
    guarded,
    metric,
    plain,
    random_tokens,
    scoring,
    set_policy,
    stock_outputs,
    submit,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
UNCACHED = "cache: {size: 0}\n"
POLICIES = [
    "",
    "memory: {budget: 4MiB}",
    "memory: {budget: 2MiB}",
    "scoring: {max_chunk_rows: 7, max_rows_per_step: 50}",
]
SMALL = {"max_logprobs": -1, "max_num_batched_tokens": 128, "block_size": 16}
PROMPT = random_tokens(300)
NAMED = np.random.default_rng(0).integers(-1, 2048, (299, 3))
REQUESTS = {
    "k=0": (PROMPT, scoring(0)),
    "k=300": (PROMPT, scoring(300)),
    "k=-1": (PROMPT[:20], scoring(-1)),
    "one token": (PROMPT[:1], scoring(2)),
    "two tokens": (PROMPT[:2], scoring(2)),
    "a step and one token": (PROMPT[:129], scoring(2)),
    "start": (PROMPT, scoring(2, prompt_logprob_start=150)),
    "start at the end": (PROMPT, scoring(2, prompt_logprob_start=298)),
    "ids": (PROMPT, scoring(None, prompt_logprob_token_ids=NAMED)),
    "ids, k and start": (
        PROMPT,
        scoring(4, prompt_logprob_token_ids=NAMED[200:], prompt_logprob_start=200),
    ),
    "n=3": (PROMPT, scoring(2, n=3, temperature=1, seed=1, max_tokens=4, logprobs=2)),
    "plain": (PROMPT, plain(5)),
}


def real_prompts(model):
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(TEXT[:2500])
    return [tokens[:140], tokens[140:200], tokens[200:205]]


def target_logprobs(outputs):
    rows = (row for output in outputs for row in output.prompt_logprobs[1:])
    return np.array([next(iter(row.values())).logprob for row in rows])


@pytest.mark.parametrize(
    "model", [SMOL, pytest.param("openai-community/gpt2", marks=pytest.mark.slow)]
)
def test_real_models_in_float32(model):
    prompts, options = real_prompts(model), {"dtype": "float32", "max_model_len": 512}
    expected = stock_outputs(model, prompts, scoring(5), **options)
    with guarded(model, **options) as llm:
        for policy in POLICIES:
            set_policy(llm, UNCACHED + policy)
            outputs = generate(llm, prompts, scoring(5))
            assert_same_outputs(outputs, expected)
            assert_matches_transformers(outputs[1], model, 5)
        assert metric(llm, "decisions_total", action="shrink") > 0
        assert metric(llm, "decisions_total", action="split") > 0


def test_bfloat16_stays_within_twice_the_spread_of_stock():
    prompts, options = real_prompts(SMOL), {"dtype": "bfloat16", "max_model_len": 512}
    together = target_logprobs(stock_outputs(SMOL, prompts, scoring(1), **options))
    apart = stock_outputs(
        SMOL, prompts, scoring(1), max_num_batched_tokens=27, max_num_seqs=1, **options
    )
    spread = abs(target_logprobs(apart) - together)
    with guarded(SMOL, **options) as llm:
        for policy in POLICIES[:2]:
            set_policy(llm, UNCACHED + policy)
            outputs = generate(llm, prompts, scoring(1))
            gaps = abs(target_logprobs(outputs) - together)
            assert gaps.max() <= 2 * spread.max() + 1e-4
            assert gaps.mean() <= 2 * spread.mean() + 1e-4


@pytest.mark.parametrize(
    ("mode", "head"),
    [
        ("raw_logprobs", "auto"),
        ("raw_logprobs", "model"),
        ("processed_logits", "auto"),
        pytest.param("raw_logits", "model", marks=pytest.mark.slow),
        pytest.param("processed_logprobs", "auto", marks=pytest.mark.slow),
    ],
)
def test_everything_that_stock_serves(models, mode, head):
    prompts, params = map(list, zip(*REQUESTS.values(), strict=True))
    options = SMALL | {"logprobs_mode": mode}
    expected = stock_outputs(models("llama"), prompts, params, **options)
    with guarded(
        models("llama"), policy=f"scoring: {{head: {head}}}", **options
    ) as llm:
        assert core_of(llm).scheduler.controller.shapes.head.tiled == (head == "auto")
        for policy in ("", UNCACHED + POLICIES[3]):
            set_policy(llm, policy)
            outputs = generate(llm, prompts, params)
            assert_same_outputs(outputs, expected)
            for ours, theirs in zip(outputs, expected, strict=True):
                torch.testing.assert_close(
                    ours.prompt_token_id_logprobs,
                    theirs.prompt_token_id_logprobs,
                    rtol=0,
                    atol=1e-4,
                )


@pytest.mark.parametrize("async_scheduling", [True, False])
def test_preemption_loses_and_repeats_no_row(models, async_scheduling):
    model = models("llama")
    prompts = [random_tokens(255 + i % 3, seed=i) for i in range(6)]
    params = scoring(2, logprobs=2, max_tokens=160, ignore_eos=True)
    expected = stock_outputs(model, prompts, params)
    options = {
        "max_num_batched_tokens": 64,
        "max_num_seqs": 8,
        "max_model_len": 512,
        "block_size": 16,
        "num_gpu_blocks_override": 49,
        "async_scheduling": async_scheduling,
        "disable_log_stats": False,
    }
    with guarded(model, **options) as llm:
        assert_same_outputs(generate(llm, prompts, params), expected)
        assert metric(llm, "scored_rows_total") == sum(len(p) - 1 for p in prompts)
        (preemptions,) = (
            m for m in llm.get_metrics() if m.name == "vllm:num_preemptions"
        )
        assert preemptions.value > 0

        # And with only the prompt's last token to go.
        scheduler, prompt = core_of(llm).scheduler, random_tokens(257, seed=9)
        request = scheduler.requests[submit(llm, "a", prompt, scoring(2))]
        while request.num_computed_tokens < 256:
            llm.llm_engine.step()
        scheduler._preempt_request(scheduler.running.pop(), 0.0)
        assert_matches_transformers(finish(llm)["a"], model, 2)
        assert (
            metric(llm, "scored_rows_total") == sum(len(p) - 1 for p in prompts) + 256
        )


def test_an_abort_frees_its_rows_and_spares_the_others(models):
    with guarded(models("llama"), **SMALL) as llm:
        set_policy(llm, POLICIES[3])
        for name in "abc":
            submit(llm, name, random_tokens(300, seed=name), scoring(2))
        for _ in range(3):
            llm.llm_engine.step()
        assert metric(llm, "deferred_requests") == 2
        llm.llm_engine.abort_request(["a", "b"])
        assert_matches_transformers(finish(llm)["c"], models("llama"), 2)
        scheduler = core_of(llm).scheduler
        assert not scheduler.controller.records
        assert metric(llm, "deferred_requests") == 0


def test_plain_traffic_takes_the_same_steps_with_async_scheduling_on(models):
    prompts, runs = [random_tokens(20, seed=i) for i in range(32)], []
    for start in (engine, guarded):
        with start(models("llama"), async_scheduling=True) as llm:
            outputs = generate(llm, prompts, plain(64))
            tokens = [output.outputs[0].token_ids for output in outputs]
            runs.append((tokens, core_of(llm).num_executed_steps))
            assert "AsyncScheduler" in type(core_of(llm).scheduler).__name__
            if start is guarded:
                assert metric(llm, "step_measured_bytes_count") <= 3
    assert runs[0] == runs[1]

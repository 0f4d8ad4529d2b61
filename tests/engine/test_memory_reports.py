"""Shapes from public reports of vLLM running out of memory, scaled to a CPU.

Each engine's whole headroom, forward pass included, is what the report had free.
"""

import pytest

from tests.support import (
    FLAG,
    MIB,
    assert_same_outputs,
    core_of,
    engine,
    finish,
    generate,
    guarded,
    metric,
    narrow_model,
    plain,
    random_tokens,
    scoring,
    server,
    stock_outputs,
    submit,
)

slow = pytest.mark.slow
FLOOD = [random_tokens(20 + i % 41, seed=i) for i in range(256)]


def prompts_of(*lengths):
    return [random_tokens(length, seed=i) for i, length in enumerate(lengths)]


def assert_passes(model, free_mib, prompts, params, tolerance=1e-4, **options):
    options = {"max_num_batched_tokens": 2048} | options
    policy = options.pop("policy", None)
    expected = stock_outputs(
        model, prompts, params, **options | {"tensor_parallel_size": 1}
    )
    with guarded(model, free_mib * MIB, policy=policy, **options) as llm:
        assert_same_outputs(generate(llm, prompts, params), expected, tolerance)
        assert metric(llm, "oom_recoveries_total") == 0
        assert metric(llm, "underestimates_total") == 0
        assert generate(llm, [[5, 6]], scoring(1))[0].prompt_logprobs[1]


@slow
def test_one_full_step():
    model = narrow_model(152_064)
    assert_passes(model, 512, prompts_of(8192), scoring(1), max_num_batched_tokens=8192)


@slow
def test_a_fixed_slice_that_is_too_big():
    model, params = narrow_model(154_880, "bfloat16"), scoring(20, logprobs=20)
    assert_passes(model, 218, prompts_of(*[1100] * 4), params, tolerance=0.07)


@slow
def test_the_peak_does_not_grow_with_the_request_count():
    model, prompts = narrow_model(151_936), prompts_of(*[300] * 26)
    assert_passes(model, 512, prompts, scoring(1), max_num_batched_tokens=8192)
    with guarded(model, 512 * MIB, max_num_batched_tokens=8192) as llm:
        peaks = [0]
        for batch in (prompts[:2], prompts[2:]):
            generate(llm, batch, scoring(1))
            peaks.append(metric(llm, "step_measured_bytes_sum") - peaks[-1])
        assert peaks[2] < peaks[1] + 4 * MIB


@slow
def test_an_evaluation_flood():
    model = narrow_model(128_256)
    assert_passes(model, 256, FLOOD, scoring(1), max_num_seqs=256)
    expected = stock_outputs(model, FLOOD[::32], scoring(1))
    flags = FLAG, "--dtype=float32", "--max-num-seqs=256"
    with server(model, *flags, headroom=256 * MIB) as running:
        body = {"prompt": FLOOD, "echo": True, "logprobs": 1, "max_tokens": 1}
        choices = running.post("/v1/completions", **body).json()["choices"]
    for choice, output in zip(choices[::32], expected, strict=True):
        stock = [next(iter(row.values())).logprob for row in output.prompt_logprobs[1:]]
        assert choice["logprobs"]["token_logprobs"][1:-1] == pytest.approx(
            stock, abs=1e-4
        )


@pytest.mark.slow
def test_generations_keep_advancing_beside_scoring():
    model, prompts = narrow_model(128_256), prompts_of(*[10] * 8, 2000)
    params = [plain(64)] * 8 + [scoring(2)]
    expected = stock_outputs(model, prompts, params)
    with guarded(model, 128 * MIB, max_num_batched_tokens=2048) as llm:
        ids = [submit(llm, str(i), prompts[i], params[i]) for i in range(8)]
        for _ in range(5):
            llm.llm_engine.step()
        requests = core_of(llm).scheduler.requests
        scorer = requests[submit(llm, "8", prompts[8], params[8])]
        while not scorer.is_finished():
            before = [requests[i].num_output_tokens for i in ids]
            outputs = {output.request_id: output for output in llm.llm_engine.step()}
            assert [requests[i].num_output_tokens - 1 for i in ids] == before
        outputs |= finish(llm)
    assert_same_outputs([outputs[str(i)] for i in range(9)], expected)


@slow
def test_a_wide_top_p_batch():
    params = [plain(1, temperature=1, top_p=0.9, seed=i) for i in range(256)]
    prompts = prompts_of(*[8] * 256)
    assert_passes(narrow_model(154_880), 200, prompts, params, max_num_seqs=256)


@pytest.mark.slow
def test_long_prompts_are_split_and_not_refused():
    model, prompts = narrow_model(128_256), prompts_of(985, 3082)
    options = {"max_num_batched_tokens": 512, "max_num_seqs": 8}
    with engine(model, **options) as llm:
        expected = generate(llm, prompts, scoring(1))
        stock_steps = core_of(llm).num_executed_steps
    for headroom in (64 * MIB, 2048 * MIB):
        with guarded(model, headroom, **options) as llm:
            assert_same_outputs(generate(llm, prompts, scoring(1)), expected)
            assert core_of(llm).num_executed_steps == stock_steps


@pytest.mark.parametrize(
    "head", ["auto", pytest.param("model", marks=pytest.mark.slow)]
)
def test_a_sharded_head(head):
    options = {"tensor_parallel_size": 2, "policy": f"scoring: {{head: {head}}}"}
    assert_passes(narrow_model(151_936), 128, prompts_of(1024), scoring(5), **options)

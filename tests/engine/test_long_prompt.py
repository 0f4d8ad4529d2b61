"""One 8,192-token prompt, a vocabulary of 128,256 and 200 MiB of headroom."""

import pytest
from vllm.v1.engine.exceptions import EngineDeadError

from tests.support import (
    FLAG,
    MIB,
    assert_same_outputs,
    assert_same_rows,
    engine,
    generate,
    guarded,
    metric,
    plain,
    random_tokens,
    scoring,
    server,
    set_policy,
    stock_outputs,
)
from tests.support.engines import OWN_PROCESS

HEADROOM = 200 * MIB
PROMPT = random_tokens(8192, vocab_size=128_256)
STEP = {"max_num_batched_tokens": 8192}
# Four of bfloat16's steps at these logits. `test_answers.py` has the tight bounds.
ROUNDING = 0.25


@pytest.fixture(scope="module")
def expected(models):
    (output,) = stock_outputs(models("wide"), [PROMPT], scoring(20), **STEP)
    return output.prompt_logprobs


def assert_targets_match(logprobs, expected):
    stock = [
        row[token].logprob for token, row in zip(PROMPT[1:], expected[1:], strict=True)
    ]
    assert logprobs == pytest.approx(stock, abs=ROUNDING)


def test_stock_serves_it_plain_and_dies_scoring_it(models):
    with engine(models("wide"), HEADROOM, env=OWN_PROCESS, **STEP) as llm:
        generate(llm, [PROMPT], plain(1))
        with pytest.raises(EngineDeadError):
            generate(llm, [PROMPT], scoring(1))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_flag_serves_it_offline(models, expected, ranks):
    options = STEP | {"tensor_parallel_size": ranks, "env": OWN_PROCESS}
    with guarded(models("wide"), HEADROOM, **options) as llm:
        (narrow,) = generate(llm, [PROMPT], scoring(1))
        (wide,) = generate(llm, [PROMPT], scoring(20))
        assert len(generate(llm, [PROMPT[:9]], plain(3))[0].outputs[0].token_ids) == 3
        assert metric(llm, "scored_rows_total", source="computed") == 2 * 8191
        assert metric(llm, "oom_recoveries_total") == 0
        assert metric(llm, "underestimates_total") == 0
    assert_same_rows(wide.prompt_logprobs, expected, ROUNDING)
    rows = zip(PROMPT[1:], narrow.prompt_logprobs[1:], strict=True)
    assert_targets_match([row[token].logprob for token, row in rows], expected)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_flag_serves_it_over_http(models, expected, ranks):
    flags = FLAG, "--max-num-batched-tokens=8192", f"--tensor-parallel-size={ranks}"
    with server(models("wide"), *flags, headroom=HEADROOM) as running:
        for top_k in (1, 20):
            body = {"prompt": PROMPT, "echo": True, "logprobs": top_k, "max_tokens": 0}
            reply = running.post("/v1/completions", **body).raise_for_status()
            logprobs = reply.json()["choices"][0]["logprobs"]
            assert_targets_match(logprobs["token_logprobs"][1:], expected)
            assert len(logprobs["top_logprobs"][-1]) >= top_k
        assert running.post("/v1/completions", prompt="ab").is_success
        assert running.metric("admission_scored_rows_total") == 2 * 8191
        assert 0 < running.metric("admission_headroom_bytes") <= HEADROOM + 16 * MIB
        assert "of headroom" in running.log
        assert "async scheduling on" in running.log


@pytest.mark.slow
def test_a_small_budget_splits_a_wide_request_and_the_result_is_whole(models):
    model, prompts = models("wide", "float32"), [PROMPT[:1200]]
    options = STEP | {"max_logprobs": 1000}
    expected = stock_outputs(model, prompts, scoring(1000), **options)
    with guarded(model, HEADROOM, **options) as llm:
        set_policy(llm, "memory: {budget: 8MiB}")
        outputs = generate(llm, prompts, scoring(1000))
        assert metric(llm, "decisions_total", action="split") == 1
        assert metric(llm, "chunk_rows_count") > 2  # one for each step
        steps = metric(llm, "step_estimated_bytes_count")  # those that were measured
        assert steps > 0
        assert metric(llm, "step_estimated_bytes_bucket", le="8.388608e+06") == steps
        assert metric(llm, "scored_rows_total") == 1199
    # With a thousand values a row, most rows have a near-tie.
    assert_same_outputs(outputs, expected, tolerance=1.01e-4)

"""Decoding rows under the budget: the same tokens, however the batch is cut."""

import pytest
from vllm.sampling_params import StructuredOutputsParams

from admission.controller.budget import RESERVE_BYTES
from admission.engine.patches import wrap
from tests.support import (
    MIB,
    NGRAM,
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
    set_policy,
    stock_outputs,
    submit,
)

SORTING = {"ADMISSION_TESTBED_SORT_TOPK": "1"}


def short_prompts(count):
    return [random_tokens(4, seed=i) for i in range(count)]


def filtered(max_tokens, seed, **options):
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3}
    return plain(
        max_tokens,
        temperature=0.9,
        top_p=0.9,
        top_k=50,
        seed=seed,
        **penalties | options,
    )


def test_256_decodes_in_less_than_one_float32_copy(models):
    model, prompts = models("wide"), short_prompts(256)
    params = [filtered(3, seed) for seed in range(256)]
    expected = stock_outputs(model, prompts, params, max_num_seqs=256)
    with guarded(model, 100 * MIB, max_num_seqs=256) as llm:
        assert_same_outputs(generate(llm, prompts, params), expected)
        assert metric(llm, "decisions_total", action="shrink") > 0
        assert metric(llm, "oom_recoveries_total") == 0


@pytest.mark.slow
def test_one_request_for_every_logprob_does_not_widen_127_others():
    model, prompts = narrow_model(128_256), short_prompts(128)
    params = [plain(3)] * 127 + [plain(2, logprobs=-1)]
    expected = stock_outputs(model, prompts, params, max_logprobs=-1)
    with guarded(model, 250 * MIB, max_logprobs=-1) as llm:
        assert_same_outputs(generate(llm, prompts, params), expected)
        assert metric(llm, "decisions_total", action="defer") > 0
        assert metric(llm, "oom_recoveries_total") == 0


@pytest.mark.slow
def test_128_decodes_on_the_sorting_path():
    model, prompts = narrow_model(128_256), short_prompts(128)
    params = [plain(1, temperature=1, top_p=0.9, seed=seed) for seed in range(128)]
    expected = stock_outputs(model, prompts, params, env=SORTING)
    with guarded(model, 250 * MIB, env=SORTING) as llm:
        assert_same_outputs(generate(llm, prompts, params), expected)
        assert metric(llm, "oom_recoveries_total") == 0
        assert metric(llm, "underestimates_total") == 0


@pytest.mark.parametrize("budget", ["400KiB", "150KiB"])
def test_chunks_and_turns_change_no_token(models, budget):
    grammar = StructuredOutputsParams(regex="[a-f]{40}")
    kinds = [
        {},
        {"logprobs": 3},
        {"logit_bias": {30: 5.0}, "min_p": 0.05},
        {"bad_words": ["ab"], "min_tokens": 3, "stop_token_ids": [40]},
        {"allowed_token_ids": [20, 21, 22]},
    ]
    params = [filtered(8, seed, **kinds[seed % 5]) for seed in range(28)]
    params += [plain(8), plain(8, structured_outputs=grammar)]
    params += [filtered(8, seed, structured_outputs=grammar) for seed in range(2)]
    expected = stock_outputs(models("llama"), short_prompts(32), params)
    with guarded(models("llama")) as llm:
        set_policy(llm, f"memory: {{budget: {budget}}}")
        assert_same_outputs(generate(llm, short_prompts(32), params), expected)
        assert metric(llm, "decisions_total", action="shrink") > 0
        assert bool(metric(llm, "decisions_total", action="defer")) == (
            budget == "150KiB"
        )


def test_capped_decodes_take_turns(models):
    with guarded(models("llama")) as llm:
        ids = [
            submit(llm, str(i), p, plain(30)) for i, p in enumerate(short_prompts(12))
        ]
        requests = [core_of(llm).scheduler.requests[i] for i in ids]
        llm.llm_engine.step()
        set_policy(llm, "memory: {budget: 40KiB}")  # the logits of four rows
        gaps = []

        def note_gap():
            counts = [request.num_output_tokens for request in requests]
            gaps.append(max(counts) - min(counts))

        finish(llm, note_gap)
    assert len(gaps) > 80
    assert max(gaps) <= 2


# Each with the float32 copies of the logits that vLLM's sampler then has at once.
PLAIN_TRAFFIC = [
    ({"allowed_token_ids": [20]}, 2),
    ({"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 1}, 2),
    ({"repetition_penalty": 1.2, "frequency_penalty": 0.3}, 2),
    ({}, 1),
]


@pytest.mark.parametrize(
    ("requests", "options"),
    [
        (128, {}),
        pytest.param(16, {"speculative_config": NGRAM}, marks=pytest.mark.slow),
    ],
    ids=["one token a step", "speculating"],
)
def test_plain_traffic_is_left_alone_in_memory_that_stock_just_survives_in(
    requests, options
):
    rows = requests * (4 if options else 1)
    model, logits_bytes = narrow_model(128_256), rows * 128_256 * 4
    prompts = [[*prompt, 20, 20, 20, 20, 20] for prompt in short_prompts(requests)]

    def serve(llm, floor_bytes):
        outputs = []
        for traits, copies in PLAIN_TRAFFIC:
            free_bytes = copies * logits_bytes + 12 * MIB
            llm.collective_rpc("set_headroom", args=(free_bytes - floor_bytes,))
            if floor_bytes:  # a step that scores brings the scheduler a fresh reading
                llm.collective_rpc("admission_headroom")
                generate(llm, [random_tokens(3, seed=len(outputs))], scoring(1))
                assert metric(llm, "budget_bytes") < copies * logits_bytes
            outputs += generate(llm, prompts, plain(3, **traits))
        return outputs

    with engine(model, 200 * MIB, max_num_seqs=requests, **options) as llm:
        expected = serve(llm, 0)
    with guarded(model, 200 * MIB, max_num_seqs=requests, **options) as llm:
        executor, step_rows = core_of(llm).model_executor, []

        @wrap(executor, "execute_model")
        def _(execute, step, **kwargs):
            drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
            step_rows.append(len(step.num_scheduled_tokens) + drafts)
            return execute(step, **kwargs)

        assert_same_outputs(serve(llm, RESERVE_BYTES["cpu"]), expected)
        assert step_rows.count(rows) >= len(PLAIN_TRAFFIC)
        for action in "shrink", "split", "defer", "refuse":
            assert metric(llm, "decisions_total", action=action) == 0
        assert metric(llm, "oom_recoveries_total") == 0

"""Memory that vanishes: between steps, inside one, and for good."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from vllm.exceptions import VLLMError

from admission.engine.patches import wrap
from tests.engine.test_sampler import NGRAM
from tests.support import (
    MIB,
    assert_same_outputs,
    core_of,
    finish,
    generate,
    guarded,
    metric,
    narrow_model,
    plain,
    random_tokens,
    scoring,
    stock_outputs,
    submit,
)

HEADROOM = 200 * MIB
OPTIONS = {"max_num_batched_tokens": 512, "max_num_seqs": 32}
LONG = random_tokens(700)
PROMPTS = [random_tokens(6, seed=i) for i in range(16)] + [LONG]
PARAMS = [
    plain(6, temperature=1, top_k=40, frequency_penalty=0.5, seed=i) for i in range(16)
] + [scoring(3, max_tokens=2)]


@pytest.fixture(scope="module")
def expected():
    return stock_outputs(narrow_model(128_256), PROMPTS, PARAMS, **OPTIONS)


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def shared(request, expected):
    options = OPTIONS | {"tensor_parallel_size": request.param}
    with guarded(
        narrow_model(128_256), HEADROOM, policy="cache: {size: 0}", **options
    ) as llm:
        yield llm


@pytest.fixture
def llm(shared, expected):
    yield shared
    on_last_rank(shared, restore)
    generate(shared, [[5]], plain(40))  # the budget grows back as steps succeed
    take_a_reading(shared)
    assert_same_outputs(generate(shared, PROMPTS[:2], PARAMS[:2]), expected[:2])
    assert metric(shared, "budget_bytes") > HEADROOM / 2


def take_a_reading(llm):
    """Plain steps take none, and small ones take one after an idle spell."""
    core_of(llm).model_executor.collective_rpc("admission_headroom")
    generate(llm, [[5, 6]], scoring(1))


def on_last_rank(llm, action, *args):
    """Behind the engine core's back, as a neighbour would."""

    def run(worker):
        if worker.rank == worker.parallel_config.world_size - 1:
            action(worker, *args)

    core_of(llm).model_executor.collective_rpc(run)


def leave(worker, num_bytes):
    worker.set_headroom(num_bytes)


def before(worker, place, times, trouble):
    """Call `trouble` ahead of each of the next calls to a part of the stage."""
    from admission.scoring import Head, shards
    from admission.scoring.torch_scan import TorchScan

    runner = worker.model_runner
    owner, name = {
        "scoring": (runner.prompt_logprobs_worker, "compute_prompt_logprobs"),
        "tile": (Head, "write_logits"),
        "targets": (TorchScan, "target_logits"),
        "merge": (shards, "merge"),
        "sampling": (runner.sampler, "apply_sampling_params"),
        "drafts": (runner.rejection_sampler, "_verify"),
    }[place]
    worker.undo = owner, name, getattr(owner, name)
    turns = iter(times)

    @wrap(owner, name)
    def _(original, *args, **kwargs):
        if next(turns, False):
            trouble(worker)
        return original(*args, **kwargs)


def restore(worker):
    if undo := vars(worker).pop("undo", None):
        setattr(*undo)
    worker.set_headroom(HEADROOM)


def take_nearly_all(worker):
    worker.set_headroom(MIB)  # the floor workspace comes on top


def fail_to_allocate(worker):
    torch.empty(1 << 40, dtype=torch.uint8)


def mean_chunk(llm):
    """Of a step that scores 400 rows."""
    rows, steps = metric(llm, "chunk_rows_sum"), metric(llm, "chunk_rows_count")
    generate(llm, [LONG[:401]], scoring(1))
    return (metric(llm, "chunk_rows_sum") - rows) / (
        metric(llm, "chunk_rows_count") - steps
    )


def test_a_neighbour_is_noticed_before_anything_fails(llm, expected):
    recoveries = metric(llm, "oom_recoveries_total")
    assert mean_chunk(llm) == 400
    on_last_rank(llm, leave, 12 * MIB)
    assert_same_outputs(generate(llm, [LONG], PARAMS[-1]), expected[-1:])
    assert metric(llm, "headroom_bytes") < 16 * MIB
    assert mean_chunk(llm) < 400
    assert metric(llm, "oom_recoveries_total") == recoveries

    on_last_rank(llm, leave, HEADROOM)
    take_a_reading(llm)
    assert mean_chunk(llm) == 400


@pytest.mark.parametrize(
    ("place", "times", "trouble"),
    [
        ("scoring", [True], take_nearly_all),
        ("tile", [False] * 5 + [True], fail_to_allocate),
        ("tile", [True] * 14, fail_to_allocate),  # more than a worker tries in a step
        ("targets", [True] * 14, fail_to_allocate),
        ("merge", [True], fail_to_allocate),
        ("sampling", [False, True], fail_to_allocate),
        ("sampling", [False] + [True] * 9, fail_to_allocate),
    ],
)
def test_a_failed_allocation_changes_no_answer(llm, expected, place, times, trouble):
    if place == "merge" and core_of(llm).vllm_config.parallel_config.world_size == 1:
        pytest.skip("one rank has nothing to merge")
    recoveries, rows = (
        metric(llm, "oom_recoveries_total"),
        metric(llm, "scored_rows_total"),
    )
    on_last_rank(llm, before, place, times, trouble)
    assert_same_outputs(generate(llm, PROMPTS, PARAMS), expected)
    assert metric(llm, "oom_recoveries_total") > recoveries
    assert metric(llm, "scored_rows_total") == rows + len(LONG) - 1


def test_a_plain_step_recovers_and_is_counted(llm, expected):
    recoveries = metric(llm, "oom_recoveries_total")
    on_last_rank(llm, before, "sampling", [False, True], fail_to_allocate)
    assert_same_outputs(generate(llm, PROMPTS[:-1], PARAMS[:-1]), expected[:-1])
    if core_of(llm).vllm_config.parallel_config.world_size > 1:
        take_a_reading(llm)  # a rank other than the first has no output to report in
    assert metric(llm, "oom_recoveries_total") == recoveries + 1


def test_plain_steps_take_no_reading_and_add_no_collective(llm):
    def count_calls(worker):
        from admission.engine.worker.memory import WorkerMemory
        from admission.engine.worker.ranks import TensorParallelRanks

        worker.calls, worker.spies = [], ExitStack()
        for owner, name in (
            (WorkerMemory, "headroom_bytes"),
            (TensorParallelRanks, "most"),
        ):
            spy = mock.patch.object(
                owner, name, autospec=True, side_effect=getattr(owner, name)
            )
            worker.calls.append(worker.spies.enter_context(spy))

    def counts(worker):
        worker.spies.close()
        return [spy.call_count for spy in worker.calls]

    call = core_of(llm).model_executor.collective_rpc
    call(count_calls)
    generate(llm, PROMPTS[:4], plain(40))
    assert all(calls == [0, 0] for calls in call(counts))


def test_ranks_confer_at_most_three_times_in_a_scoring_step(llm):
    def count_calls(worker):
        worker.spy = mock.patch(
            "torch.distributed.all_reduce", wraps=torch.distributed.all_reduce
        )
        worker.calls = worker.spy.start()

    def on_the_host(worker):
        from vllm.distributed import get_tp_group

        worker.spy.stop()
        return sum(get_tp_group().cpu_group in c.args for c in worker.calls.mock_calls)

    core = core_of(llm)
    call, steps = core.model_executor.collective_rpc, metric(llm, "chunk_rows_count")
    call("admission_headroom")  # so that the step takes a reading too
    call(count_calls)
    generate(llm, PROMPTS[:3], [scoring(0), scoring(1), scoring(20)])
    assert metric(llm, "chunk_rows_count") == steps + 3  # one step with three jobs
    ranks = core.vllm_config.parallel_config.world_size
    assert call(on_the_host) == [3 if ranks > 1 else 0] * ranks


def test_when_the_floor_fails_only_the_scoring_request_does(llm, expected):
    refusals = metric(llm, "refusals_total", reason="out_of_memory")
    on_last_rank(llm, before, "tile", [True] * 10_000, fail_to_allocate)
    with pytest.raises(VLLMError, match="could not be allocated") as caught:
        generate(llm, PROMPTS, PARAMS)
    assert caught.value.status_code == 503
    assert caught.value.outputs[-1] is None
    assert_same_outputs(caught.value.outputs[:-1], expected[:-1])
    assert metric(llm, "refusals_total", reason="out_of_memory") == refusals + 1


def test_when_nothing_can_be_sampled_the_engine_outlives_its_requests(llm):
    on_last_rank(llm, before, "sampling", [True] * 10_000, fail_to_allocate)
    for name in "ab":
        # It scores, since ranks share their failures only in steps that have a plan.
        submit(llm, name, PROMPTS[0], scoring(1, max_tokens=6, temperature=0.5))
    assert [o.outputs[0].finish_reason for o in finish(llm).values()] == ["error"] * 2


@pytest.mark.slow
def test_a_rank_that_cannot_tell_the_others_stops_the_engine_rather_than_diverge(
    models,
):
    with guarded(models("llama"), HEADROOM, tensor_parallel_size=2) as llm:
        on_last_rank(
            llm, before, "sampling", [False] * 3 + [True] * 99, fail_to_allocate
        )
        with pytest.raises(RuntimeError):
            generate(llm, PROMPTS[:1], plain(20, temperature=0.5))


@pytest.mark.slow
def test_a_failed_step_with_drafts_is_redone_across_pipeline_stages(models):
    model, prompts = models("llama"), [[20] * 8, [21, 20] * 5]
    params = plain(12, allowed_token_ids=[20])
    options = {"pipeline_parallel_size": 2, "speculative_config": NGRAM}
    with guarded(model, HEADROOM, **options) as llm:
        on_last_rank(llm, before, "drafts", [True], fail_to_allocate)
        outputs = generate(llm, prompts, params)
        assert [list(o.outputs[0].token_ids) for o in outputs] == [[20] * 12] * 2
        assert metric(llm, "oom_recoveries_total") == 1

"""One 8B engine on the GPU's path, beside what stock does with the same calls."""

import gc
import weakref
from contextlib import contextmanager

import pytest
import torch

import admission
from tests import phantom
from tests.gpu.conftest import needs_phantom
from tests.gpu.engines import full_size
from tests.gpu.neighbour import neighbour
from tests.gpu.traffic import (
    CHAT,
    SAMPLING,
    Group,
    nothing_outlives_a_step,
    send,
    send_mixed,
)
from tests.scheduler.test_reuse import few_shot, tree_nodes
from tests.support import core_of, generate, metric, scoring

pytestmark = needs_phantom

PLAIN = [
    Group(count, 20, None, sampling) for count in (1, 256) for sampling in SAMPLING
]
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def _count_each_step(worker):
    """The launches of each step, and its waits for the device."""
    execute, sample = worker.execute_model, worker.sample_tokens
    worker.steps, worker.originals = [], (execute, sample)

    def begin(*args):
        worker.before = phantom.launches(), phantom.waits()
        return execute(*args)

    def finish(*args):
        output, (launches, waits) = sample(*args), worker.before
        worker.steps.append((phantom.launches() - launches, phantom.waits() - waits))
        return output

    worker.execute_model, worker.sample_tokens = begin, finish


def _take_counts(worker):
    worker.execute_model, worker.sample_tokens = worker.originals
    return worker.steps


@contextmanager
def counting(llm):
    steps = []
    llm.collective_rpc(_count_each_step)
    yield steps
    steps += map(tuple, llm.collective_rpc(_take_counts)[0])


def plain_steps(llm):
    """Each call joins a paused engine, so that its steps do not depend on timing."""
    send(llm, *PLAIN)  # whatever vLLM makes at its first use
    with counting(llm) as steps:
        for group in PLAIN:
            send(llm, group, at_once=True)
    return steps


@pytest.fixture(scope="module")
def stocks_steps():
    with full_size("8B", plugin=False) as llm:
        return plain_steps(llm)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, stocks_steps):
        with full_size("8B") as llm:
            yield llm

    def test_a_plain_step_launches_exactly_what_stocks_does(self, llm, stocks_steps):
        assert len(stocks_steps) >= len(PLAIN)
        assert plain_steps(llm) == stocks_steps

    def test_no_scoring_step_waits_for_the_device(self, llm):
        with counting(llm) as steps:
            for top_k in (0, 1, 20):
                send(llm, Group(1, 20, top_k), Group(2, 16_000, top_k))
            options = {"temperature": 0.7, "entropy": True}
            admission.prompt_scores(llm, [list(range(10, 900))], **options)
        assert len(steps) >= 7
        assert {waits for _, waits in steps} == {0}
        assert metric(llm, "info", scorer="triton") == 1

    def test_a_neighbour_after_chat_traffic_ends_nothing(self, llm):
        with nothing_outlives_a_step(llm):
            send(llm, Group(300, 8, None, CHAT), Group(1, 500, 1))
            with neighbour() as take_the_rest:
                send_mixed(llm, seed=0, calls=6, before_each=take_the_rest)
        assert metric(llm, "oom_recoveries_total") == 0

    def test_a_tensor_that_outlives_its_step_is_found(self, llm):
        watch = nothing_outlives_a_step(llm)
        with pytest.raises(AssertionError, match=r"8 MiB from .*test_engine"), watch:  # noqa: PT012
            llm.collective_rpc(_keep_a_tensor)
            send(llm, Group(1, 20))


def _keep_a_tensor(worker):
    worker.kept = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")


@pytest.mark.slow
def test_shutdown_frees_the_weights_and_all_that_was_held():
    before = torch.cuda.memory_reserved()
    with full_size("8B", env=IN_PROCESS) as llm:
        send(llm, Group(1, 500, 1))
        model = weakref.ref(core_of(llm).model_executor.driver_worker.get_model())
        assert torch.cuda.memory_reserved() > before + (16 << 30)
    gc.collect()
    assert model() is None
    # The sampler's state stays for as long as `llm` does, as in stock.
    assert torch.cuda.memory_reserved() < before + (1 << 30)


@pytest.mark.slow
@pytest.mark.timeout(1800)  # its kernels take ten minutes to compile
def test_qwen3_5_computes_little_more_than_a_few_shot_call_s_tree():
    prompts = few_shot()
    with full_size("Qwen3.5-9B", gdn_prefill_backend="triton") as llm:
        generate(llm, prompts, scoring(1, detokenize=False))
        computed = metric(llm, "prompt_tokens_total", source="computed")
    assert computed <= 1.25 * (tree_nodes(prompts) + len(prompts))

"""An engine sized as vLLM sizes it on a GPU, and a process that takes all the rest."""

import math
import os
import random
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.support import (
    MIB,
    assert_same_outputs,
    core_of,
    generate,
    guarded,
    metric,
    plain,
    random_tokens,
    scoring,
    stock_outputs,
)
from tests.support.models import fat_model
from tests.support.neighbour import Neighbour

OPTIONS = {"max_num_batched_tokens": 1024, "max_num_seqs": 32, "max_logprobs": 5000}
PROMPTS = [random_tokens(6, seed=i) for i in range(30)]
PROMPTS += [random_tokens(1500, seed=i) for i in (30, 31)]
PARAMS = [plain(6, temperature=1, top_k=40, top_p=0.9, seed=i) for i in range(30)]
PARAMS += [scoring(20), plain(2)]
FULL_STEP = [random_tokens(1024)]


@contextmanager
def sized_engine(spare_mib, **options):
    options = OPTIONS | options | {"enable_prefix_caching": False}
    env = {"ADMISSION_TESTBED_PROFILE": "1"}
    with guarded(fat_model(), spare_mib * MIB, env=env, **options) as llm:
        generate(llm, PROMPTS[:1], PARAMS[:1])
        yield llm


def on_workers(llm, action):
    return core_of(llm).model_executor.collective_rpc(action)


def neighbours_of(llm):
    return [Neighbour(pid) for pid in on_workers(llm, lambda _: os.getpid())]


@contextmanager
def crowded(llm, comes_and_goes=False):
    """Each rank's neighbour takes all that is free, again every few milliseconds."""
    neighbours, done, rng = neighbours_of(llm), threading.Event(), random.Random(0)

    def crowd():
        while not done.wait(rng.uniform(0, 0.01)):
            neighbour = rng.choice(neighbours)
            leaves = comes_and_goes and rng.random() < 0.5
            (neighbour.give_back if leaves else neighbour.take_all)()

    for neighbour in neighbours:
        neighbour.take_all()
    (thread := threading.Thread(target=crowd)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        for neighbour in neighbours:
            neighbour.give_back()


@pytest.fixture(scope="module")
def expected():
    return stock_outputs(fat_model(), PROMPTS, PARAMS, **OPTIONS)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 32 * MIB}],
    ids=["one rank", "two ranks and a given KV cache"],
)
def test_every_request_is_answered_whatever_a_neighbour_takes(expected, options):
    with sized_engine(200, **options) as llm:
        for comes_and_goes in False, True:
            with crowded(llm, comes_and_goes):
                assert_same_outputs(generate(llm, PROMPTS, PARAMS), expected)

        llm.sleep()
        assert not any(on_workers(llm, lambda worker: worker.memory_hold.held_bytes))
        llm.wake_up(["weights"])
        llm.wake_up(["kv_cache"])
        with crowded(llm):
            assert_same_outputs(generate(llm, PROMPTS, PARAMS), expected)
        assert metric(llm, "refusals_total") == 0


@pytest.mark.slow
def test_with_nothing_held_a_neighbour_ends_the_forward_pass():
    with sized_engine(200) as llm:
        on_workers(llm, lambda worker: worker.memory_hold.release())
        neighbours_of(llm)[0].take_all()
        with pytest.raises(RuntimeError, match="allocate memory"):
            generate(llm, FULL_STEP, plain(1))


def test_scores_in_flight_leave_the_next_forward_pass_its_room():
    wide = scoring(2000, flat_logprobs=True, detokenize=False)
    with sized_engine(2) as llm:
        (output,) = generate(llm, [random_tokens(2048)], wide)
        assert len(output.prompt_logprobs) == 2048
        assert metric(llm, "oom_recoveries_total") == 0

        # With all of the budget open to them, they end the engine.
        controller = core_of(llm).scheduler.controller
        controller.shapes = replace(controller.shapes, max_score_bytes=math.inf)
        with pytest.raises(RuntimeError, match="allocate memory"):
            generate(llm, [random_tokens(2048), *FULL_STEP], [wide, plain(1)])

"""For a machine with both a GPU and vLLM: `ADMISSION_TESTBED=0 pytest` this file."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.scoring.conftest import needs_gpu
from tests.support import (
    assert_same_outputs,
    engine,
    generate,
    guarded,
    metric,
    plain,
    random_tokens,
    scoring,
)
from tests.support.engines import OWN_PROCESS

SPAWN = OWN_PROCESS | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


@needs_gpu
def test_no_step_waits_for_the_device(models):
    stem = random_tokens(3000)
    prompts = [[*stem, 20], [*stem, 21], *(stem[:n] for n in range(1, 65))]
    params = [scoring(20)] * 2 + [plain(1, temperature=0.8, top_k=1, seed=0)] * 64
    options = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.3}
    with engine(models("wide"), env=SPAWN, **options) as llm:
        expected = generate(llm, prompts, params)
    env = SPAWN | {"VLLM_GPU_SYNC_CHECK": "error"}
    with engine(
        models("wide"), policy="memory: {budget: 32MiB}", env=env, **options
    ) as llm:
        assert_same_outputs(
            generate(llm, prompts, params)[:2], expected[:2], tolerance=0.25
        )
        assert metric(llm, "decisions_total", action="shrink") > 0
        assert metric(llm, "underestimates_total") == 0


# It takes what is free in ever smaller pieces, and keeps it until its input closes.
NEIGHBOUR = """
import sys, torch
held = []
for size in (1 << 30, 1 << 26, 1 << 21):
    while torch.cuda.mem_get_info()[0] - size >= 64 << 20:
        held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def neighbour():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as process:
        assert process.stdout.readline()
        yield


@pytest.fixture(scope="module")
def large_model(models):
    """Four layers as wide as an 8B model's, and so the same activations."""
    return models(
        "wide",
        vocab_size=151_936,
        hidden_size=4096,
        intermediate_size=12_288,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        initializer_range=0.02,
    )


def assert_serves(llm, lengths, params):
    prompts = [random_tokens(length, seed=i) for i, length in enumerate(lengths)]
    for length, output in zip(lengths, generate(llm, prompts, params), strict=True):
        assert len(output.outputs[0].token_ids) == params.max_tokens
        if params.prompt_logprobs is not None:
            assert len(output.prompt_logprobs) == length
    assert llm.reset_prefix_cache()


@needs_gpu
@pytest.mark.parametrize(
    "sizing",
    [{}, {"enable_extensible_kv_cache": False}, {"kv_cache_memory_bytes": 8 << 30}],
    ids=["extensible", "utilization", "given"],
)
def test_a_neighbour_takes_all_that_is_free_before_and_after_sleep(large_model, sizing):
    decoding = plain(8, temperature=1.0, top_p=0.9, logprobs=5)
    with guarded(large_model, env=SPAWN, enable_sleep_mode=True, **sizing) as llm:
        for _ in range(2):
            with neighbour():
                assert_serves(llm, [2000], scoring(20))
                assert_serves(llm, [2] * 1024, decoding)
                assert_serves(llm, [16_000], plain(1))
                assert_serves(llm, [16_000], scoring(20))
            llm.sleep()
            llm.wake_up()


@needs_gpu
def test_scoring_leaves_the_forward_pass_its_room_on_a_full_card(models):
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    options = {
        "enable_extensible_kv_cache": False,
        "gpu_memory_utilization": 0.99,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 2048,
        "enforce_eager": True,
    }
    with guarded(
        models("wide", vocab_size=151_936, **shape), env=SPAWN, **options
    ) as llm:
        assert_serves(llm, [8000], scoring(1))
        assert_serves(llm, [2] * 64, plain(8, temperature=1.0, top_p=0.9))
        for _ in range(3):
            assert_serves(llm, [16_000], scoring(20))

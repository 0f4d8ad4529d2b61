"""Several engines, several API servers, Ray and the Rust front end."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.operator.prometheus import eventually
from tests.support import random_tokens, reference_logprobs, server

pytestmark = pytest.mark.slow
ROUTE = "/v1/completions"
SPLITTING = "scoring: {max_rows_per_step: 40}"
PROMPTS = [random_tokens(100, seed=seed) for seed in range(16)]


def assert_serves(running, model):
    def check(prompt):
        assert running.post(ROUTE, prompt=prompt[:9], max_tokens=4).is_success
        reply = running.post(ROUTE, prompt=prompt, prompt_logprobs=2, max_tokens=1)
        return reply.raise_for_status().json()["choices"][0]["prompt_logprobs"]

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(check, PROMPTS))
    for prompt, rows in zip(PROMPTS, answers, strict=True):
        expected = reference_logprobs(model, prompt)[range(99), prompt[1:]]
        actual = [
            row[str(t)]["logprob"] for t, row in zip(prompt[1:], rows[1:], strict=True)
        ]
        assert actual == pytest.approx(expected.tolist(), abs=1e-4)
    reply = running.post(ROUTE, prompt=[5], allowed_token_ids=list(range(1025)))
    assert reply.status_code == 400
    assert running.post(ROUTE, prompt=[5], max_tokens=1).is_success


@pytest.mark.parametrize(
    ("flag", "engines"),
    [
        ("--api-server-count=2", 1),
        ("--data-parallel-size=2", 2),
    ],
)
def test_answers_and_metrics(models, flag, engines):
    with server(models("llama"), "--dtype=float32", flag, policy=SPLITTING) as running:
        assert_serves(running, models("llama"))
        eventually(lambda: running.metric("admission_scored_rows_total") == 16 * 99)
        for _ in range(6):  # each scrape may reach another API server
            assert running.metric("admission_decisions_total", action="split") == 16
            assert running.metric("admission_refusals_total", reason="parameter") == 1
            assert running.metric("admission_host_bytes") == 0
            readings = [
                s for s in running.metrics() if s.name == "admission_headroom_bytes"
            ]
            assert [sample.value > 0 for sample in readings] == [True] * engines


def test_the_rust_front_end(models):
    flags = "--dtype=float32", "--max-logprobs=-1"
    env = {"VLLM_USE_RUST_FRONTEND": "1"}
    with server(models("llama"), *flags, policy=SPLITTING, env=env) as running:
        assert_serves(running, models("llama"))
        assert "enforce mode" in running.log
        assert "the Rust front end has no host gate" in running.log


def test_ray_workers(models):
    # In a process of its own, since Ray reads its settings when it is imported.
    program = f"""
import os
os.environ.pop("CUDA_VISIBLE_DEVICES")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps it on loopback
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import ray
ray.init(address="local", num_gpus=2, include_dashboard=False)
from admission import testbed
testbed.register()
from tests.support import *

model, prompt = {str(models("llama"))!r}, random_tokens(100)
options = {{"distributed_executor_backend": "ray", "tensor_parallel_size": 2}}
with engine(model, policy={SPLITTING!r}, **options) as llm:
    for output in generate(llm, [prompt] * 2, scoring(2, max_tokens=3)):
        assert_matches_transformers(output, model, 2)
    assert metric(llm, "scored_rows_total", source="cache") >= 64  # a whole block
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)

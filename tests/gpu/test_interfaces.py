"""`vllm serve` and `admission verify`, with an 8B model on the GPU's path."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load

from tests.gpu.engines import ENV, folder_of
from tests.gpu.neighbour import neighbour
from tests.support import FLAG, random_tokens, server

pytestmark = pytest.mark.slow

FLAGS = ["--load-format=dummy", "--skip-tokenizer-init", "--max-model-len=16384"]


def test_a_server_scores_through_the_triton_scorer_beside_a_neighbour():
    prompts = [random_tokens(length, seed=length) for length in (16_000, 300, 2)]
    rows = sum(len(prompt) - 1 for prompt in prompts)
    with server(folder_of("8B"), FLAG, *FLAGS, env=ENV) as running, neighbour():
        response = running.post("/v1/prompt_scores", prompts=prompts, top_k=20)
        assert response.status_code == 200, response.text
        assert load(response.content)["logprobs"].shape == (rows, 1 + 20)
        assert running.metric("admission_scored_rows_total", source="computed") == rows
        labels = {"mode": "enforce", "scorer": "triton", "sealed": "true"}
        assert running.metric("admission_info", **labels) == 1
        assert running.metric("admission_oom_recoveries_total") == 0


def test_verify_runs_whole():
    command = [Path(sys.executable).with_name("admission"), "verify", folder_of("8B")]
    done = subprocess.run(
        [*command, *FLAGS, "--json"], env=os.environ | ENV, stdout=subprocess.PIPE
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["deaths"]) == (0, {})
    assert report["plugin"]["scorer"] == "triton"
    # Each sibling but the first resumes inside the stem's last block.
    assert report["values"]["Reuse inside a block"]["reused_tokens"] > 23 * 128
    assert report["values"]["Reuse across calls"]["reused_tokens"] >= 4 * 128
    sizes = report["kv_cache_tokens"]
    assert sizes["plugin"] > 0.99 * sizes["stock"]

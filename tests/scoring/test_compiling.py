"""The GPU's kernels compile, and all of them do so at start-up. Needs no GPU."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

HEADS = ["bfloat16", "bfloat16 capped", "float16 biased", "float32", "bfloat16 widened"]


def on_absent_gpu(*arguments):
    command = [sys.executable, "-m", "tests.scoring.absent_gpu", *arguments]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_no_request_reaches_a_variant_that_start_up_did_not_compile():
    for at_start, in_serving in on_absent_gpu("variants", *HEADS).values():
        assert 12 <= at_start <= 14
        assert in_serving == []


def test_start_up_compiles_14_kernels_that_read_a_tile_16_bytes_at_a_time():
    kernels = on_absent_gpu("compile_all", "90", "bfloat16")
    counts = Counter(name for name, _ in kernels)
    assert counts == {"find_targets": 1, "reduce_tile": 12, "finish_rows": 1}
    assert all(bits >= 128 for name, bits in kernels if name == "reduce_tile")


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90", "100"])
def test_every_variant_compiles(capability):
    types = ["bfloat16", "float16", "float32"]
    heads = [*types, *(f"{name} capped" for name in types)]
    heads += ["bfloat16 widened", "float16 widened"]
    kernels = on_absent_gpu("compile_all", capability, *heads)
    counts = Counter(name for name, _ in kernels)
    assert counts == {"find_targets": 5, "reduce_tile": 60, "finish_rows": 1}

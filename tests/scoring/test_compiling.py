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


def test_no_request_reaches_a_variant_that_start_up_did_not_compile():
    for at_start, in_serving in on_absent_gpu("variants", *HEADS).values():
        assert 12 <= at_start <= 14
        assert in_serving == []


@pytest.mark.parametrize(
    "capability", [90, *(pytest.param(n, marks=pytest.mark.slow) for n in (80, 100))]
)
def test_each_variant_compiles_and_reads_its_tile_16_bytes_at_a_time(capability):
    kernels = on_absent_gpu("compile_all", str(capability), "bfloat16")
    counts = Counter(name for name, _ in kernels)
    assert counts == {"find_targets": 1, "reduce_tile": 12, "finish_rows": 1}
    assert all(bits >= 128 for name, bits in kernels if name == "reduce_tile")

"""`admission verify` on the testbed, where values are real and can be spoiled."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from admission.cli.agreement import largest_gap
from admission.cli.engines import Scores
from admission.engine.versions import COPIES_PARTIAL_BLOCKS

FLOAT32 = "--dtype=float32"


def admission(*arguments):
    command = [Path(sys.executable).with_name("admission"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def with_scheduler(model, name):
    scheduler = f"tests.support.extensions.{name}"
    done = admission("verify", model, FLOAT32, "--scheduler-cls", scheduler, "--json")
    return done.returncode, json.loads(done.stdout)


@pytest.fixture(autouse=True)
def _tests_can_be_imported(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))


def test_a_sound_engine_passes_with_the_flags_of_its_server(models):
    flags = "--scheduler-cls", "admission.Scheduler", "--max-logprobs=300"
    done = admission("verify", models("llama"), "--dtype", "bfloat16", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert sum("same" in line for line in lines) == 6 + 2
    assert sum("x as fast" in line for line in lines) == 3
    assert "KV cache" in done.stdout
    assert lines[-1] == "Passed."
    assert "Starting plugin" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not COPIES_PARTIAL_BLOCKS, reason="this vLLM copies no blocks")
def test_spoiled_reuse_fails(models):
    status, report = with_scheduler(models("llama"), "SpoilsReuse")
    assert (status, report["passed"], report["deaths"]) == (1, False, {})
    assert report["allowed_gap"] == 1e-4
    wrong = [name for name, case in report["values"].items() if not case["same"]]
    assert wrong[0] == "Reuse inside a block"


@pytest.mark.slow
def test_a_death_fails_and_keeps_what_was_measured(models):
    status, report = with_scheduler(models("llama"), "DiesUnderThePlugin")
    assert (status, list(report["deaths"])) == (1, ["plugin"])
    assert report["values"]["k=0"]["same"]
    assert report["seconds"]["Scoring"]["stock"] > 0


@pytest.mark.slow
def test_bad_input_is_named(models, monkeypatch, tmp_path):
    done = admission("verify", models("llama"), "--port", 8000)
    assert (done.returncode, done.stdout) == (1, "")
    assert "unrecognized arguments: --port 8000" in done.stderr

    (policy := tmp_path / "policy.yaml").write_text("mode: observe")
    monkeypatch.setenv("ADMISSION_POLICY", str(policy))
    done = admission("verify", models("llama"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "mode: enforce" in done.stderr


def test_other_commands_take_no_engine_flags():
    done = admission("demo", "--dtype=half")
    assert done.returncode == 2
    assert "unrecognized arguments: --dtype=half" in done.stderr


ROW = {7: -5.0, 1: -1.0, 2: -2.0}


@pytest.mark.parametrize(
    ("rows", "gap"),
    [
        ([ROW], 0),
        ([ROW | {7: -5.5}], 0.5),
        ([{7: -5.0, 1: -1.0, 3: -2.0}], 0),  # a tie for the last place
        ([{7: -5.0, 3: -1.0, 2: -2.0}], 1),  # the right values on a wrong token
        ([{7: -5.0}], 4),
        ([{1: -1.0, 7: -5.0, 2: -2.0}], math.inf),  # the actual token is not first
        ([ROW | {1: math.nan}], math.inf),
        ([None], math.inf),
        ([], math.inf),
    ],
)
def test_the_gap_between_two_answers(rows, gap):
    assert largest_gap(Scores([[None, *rows]], 0), Scores([[None, ROW]], 0)) == gap

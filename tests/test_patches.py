"""All that the plugin takes from vLLM. A new release fails here first."""

import ast
import json
import pickle
import pkgutil
import shutil
from pathlib import Path
from unittest import mock

import pytest
import vllm
from vllm.v1.core.sched.scheduler import Scheduler

import admission
from admission.engine import activation, bodies, patches, worker
from admission.engine.patches import OVERRIDES, PATCHES, WRAPS
from admission.engine.versions import SUPPORTED
from tests.test_layout import ROOT, imports_of, is_within
from tools import upgrade

ADAPTERS = sorted((ROOT / "admission/engine").rglob("*.py"))
INSTALLED = Path(vllm.__file__).parent
RECORD = json.loads(bodies.RECORD.read_text())


def names_in(table):
    return sorted(name for functions in table.values() for name in functions)


def test_vllm_is_as_the_tables_say():
    assert [found for owner in PATCHES for found in patches.differences(owner)] == []


def test_vllm_has_every_name_that_we_import():
    for path in ADAPTERS:
        for module, name in imports_of(path):
            if name and is_within(module, "vllm"):
                assert pkgutil.resolve_name(f"{module}.{name}") is not None


def test_the_table_has_every_wrap():
    wrapped = [
        node.args[1].value
        for path in ADAPTERS
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("wrap")
        if len(node.args) == 2
    ]
    # Observe mode wraps what enforce mode overrides.
    wrapped.remove("compute_prompt_token_id_logprobs")
    assert sorted(wrapped) == names_in(WRAPS)


def test_the_table_has_every_override():
    pkgutil.resolve_name("admission.testbed.worker")  # it must come first
    from admission.engine.worker import prompt_scorer, subclasses

    ours = admission.Scheduler, subclasses.Worker, subclasses.Runner
    for owner, cls in zip(OVERRIDES, (*ours, prompt_scorer.PromptScorer), strict=True):
        theirs = pkgutil.resolve_name(f"vllm.{owner}")
        names = [name for name, value in vars(cls).items() if callable(value)]
        overridden = {n for n in names if hasattr(theirs, n) and "__" not in n}
        assert overridden == set(OVERRIDES[owner])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (
            lambda patch: patch.delattr(Scheduler, "_free_request"),
            "_free_request is gone",
        ),
        (
            lambda patch: patch.setattr(Scheduler, "add_request", lambda self, a, b: 0),
            r"add_request takes \(a, b\), not \(request\)",
        ),
    ],
)
def test_a_difference_stops_start_up_and_is_named(monkeypatch, change, complaint):
    patches.check()
    change(monkeypatch)
    with pytest.raises(RuntimeError, match=complaint):
        patches.check()


def test_the_record_is_of_this_vllm_and_has_every_name():
    assert tuple(RECORD) == SUPPORTED
    assert RECORD[vllm.__version__.rpartition(".")[0]] == upgrade.record_of(INSTALLED)
    for file, names in upgrade.names_by_file().items():
        assert names <= {name for files in RECORD.values() for name in files[file]}


def test_a_changed_body_is_named_and_shown(tmp_path):
    for file in upgrade.names_by_file():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(INSTALLED / file, tmp_path / file)
    pool = tmp_path / "v1/core/block_pool.py"
    pool.write_text("# A line above every function.\n" + pool.read_text())
    assert bodies.unknown(tmp_path) == upgrade.diffs(INSTALLED, tmp_path) == []

    name = "BlockPool.evict_blocks"
    old = bodies.sources(pool.read_text(), [name])[name]
    pool.write_text(pool.read_text().replace(old, old + "        surprise()\n"))
    assert bodies.unknown(tmp_path) == [name]
    (diff,) = upgrade.diffs(INSTALLED, tmp_path)
    assert name in diff
    assert "\n+        surprise()" in diff


def test_start_up_warns_of_a_body_that_it_does_not_know(models, monkeypatch):
    monkeypatch.setattr(bodies, "unknown", lambda: ["Scheduler.schedule"])
    arguments = vllm.EngineArgs(
        str(models("llama")), scheduler_cls="admission.Scheduler"
    )
    monkeypatch.setattr(activation.logger, "warning", warn := mock.Mock())
    arguments.create_engine_config()
    message, names = warn.call_args.args
    assert "in Scheduler.schedule; run `admission verify`" in message % names


def test_our_worker_passes_for_the_one_that_it_extends():
    stock = "vllm.v1.worker.gpu_worker.Worker"
    name = pickle.loads(pickle.dumps(worker.name_on_top_of(stock)))
    assert name in ("auto", stock)  # as vLLM's CUDA checkpoint executor asks
    assert worker.name_on_top_of("theirs.Worker") not in ("auto", stock)

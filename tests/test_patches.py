"""All that the plugin takes from vLLM. A new release fails here first."""

import ast
import collections
import pkgutil
import re

import numpy as np
import pytest
import torch
from vllm.v1.core.sched.scheduler import Scheduler

import admission
from admission.engine import patches
from admission.engine.attributes import ATTRIBUTES
from admission.engine.patches import PATCHES
from tests.test_layout import ROOT, SOURCES, imports_of, is_within

ADAPTERS = sorted((ROOT / "admission/engine").rglob("*.py"))
PATCHED = {name for functions in PATCHES.values() for name in functions}
LIBRARY_TYPES = [
    *(dict, list, str, set, bytes, int, collections.deque, re.Pattern),
    *(np.ndarray, torch.Tensor, torch.nn.Module(), torch.Generator),
]
# Of library objects that the list above lacks, and of what vLLM only returns.
OTHER_NAMES = """_replace add_route args co_names convert_ids_to_tokens done exception
expanduser expired info is_restored model_dump model_fields module
openai_serving_completion openai_serving_responses post put_nowait reschedule
elapsed_time query record run_in_executor state wait warning warning_once"""
# Read only on the releases that have them.
NEW_NAMES = """is_block_unmaterialized is_supported prefill_chunk_alignment
prefill_kv_stopped reserve_workspace"""


def nodes_of(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_vllm_is_as_the_tables_say():
    owners = {**PATCHES, **ATTRIBUTES}
    assert [found for owner in owners for found in patches.differences(owner)] == []


def test_vllm_has_every_name_that_we_import():
    for path in ADAPTERS:
        for module, name in imports_of(path):
            if name and is_within(module, "vllm"):
                assert pkgutil.resolve_name(f"{module}.{name}") is not None


def test_the_table_has_every_patch():
    wrapped = {
        node.args[1].value
        for node in nodes_of(ADAPTERS)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "wrap"
    }
    ours = vars(admission.Scheduler)
    overridden = {n for n in ours if callable(ours[n]) and n in vars(Scheduler)}
    replaced = PATCHES["v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker"]
    # The heartbeat wraps `get` on a queue of the standard library's.
    made = (wrapped | overridden | {*replaced}) - {"get"}
    assert made - PATCHED == set()
    assert PATCHED - made <= {"_plan_encoder_inputs", "_clip_prefill_chunk_end"}


def test_the_table_has_every_attribute_that_we_use():
    known = {name for kind in LIBRARY_TYPES for name in dir(kind)} | PATCHED
    known |= {
        name
        for names in [OTHER_NAMES, NEW_NAMES, *ATTRIBUTES.values()]
        for name in names.split()
    }
    libraries = set()
    for node in nodes_of(path for path in SOURCES if "testbed" not in path.parts):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                known.add(node.name)
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]) if (
                name.isupper() or isinstance(node, ast.AnnAssign)
            ):
                known.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                known.add(name)
            case ast.Import():
                libraries |= {alias.asname or alias.name for alias in node.names}
            case ast.ImportFrom() if not is_within(node.module, "vllm"):
                libraries |= {alias.asname or alias.name for alias in node.names}
    used = {
        node.attr
        for node in nodes_of(ADAPTERS)
        if isinstance(node, ast.Attribute)
        and ast.unparse(node).partition(".")[0] not in libraries
        and not node.attr.startswith(("__", "admission_"))
    }
    assert " ".join(sorted(used - known)) == ""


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
        (
            lambda patch: patch.setitem(ATTRIBUTES, "v1.request:Request", "nothing"),
            "Request.nothing is gone",
        ),
    ],
)
def test_a_difference_stops_start_up_and_is_named(monkeypatch, change, complaint):
    patches.check()
    change(monkeypatch)
    with pytest.raises(RuntimeError, match=complaint):
        patches.check()

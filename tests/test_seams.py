"""Every name that the plugin takes from vLLM. A new release fails here first."""

import ast
import pkgutil

import pytest

from admission.engine import seams, versions
from tests.test_layout import ROOT, imports_of, is_within

ADAPTERS = sorted((ROOT / "admission/engine").rglob("*.py"))


def names_in(path):
    """What a module imports, and what its `SEAMS` says that it wraps or reads."""
    for module, name in imports_of(path):
        if name and is_within(module, "vllm"):
            yield f"{module}:{name}"
    # From the source, since a module that lacks a name would not import.
    constants = {"versions": versions}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign):
            try:
                exec(ast.unparse(node), constants)
            except NameError:
                continue
    yield from constants.get("SEAMS", ())


def exists(name):
    try:
        pkgutil.resolve_name(name.replace(":", "."))
    except (ImportError, AttributeError):
        return not seams.missing([name])
    return True


def test_vllm_has_every_name_that_we_rely_on():
    names = sorted({name for path in ADAPTERS for name in names_in(path)})
    assert len(names) > 100
    assert [name for name in names if not exists(name)] == []


def test_a_missing_name_stops_start_up_with_the_supported_versions():
    name = "vllm.v1.request:Request.no_such_hook"
    with pytest.raises(RuntimeError, match=rf"relies on {name}"):
        seams.require([name])

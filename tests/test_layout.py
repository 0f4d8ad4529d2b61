"""Which part of the package may import which."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "admission").rglob("*.py"))
# Who may import each name, at the top of a module or inside a function.
ALLOWED = {
    "vllm": ("engine", "testbed", "cli.demo", "cli.engines", "cli.score.backends"),
    "torch": ("engine", "testbed", "scoring", "headroom"),
    "admission.engine": ("engine", "__init__"),
    "admission.engine.frontend": ("engine.frontend", "engine.plugin"),
    "admission.testbed": ("testbed", "cli.demo_engine"),
    "admission.cli": ("cli",),
    "admission.scoring": ("scoring", "engine"),
    "admission.headroom": ("headroom", "engine", "cli.demo_engine"),
}


def imports_of(path):
    """(module, name) for each import; the name is None for a plain `import`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_one_way(path):
    part = ".".join(path.relative_to(ROOT / "admission").with_suffix("").parts)
    for module, name in imports_of(path):
        imported = f"{module}.{name}"
        for package, importers in ALLOWED.items():
            assert not is_within(imported, package) or is_within(part, *importers)
        if is_within(part, "engine.frontend.gate") and ".frontend." in imported:
            assert is_within(imported, "admission.engine.frontend.gate")
        if is_within(part, "testbed") and is_within(imported, "admission"):
            assert is_within(imported, "admission.testbed", "admission.policy.sizes")


def test_no_files_import_each_other_in_a_circle():
    def module_of(path):
        parts = path.relative_to(ROOT).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    modules = {module_of(path): path for path in SOURCES}
    graph = {
        importer: {
            f"{module}.{name}" if f"{module}.{name}" in modules else module
            for module, name in imports_of(path)
        }
        for importer, path in modules.items()
    }
    assert "admission.engine.scheduler.translate" in graph["admission.engine.scheduler"]
    TopologicalSorter(graph).prepare()  # raises, and names the circle

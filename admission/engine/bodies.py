"""Whether the code of vLLM's that we patch or rely on is code that we have read.

A function can change and keep its signature. `make upgrade` writes the record.
"""

import ast
import hashlib
import json
from collections.abc import Collection
from pathlib import Path

import vllm

from admission.engine.versions import RELEASE

# By release and file: a hash for each function or class, and under "" for the file.
RECORD = Path(__file__).with_name("known_bodies.json")


def unknown(package: Path = Path(vllm.__file__).parent) -> list[str]:
    """The names of those that differ from the record of this vLLM's release."""
    changed = []
    for file, known in json.loads(RECORD.read_text())[RELEASE].items():
        path = package / file
        text = path.read_text("utf-8") if path.exists() else ""
        if digest(text) != known.pop(""):  # or there is no need to parse it
            found = sources(text, known)
            changed += [n for n in known if digest(found.get(n, "")) != known[n]]
    return changed


def sources(text: str, names: Collection[str]) -> dict[str, str]:
    """The code of each `function`, `Class` or `Class.method` that the file has."""
    lines, found = text.splitlines(keepends=True), {}
    nodes = [("", node) for node in ast.parse(text).body]
    for prefix, node in nodes:
        if isinstance(node, ast.ClassDef):
            nodes += [(f"{node.name}.", member) for member in node.body]
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if prefix + node.name in names:
            first = min(part.lineno for part in [node, *node.decorator_list])
            found[prefix + node.name] = "".join(lines[first - 1 : node.end_lineno])
    return found


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]

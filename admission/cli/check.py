"""`admission check`: validate a policy and print it with its defaults filled in."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from admission.policy import load_policy
from admission.policy.model import Section
from admission.policy.sizes import format_size, parse_size

_SIZE_KEYS = {"budget", "host_budget", "size"}
_AUTO_KEYS = {"budget", "host_budget", "max_chunk_rows"}


def add_parser(subparsers: Any) -> None:
    summary = "validate a policy file and print it with its defaults filled in"
    parser = subparsers.add_parser("check", help=summary, description=summary)
    parser.add_argument("policy", type=Path, help="the policy's YAML file")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    print("\n".join(_lines(load_policy(args.policy))))
    return 0


def _lines(section: Section, indent: str = "") -> Iterator[str]:
    for name, value in section:
        if isinstance(value, Section):
            yield f"{name}:"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent}{name}: {_spell(name, value)}"


def _spell(name: str, value: Any) -> str:
    """A value in a form that reads back as the same value."""
    if value is None:
        return "auto" if name in _AUTO_KEYS else "null"
    if name not in _SIZE_KEYS:
        return str(value)
    size = format_size(value)
    return size if parse_size(size) == value else f"{value}  # {size}"

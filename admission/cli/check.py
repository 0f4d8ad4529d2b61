"""`admission check`: validate a policy and print it with its defaults filled in."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from admission.policy import load_policy
from admission.policy.model import Section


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
            yield f"{indent}{name}: {section.spelt(name)}"

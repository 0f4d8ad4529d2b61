"""The `admission` command.

Each command is a module with `add_parser(subparsers)`, which sets
`run(args) -> int`. None imports vLLM or torch at the top.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from admission.cli import check, demo, plan, score, verify
from admission.cli.console import CommandError
from admission.policy import PolicyError

COMMANDS = (verify, score, demo, plan, check)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="admission", description="Admission control for prompt logprobs in vLLM."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    args, others = parser.parse_known_args(argv)
    if others and "engine_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.engine_flags = others
    try:
        return args.run(args)
    except (CommandError, PolicyError) as error:
        print(f"admission {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

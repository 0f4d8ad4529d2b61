"""`admission demo`: stock vLLM and the plugin, short of memory, on the CPU testbed."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TextIO

from admission.cli.errors import CommandError
from admission.policy.sizes import format_size

if TYPE_CHECKING:
    from admission.cli.demo_engine import Outcome

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Stock vLLM takes 96 MiB for the logits of 1,024 tokens in this model's own bfloat16.
HEADROOM_BYTES = 80 << 20
# Name, headroom, and whether the plugin is on. The first is the reference.
RUNS = (
    ("stock vLLM", None, False),
    ("stock vLLM", HEADROOM_BYTES, False),
    ("with the flag", HEADROOM_BYTES, True),
)
ROW_NAMES = (
    "Headroom",
    "Outcome",
    "Sampling memory",
    "Tokens computed",
    "Time",
    "Answers",
    "Logprobs differ by",
)
CAPTION = (
    "Headroom is the memory left beside the weights and the KV cache. The flag is "
    "faster because it computes the passage that the prompts share only once. In "
    "bfloat16, logprobs vary with how a batch is cut, in stock vLLM too."
)


def add_parser(subparsers: Any) -> None:
    summary = "score multiple choice in little memory, without and with the plugin"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    os.environ["ADMISSION_TESTBED"] = "1"
    os.environ.pop("ADMISSION_POLICY", None)  # it would protect the stock runs too
    started, outcomes = time.monotonic(), []
    with _vllm_logging_to_a_file() as screen:

        def say(text: str) -> None:
            print(
                f"[{time.monotonic() - started:3.0f} s] {text}", file=screen, flush=True
            )

        say("Importing vLLM")
        from admission.cli import demo_engine

        say(f"Fetching {MODEL}, which runs in its own bfloat16")
        prompts = demo_engine.prompts_for(MODEL)
        for name, headroom, guarded in RUNS:
            say(f"Starting {name}, headroom {_size(headroom)}")
            with demo_engine.engine(MODEL, headroom, guarded) as llm:
                say(f"  scoring {len(prompts)} prompts of {len(prompts[0]):,} tokens")
                outcomes.append(demo_engine.score(llm, prompts))
    _print_table(outcomes)
    return 0 if outcomes[-1] else 1


@contextmanager
def _vllm_logging_to_a_file() -> Iterator[TextIO]:
    """By descriptor, so that vLLM's processes follow. Yields the real output."""
    screen, errors = os.fdopen(os.dup(1), "w"), os.dup(2)
    log, path = tempfile.mkstemp(prefix="admission-demo-", suffix=".log")
    print(f"vLLM logs to {path}", flush=True)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    try:
        yield screen
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CommandError(f"{type(error).__name__}: {cause} (see {path})") from error
    finally:
        sys.stdout.flush()
        os.dup2(screen.fileno(), 1)
        os.dup2(errors, 2)


def _print_table(outcomes: "list[Outcome | None]") -> None:
    from rich.console import Console
    from rich.table import Table

    if (reference := outcomes[0]) is None:
        raise CommandError("stock vLLM died even with no limit on its memory")
    columns = [
        [_size(headroom), *_cells(outcome, reference)]
        for (_, headroom, _), outcome in zip(RUNS, outcomes, strict=True)
    ]
    table = Table("", *(name for name, _, _ in RUNS), caption=CAPTION)
    for row in zip_longest(ROW_NAMES, *columns):
        table.add_row(*row)
    Console(file=sys.__stdout__, width=88).print(table)


def _cells(outcome: "Outcome | None", reference: "Outcome") -> list[str]:
    if outcome is None:
        return ["engine died"]
    seconds, difference = f"{outcome.seconds:.1f} s", "reference"
    if outcome is not reference:
        seconds += f" ({reference.seconds / outcome.seconds:.1f}x as fast)"
        pairs = zip(outcome.logprobs, reference.logprobs, strict=True)
        gaps = [abs(ours - theirs) for ours, theirs in pairs]
        difference = f"mean {sum(gaps) / len(gaps):.1g}, most {max(gaps):.1g}"
    return [
        "served",
        format_size(outcome.peak_bytes),
        f"{outcome.computed_tokens:,}",
        seconds,
        ", ".join(outcome.answers),
        difference,
    ]


def _size(headroom: int | None) -> str:
    return format_size(headroom) if headroom else "unlimited"

"""`admission demo`: stock vLLM and the plugin, short of memory, on the CPU testbed."""

import argparse
import os
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from admission.cli.console import CommandError, print_table, progress
from admission.cli.side import SideError, side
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
    os.environ.pop("ADMISSION_POLICY", None)  # it could turn the plugin's gains off
    outcomes: list[Outcome | None] = []
    with progress("demo") as say:
        say("Importing vLLM")
        import vllm.entrypoints.llm  # noqa: F401  # once, for the sides that fork

        from admission.cli import demo_engine

        for name, headroom, has_plugin in RUNS:
            say(f"Starting {name} on {MODEL}, headroom {_size(headroom)}")
            start = partial(demo_engine.engine, MODEL, headroom, has_plugin)
            with side(start, "fork") as running:
                say("  scoring eight prompts that share a page of text")
                try:
                    outcomes.append(running.run(demo_engine.score))
                except SideError:
                    outcomes.append(None)
    _print(outcomes)
    return 0 if outcomes[-1] else 1


def _print(outcomes: "list[Outcome | None]") -> None:
    if (reference := outcomes[0]) is None:
        raise CommandError("stock vLLM died even with no limit on its memory")
    columns = [
        [_size(headroom), *_cells(outcome, reference)]
        for (_, headroom, _), outcome in zip(RUNS, outcomes, strict=True)
    ]
    headings = ["", *(name for name, _, _ in RUNS)]
    print_table(headings, zip_longest(ROW_NAMES, *columns), CAPTION)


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

"""`admission verify`: the plugin against stock vLLM, on this machine."""

import argparse
import json
import math
import os
import statistics
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from admission.cli import agreement, engines
from admission.cli.console import CommandError, Say, print_table, progress
from admission.cli.engines import Facts, Scores
from admission.cli.side import Side, SideError, side
from admission.cli.workloads import seconds_for, usual_workloads
from admission.policy import load_policy

ROUNDS = 3


@dataclass
class Trial:
    """What one engine showed, for as long as it lived."""

    name: str
    facts: Facts | None = None
    scores: dict[str, Scores] = field(default_factory=dict)
    # How far its logprobs move when only the batch changes.
    spread: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    death: str | None = None


def add_parser(subparsers: Any) -> None:
    summary = "check the plugin's answers and speed against stock vLLM on this machine"
    parser = subparsers.add_parser(
        "verify",
        help=summary,
        description=summary,
        usage="%(prog)s MODEL [vLLM's engine flags] [--json]",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    parser.set_defaults(run=run, engine_flags=[])


def run(args: argparse.Namespace) -> int:
    policy_path = os.environ.get("ADMISSION_POLICY")
    if policy_path and load_policy(Path(policy_path).expanduser()).mode != "enforce":
        raise CommandError(f"{policy_path} needs mode: enforce, or nothing is checked")
    stock, plugin = Trial("stock"), Trial("plugin")
    with progress("verify") as say:
        for trial in (stock, plugin):
            say(f"Starting {trial.name}")
            flags = args.engine_flags
            start = partial(engines.engine, args.model, flags, trial is plugin)
            try:
                with side(start) as running:
                    _try(running, trial, stock, say)
            except SideError as error:
                if stock.facts is None:
                    raise CommandError(f"stock vLLM did not start: {error}") from error
                trial.death = str(error)
                say(f"  failed: {error}")
    report = _report(stock, plugin)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0 if report["passed"] else 1


def _try(running: Side, trial: Trial, stock: Trial, say: Say) -> None:
    trial.facts = running.run(engines.facts)
    if trial is stock and trial.facts.plugin:
        raise CommandError("the engine flags turn the plugin on for stock too")
    facts = stock.facts or trial.facts  # both get the same work

    say("  scoring")
    tokens = running.run(engines.manual_tokens, "specialnames")
    for name, call in agreement.calls_for(tokens, facts).items():
        scores = trial.scores[name] = running.run(engines.score, *call)
        for other in agreement.in_other_batches(call) if trial is stock else ():
            again = running.run(engines.score, *other)
            gap = agreement.largest_gap(again, scores, is_partial=True)
            trial.spread = max(trial.spread, gap if math.isfinite(gap) else 0)

    for name, work in usual_workloads(facts).items():
        say(f"  timing: {name.lower()}")
        _warm_up, *taken = (
            running.run(seconds_for, [work.prompts(seed, facts)], work.options)
            for seed in range(1 + ROUNDS)
        )
        trial.seconds[name] = statistics.median(taken)


def _report(stock: Trial, plugin: Trial) -> dict[str, Any]:
    assert stock.facts is not None
    trials = stock, plugin
    allowed = max(2 * stock.spread, agreement.ROUNDING[stock.facts.dtype])
    values = {}
    for name in (name for name in stock.scores if name in plugin.scores):
        gap = agreement.largest_gap(plugin.scores[name], stock.scores[name])
        values[name] = {
            "same": gap <= allowed,
            "gap": gap if math.isfinite(gap) else None,
            "reused_tokens": plugin.scores[name].reused_tokens,
        }
    deaths = {trial.name: trial.death for trial in trials if trial.death}
    return {
        "passed": not deaths and all(case["same"] for case in values.values()),
        "deaths": deaths,
        "plugin": plugin.facts and plugin.facts.plugin,
        "dtype": stock.facts.dtype,
        "stock_spread": stock.spread,
        "allowed_gap": allowed,
        "values": values,
        "seconds": {
            name: {trial.name: trial.seconds.get(name) for trial in trials}
            for name in stock.seconds | plugin.seconds
        },
        "kv_cache_tokens": {
            t.name: t.facts and t.facts.kv_cache_tokens for t in trials
        },
    }


def _print(report: dict[str, Any]) -> None:
    rows = []
    for name, case in report["values"].items():
        gap = "other rows" if case["gap"] is None else f"off by {case['gap']:.2g}"
        verdict = "same" if case["same"] else "DIFFERENT"
        if name.startswith("Reuse"):
            verdict += f", {case['reused_tokens']:,} tokens reused"
        rows.append((name, "", gap, verdict))
    for name, seconds in report["seconds"].items():
        stock, plugin = seconds.values()
        ratio = f"{stock / plugin:.2f}x as fast" if stock and plugin else ""
        rows.append(
            (name, _cell(stock, ".3f", " s"), _cell(plugin, ".3f", " s"), ratio)
        )
    stock, plugin = report["kv_cache_tokens"].values()
    rows.append(("KV cache, in tokens", _cell(stock, ","), _cell(plugin, ","), ""))
    caption = (
        f"Logprobs may be off by {report['allowed_gap']:.2g}. In {report['dtype']}, "
        f"stock's own moved by {report['stock_spread']:.2g} when its batch changed."
    )
    if labels := report["plugin"]:
        caption += " The plugin: " + ", ".join(f"{k}={v}" for k, v in labels.items())
    print_table(("", "Stock", "Plugin", ""), rows, caption)
    for name, cause in report["deaths"].items():
        print(f"The {name} engine failed: {cause}")
    print("Passed." if report["passed"] else "FAILED.")


def _cell(number: float | None, style: str, unit: str = "") -> str:
    return "" if number is None else f"{number:{style}}{unit}"

"""Chat beside a flood of prompts, and turns between callers: simulated, and served.

latency-sweep.png plots the flood's rate against the streams' p99 gap, for targets
and for a sweep of fixed limits. A server's tail needs a machine that is otherwise idle.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import benchmarks.pairs  # noqa: F401  # isort: skip
import httpx
import psutil

from admission.latency.time_budget import TimeBudget
from benchmarks import chat_traffic, simulation
from benchmarks.chat_traffic import beside_chat, beside_one_call, complete, prompt
from benchmarks.harness import Report, Row, Samples, argument_parser
from benchmarks.simulation import best_fixed_rate
from tests.support import Server, model_folder, server

SIMULATED = {
    "simulated H100, 8B": (simulation.H100_8B, (0.025, 0.03, 0.05, 0.1)),
    "simulated H100, 0.6B": (simulation.H100_06B, (0.015, 0.02, 0.025, 0.04)),
}
# Hidden size, layers, targets in seconds, and the fixed limits of the sweep.
SERVED = {
    "small": (256, 3, (0.03, 0.045, 0.07), (48, 96, 192, 384)),
    "large": (384, 5, (0.045, 0.065, 0.09), (32, 64, 112, 192)),
}
STEP_TOKENS = 1024
SHARING_TARGET = 0.05

# By title: the runs with fixed limits, and the runs with targets.
Curves = dict[str, tuple[Sequence[Any], Sequence[Any]]]


def add_gap(report: Report, case: str, runs: Sequence[Any], target: float) -> None:
    gaps = Samples([1e3 * run.p99 for run in runs])
    targets = Samples([1e3 * target] * len(runs))
    report.add(Row(f"{case}: p99 gap", gaps, "target", targets, " ms"))


def add_rate(report: Report, case: str, runs: Sequence[Any], fixed: list[Any]) -> None:
    ours = Samples([1e6 / run.tokens_per_second for run in runs])
    best = Samples([1e6 / best_fixed_rate(fixed, run.p99) for run in runs])
    name = "best fixed limit"
    report.add(Row(f"{case}: time a token", ours, name, best, " µs"))


def simulated(report: Report, curves: Curves, rounds: int) -> None:
    for name, (device, targets) in SIMULATED.items():
        for kind, flood in simulation.FLOODS.items():
            fixed, paced = simulation.sweep(device, flood), []
            for target in targets:
                runs = [
                    simulation.simulate(device, flood, TimeBudget(target), seed=seed)
                    for seed in range(rounds)
                ]
                case = f"{name}, {kind}, {1e3 * target:g} ms"
                add_gap(report, case, runs, target)
                add_rate(report, case, runs, fixed)
                paced += runs
            if kind == "scored":
                curves[name] = fixed, paced


def set_policy(running: Server, text: str) -> None:
    def reloads() -> float:
        return running.metric("admission_policy_reloads_total")

    before = reloads()
    running.policy_path.write_text(text)
    while reloads() == before:
        time.sleep(0.1)


async def served(
    report: Report, curves: Curves, size: str, running: Server, args: Any
) -> None:
    *_, targets, limits = SERVED[size]
    name, paced, fixed = f"server, {size} model", {}, []
    async with client_of(running) as client:

        async def measure(kind: str) -> list[chat_traffic.Measured]:
            return [
                await beside_chat(client, kind, args.steps) for _ in range(args.rounds)
            ]

        # In turn, so that a change in the machine's speed falls on both alike. Each
        # target also starts with nothing learnt.
        for rows, target in zip_longest(limits, targets):
            # A fixed limit that can be edited live covers scored tokens only.
            set_policy(running, f"scoring: {{max_rows_per_step: {rows}}}")
            fixed += await measure("scored")
            if target is None:
                break
            set_policy(running, f"latency: {{max_token_gap: {target}}}")
            for kind in chat_traffic.FLOODS:
                case, runs = f"{name}, {kind}, {1e3 * target:g} ms", await measure(kind)
                add_gap(report, case, runs, target)
                if kind == "scored":
                    paced[case] = runs
    for case, runs in paced.items():
        add_rate(report, case, runs, fixed)
    curves[name] = fixed, [run for runs in paced.values() for run in runs]


async def sharing(report: Report, running: Server, rounds: int) -> None:
    set_policy(running, f"latency: {{max_token_gap: {SHARING_TARGET}}}")
    async with client_of(running) as client:
        for name, body in chat_traffic.SHARING_CALLS.items():
            runs = [await beside_one_call(client, body()) for _ in range(rounds)]
            add_gap(report, f"server, beside {name}", runs, SHARING_TARGET)


async def nobody_decoding(report: Report, running: Server) -> None:
    seconds: dict[str, list[float]] = {"0.03": [], "null": []}
    async with client_of(running) as client:
        for index, target in enumerate(["0.03", "null", "null", "0.03"]):
            set_policy(running, f"latency: {{max_token_gap: {target}}} # {index}")
            for _ in range(2):
                before = cpu_seconds(running)
                prompts = [prompt(1000) for _ in range(8)]
                await complete(client, prompts, prompt_logprobs=0)
                seconds[target].append(cpu_seconds(running) - before)
    ours, baseline = map(Samples, seconds.values())
    case = "server, nobody decoding: CPU time"
    report.add(Row(case, ours, "no target", baseline))


def cpu_seconds(running: Server) -> float:
    api_server = psutil.Process(running.pid)
    processes = api_server, *api_server.children(recursive=True)
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def turns(report: Report, running: Server, rounds: int) -> None:
    set_policy(running, "queue: {order: fair}")
    async with client_of(running) as client:
        steps = [
            await chat_traffic.steps_behind_a_batch(client, STEP_TOKENS)
            for _ in range(rounds)
        ]
        shares = await chat_traffic.shares(client)
    case, one = "server, a short call behind a large one", Samples([1] * rounds)
    report.add(Row(case, Samples(steps), "one step", one, " steps"))
    worst = Samples([1 + abs(shares - 1).max()])
    case = "server, 50 callers: 1 + the share furthest from even"
    report.add(Row(case, worst, "even", Samples([1]), ""))


def client_of(running: Server) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=running.url, timeout=None)


def serve(size: str) -> Any:
    hidden_size, layers, *_ = SERVED[size]
    model = model_folder(
        "llama",
        vocab_size=8192,
        hidden_size=hidden_size,
        intermediate_size=3 * hidden_size,
        num_hidden_layers=layers,
    )
    flags = "--dtype=float32", f"--max-num-batched-tokens={STEP_TOKENS}"
    # One thread leaves a core for the API server and the clients. It is set here
    # because servers are forked from a process that has already imported torch.
    os.environ["OMP_NUM_THREADS"] = "1"
    return server(model, *flags, policy="")


def plot(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(curves), 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(curves), squeeze=False)
    for axes, (title, (fixed, paced)) in zip(panels, curves.items(), strict=True):
        for runs, style, label in (fixed, ".-", "fixed limit"), (paced, "D", "target"):
            points = sorted((1e3 * run.p99, run.tokens_per_second) for run in runs)
            axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=title, xlabel="p99 gap, ms", ylabel="scored tokens a second")
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path)


def main() -> None:
    parts = "simulated", *SERVED, "sharing", "turns"
    parser = argument_parser(__doc__, rounds=1, parts=parts)
    parser.add_argument("--steps", type=int, default=100, help="of each served case")
    args = parser.parse_args()
    report, curves = Report("latency"), Curves()
    if "simulated" in args.parts:
        simulated(report, curves, max(args.rounds, 3))
    for size in SERVED:
        has_turns = size == "small" and "turns" in args.parts
        has_sharing = size == "small" and "sharing" in args.parts
        if size in args.parts or has_turns or has_sharing:
            with serve(size) as running:
                if size in args.parts:
                    asyncio.run(served(report, curves, size, running, args))
                if has_sharing:
                    asyncio.run(sharing(report, running, max(args.rounds, 3)))
                if has_turns:
                    asyncio.run(nobody_decoding(report, running))
                    asyncio.run(turns(report, running, max(args.rounds, 3)))
    report.write(args.out)
    if curves:
        plot(curves, args.out / "latency-sweep.png")


if __name__ == "__main__":
    main()

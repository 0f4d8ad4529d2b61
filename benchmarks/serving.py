"""Real servers and the command line: small calls, a huge one, refusals and start-up."""

import itertools
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import benchmarks.pairs  # noqa: F401  # isort: skip
import httpx

from benchmarks.harness import Report, Row, Samples, argument_parser, interleave, timed
from tests.support import FLAG, model_folder, random_tokens, server

ROUTE = "/v1/completions"
_seeds = itertools.count()


def echo(
    client: httpx.Client, tokens: int, top_k: int | None, status: int = 200
) -> float:
    body = {"prompt": random_tokens(tokens, next(_seeds)), "max_tokens": 1}
    if top_k is not None:
        body |= {"echo": True, "logprobs": top_k}
    reply = client.post(ROUTE, json=body)
    assert reply.status_code == status, reply.text
    return reply.elapsed.total_seconds()


def calls(report: Report, model: Any, cases: list[tuple[int, int | None, int]]) -> None:
    flags = "--max-num-batched-tokens=8192", "--max-logprobs=-1"
    with server(model, *flags) as stock, server(model, *flags, FLAG) as ours:
        clients = {
            name: httpx.Client(base_url=running.url, timeout=None)
            for name, running in (("ours", ours), ("stock", stock))
        }
        for client in clients.values():
            echo(client, 1100, 1)
        for tokens, top_k, rounds in cases:
            runs = {
                name: partial(echo, c, tokens, top_k) for name, c in clients.items()
            }
            taken = interleave(runs, rounds, warm_ups=0)
            asked = "no scoring" if top_k is None else f"echo at k={top_k}"
            report.add(
                Row(
                    f"HTTP, {tokens:,} tokens, {asked}",
                    taken["ours"],
                    "stock",
                    taken["stock"],
                )
            )
        if len(cases) > 1:
            refusals = Samples(
                [echo(clients["ours"], 16_000, -1, 400) for _ in range(5)]
            )
            report.add(
                Row(
                    "HTTP, refusing 16,000 tokens at k=-1",
                    refusals,
                    "the limit",
                    Samples([1] * 5),
                    at_most=1,
                )
            )


def http(report: Report, rounds: int) -> None:
    small = 15 * rounds
    calls(
        report,
        model_folder("wide"),
        [(20, None, small), (20, 1, small), (700, 5, rounds), (3000, 20, rounds)],
    )
    # One head, or attention over so long a prompt would hide everything else.
    shape = {
        "hidden_size": 32,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": 1,
    }
    model = model_folder(
        "wide", vocab_size=32_000, max_position_embeddings=140_000, **shape
    )
    calls(report, model, [(131_072, 1, 1)])


def commands(report: Report, rounds: int) -> None:
    admission = Path(sys.executable).with_name("admission")
    for arguments in ("plan", model_folder("wide")), ("check", "configs/default.yaml"):
        run = timed(partial(subprocess.check_output, [admission, *arguments]))
        taken = Samples([run() for _ in range(rounds)])
        report.add(
            Row(
                f"admission {arguments[0]}",
                taken,
                "the limit",
                Samples([1] * rounds),
                at_most=1,
            )
        )


def start_up(report: Report, rounds: int) -> None:
    def seconds(scheduler_cls: str | None, cold: bool = False) -> float:
        program = f"""
import time, vllm
from vllm import LLM
start = time.perf_counter()
LLM({str(model_folder("wide"))!r}, scheduler_cls={scheduler_cls!r})
print(time.perf_counter() - start)
"""
        with tempfile.TemporaryDirectory() as empty:
            env = os.environ | ({"TORCHINDUCTOR_CACHE_DIR": empty} if cold else {})
            text = subprocess.check_output(
                [sys.executable, "-c", program], env=env, stderr=subprocess.DEVNULL
            )
        return float(text.split()[-1])

    runs = {
        "stock": partial(seconds, None),
        "cold": partial(seconds, "admission.Scheduler", cold=True),
        "warm": partial(seconds, "admission.Scheduler"),
    }
    taken = interleave(runs, rounds, warm_ups=0)
    for name, limit in ("cold", 20), ("warm", 3):
        pairs = zip(taken[name].values, taken["stock"].values, strict=True)
        added = Samples([ours - stock for ours, stock in pairs])
        report.add(
            Row(
                f"start-up added, {name}",
                added,
                "the limit",
                Samples([limit] * rounds),
                at_most=1,
            )
        )


def main() -> None:
    parts = {"http": http, "commands": commands, "start-up": start_up}
    args = argument_parser(__doc__, rounds=3, parts=list(parts)).parse_args()
    report = Report("serving")
    for name in args.parts:
        parts[name](report, args.rounds)
    report.write(args.out)


if __name__ == "__main__":
    main()

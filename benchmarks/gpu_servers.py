"""On a real GPU: two servers of an 8B model, timed as their clients see them."""

import asyncio
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

os.environ["ADMISSION_TESTBED"] = "0"  # or the imports below would turn it on

import httpx
import torch

from benchmarks import teacher
from benchmarks.chat_traffic import beside_chat, prompt
from benchmarks.harness import Report, Row, Samples, argument_parser, interleave, timed
from benchmarks.latency import client_of, set_policy
from tests.gpu.engines import ENV, MODELS, folder_of
from tests.support import Server, server
from tests.support.model_files import make_tokenizer

FLAGS = (
    "--load-format=dummy",
    "--max-model-len=16384",
    "--max-logprobs=100",
    "--disable-uvicorn-access-log",
    # Both are on the card at once.
    f"--kv-cache-memory-bytes={12 << 30}",
    "--gpu-memory-utilization=0.1",
)
BATCH = 32
GAP_TARGETS = 0.03, 0.05
CHAT_STEPS = 150


@contextmanager
def server_pair() -> Iterator[tuple[Server, Server]]:
    with tempfile.TemporaryDirectory() as tokenizer:
        make_tokenizer(MODELS["8B"]["vocab_size"]).save_pretrained(tokenizer)
        start = partial(server, folder_of("8B"), f"--tokenizer={tokenizer}", *FLAGS)
        with start(env=ENV) as stock, start(policy="", env=ENV) as ours:
            yield stock, ours


def contexts() -> list[list[int]]:
    """Like a 5-shot subject of MMLU."""
    stem = prompt(300)
    return [stem + prompt(60) for _ in range(135)]


def by_echo(running: Server) -> None:
    """What lm-eval's `local-completions` backend sends."""
    prompts = [[*context, label] for context in contexts() for label in range(20, 24)]
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    with httpx.Client(base_url=running.url, timeout=None) as client:
        for batch in itertools.batched(prompts, BATCH):
            reply = client.post("/v1/completions", json={"prompt": batch} | options)
            json.loads(reply.raise_for_status().content)


def by_labels(running: Server) -> None:
    labels = [[label] for label in range(20, 24)]
    prompts = [{"context": each, "continuations": labels} for each in contexts()]
    running.post(teacher.ROUTE, prompts=prompts).raise_for_status()


def few_shot(report: Report, rounds: int, stock: Server, ours: Server) -> None:
    runs = {
        "stock": partial(by_echo, stock),
        "echo": partial(by_echo, ours),
        "labels": partial(by_labels, ours),
    }
    taken = interleave({name: timed(run) for name, run in runs.items()}, rounds)
    for way in "echo", "labels":
        report.add(Row(f"5-shot, as {way}", taken[way], "stock", taken["stock"]))


def teaching(report: Report, rounds: int, stock: Server, ours: Server) -> None:
    def seconds(ask, running: Server, top_k: int) -> float:
        return timed(partial(ask, running, teacher.fresh(16, 1000), top_k))()

    for top_k in 20, 100:
        teacher.by_json(stock, teacher.fresh(1, 100), top_k)
        runs = {
            "stock": partial(seconds, teacher.by_json, stock, top_k),
            "JSON": partial(seconds, teacher.by_json, ours, top_k),
            "arrays": partial(seconds, teacher.by_arrays, ours, top_k),
        }
        taken = interleave(runs, rounds, warm_ups=0)
        for way in "JSON", "arrays":
            case = f"16 x 1,000 tokens, k={top_k}, as {way}"
            report.add(Row(case, taken[way], "stock", taken["stock"]))


def chat(report: Report, rounds: int, stock: Server, ours: Server) -> None:
    async def measure(running: Server) -> tuple[Samples, Samples]:
        async with client_of(running) as client:
            runs = [
                await beside_chat(client, "scored", CHAT_STEPS) for _ in range(rounds)
            ]
        gaps = Samples([1e3 * run.p99 for run in runs])
        return gaps, Samples([1e6 / run.tokens_per_second for run in runs])

    stock_gaps, stock_times = asyncio.run(measure(stock))
    for target in GAP_TARGETS:
        set_policy(ours, f"latency: {{max_token_gap: {target}}}")
        gaps, times = asyncio.run(measure(ours))
        case = f"Chat beside scoring, a target of {1e3 * target:g} ms"
        report.add(Row(f"{case}: p99 gap", gaps, "stock", stock_gaps, " ms"))
        report.add(Row(f"{case}: a scored token", times, "stock", stock_times, " µs"))


PARTS = {"few-shot": few_shot, "teacher": teaching, "chat": chat}


def main() -> None:
    args = argument_parser(__doc__, rounds=3, parts=list(PARTS)).parse_args()
    if not torch.cuda.is_available():
        print("No GPU was found, so its servers are left out.")
        return
    report = Report("gpu-servers")
    with server_pair() as pair:
        for part in args.parts:
            PARTS[part](report, args.rounds, *pair)
    report.write(args.out)


if __name__ == "__main__":
    main()

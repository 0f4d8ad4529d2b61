"""What `prompt_scores` costs the host, beside stock's JSON and `flat_logprobs`.

The times are CPU time in the client and the front end. The engine's own process
is left out: it stands for the GPU.
"""

import itertools
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import benchmarks.pairs  # noqa: F401  # isort: skip
import httpx
import numpy as np
import psutil
import safetensors.numpy

import admission
from admission.engine.frontend.scores.arguments import MAX_SEQUENCES
from benchmarks.harness import Report, Row, Samples, argument_parser, interleave
from tests.support import FLAG, MIB, Server, guarded, model_folder, scoring, server
from tests.support.engines import OWN_PROCESS

ROUTE = "/v1/prompt_scores"
# Enough calls a sample that the clock's ticks do not show.
CALLS = 5
_seeds = itertools.count()
_client = httpx.Client(timeout=None)


def fresh(prompts: int, tokens: int) -> list[list[int]]:
    rng = np.random.default_rng(next(_seeds))
    return rng.integers(10, 1000, (prompts, tokens)).tolist()


def by_arrays(running: Server, prompts: list[list[int]], top_k: int) -> int:
    body = {"prompts": prompts, "top_k": top_k}
    reply = _client.post(running.url + ROUTE, json=body).raise_for_status()
    scores = safetensors.numpy.load(reply.content)
    assert scores["offsets"][-1] == sum(map(len, prompts)) - len(prompts)
    return len(reply.content)


def by_json(running: Server, prompts: list[list[int]], top_k: int) -> None:
    body = {"prompt": prompts, "prompt_logprobs": top_k, "max_tokens": 1}
    reply = _client.post(f"{running.url}/v1/completions", json=body).raise_for_status()
    choices = json.loads(reply.content)["choices"]
    rows = [row for choice in choices for row in choice["prompt_logprobs"][1:]]
    np.array([list(map(int, row))[-top_k:] for row in rows], np.int32)
    np.array(
        [[e["logprob"] for e in row.values()][-top_k:] for row in rows], np.float32
    )


def host_seconds(
    call: Callable[[Any], object],
    shape: tuple[int, int],
    running: Server | None = None,
    calls: int = 1,
) -> float:
    """CPU time a call, here and in the API server if there is one."""

    def clock() -> float:
        theirs = psutil.Process(running.pid).cpu_times()[:2] if running else ()
        return time.process_time() + sum(theirs)

    batches = [fresh(*shape) for _ in range(calls)]
    start = clock()
    for prompts in batches:
        call(prompts)
    return (clock() - start) / calls


def http(report: Report, rounds: int) -> None:
    model, flag, shape = model_folder("llama"), "--max-logprobs=100", (16, 1000)
    with server(model, flag) as stock, server(model, flag, FLAG) as ours:
        by_json(stock, fresh(2, 100), 100)
        for top_k in 100, 20:
            arrays = partial(by_arrays, ours, top_k=top_k)
            size = Samples([arrays(fresh(*shape)) / MIB])
            raw = Samples([16 * 999 * (8 * (1 + top_k) + 4) / MIB])
            report.add(Row(f"Bytes, k={top_k}", size, "the arrays", raw, " MiB"))
            text = partial(by_json, stock, top_k=top_k)
            runs = {
                "ours": partial(host_seconds, arrays, shape, ours, CALLS),
                "stock": partial(host_seconds, text, shape, stock),
            }
            taken = interleave(runs, rounds, warm_ups=0)
            case = f"HTTP, 16 x 1,000 tokens, k={top_k}"
            report.add(Row(case, taken["ours"], "stock", taken["stock"]))


def offline(report: Report, rounds: int) -> None:
    with guarded(model_folder("llama"), max_logprobs=100, env=OWN_PROCESS) as llm:
        for top_k in 100, 20:
            params = scoring(top_k, flat_logprobs=True, detokenize=False)
            calls = {
                "ours": partial(
                    admission.prompt_scores, llm, top_k=top_k, use_tqdm=False
                ),
                "flat": partial(llm.generate, sampling_params=params, use_tqdm=False),
            }
            runs = {
                name: partial(host_seconds, call, (16, 1000), calls=CALLS)
                for name, call in calls.items()
            }
            taken = interleave(runs, rounds)
            case = f"In process, 16 x 1,000 tokens, k={top_k}"
            report.add(Row(case, taken["ours"], "flat_logprobs", taken["flat"]))


def watched(running: Server, shape: tuple[int, int], top_k: int = 20) -> dict[str, Any]:
    """One call's time, the API server's growth, and the slowest /health meanwhile."""
    process, done = psutil.Process(running.pid), threading.Event()
    delays, sizes = [0.0], [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            delays.append(_client.get(f"{running.url}/health").elapsed.total_seconds())
            sizes.append(process.memory_info().rss)

    # Written beforehand, or this process would be the one to hold /health up.
    body = json.dumps({"prompts": fresh(*shape), "top_k": top_k})
    headers, watcher = (
        {"content-type": "application/json"},
        threading.Thread(target=watch),
    )
    watcher.start()
    start = time.perf_counter()
    try:
        reply = _client.post(running.url + ROUTE, content=body, headers=headers)
    finally:
        done.set()
        watcher.join()
    return {
        "seconds": time.perf_counter() - start,
        "growth": (max(sizes) - sizes[0]) / MIB,
        "result": len(reply.raise_for_status().content) / MIB,
        "health": max(delays),
    }


def scale(report: Report, rounds: int) -> None:
    # A sliding window, so that the model's own time is in proportion too.
    model = model_folder(
        "gemma2", max_position_embeddings=2**17, layer_types=["sliding_attention"] * 2
    )
    with server(model, FLAG, policy="cache: {size: 0}") as running:
        by_arrays(running, fresh(4, 1000), 20)
        for case, tenth, whole in [
            ("1,000 prompts of 200 tokens", (100, 200), (1000, 200)),
            ("One prompt of 128k tokens", (1, 2**17 // 10), (1, 2**17)),
        ]:
            taken = [
                (watched(running, tenth), watched(running, whole))
                for _ in range(rounds)
            ]
            small, large = (
                {name: Samples([run[name] for run in runs]) for name in runs[0]}
                for runs in zip(*taken, strict=True)
            )
            limit = Samples([0.25] * rounds)
            for what, ours, name, baseline, unit in [
                ("wall time", large["seconds"], "a tenth", small["seconds"], " s"),
                ("memory", large["growth"], "the result", large["result"], " MiB"),
                ("slowest /health", large["health"], "the limit", limit, " s"),
            ]:
                report.add(Row(f"{case}, {what}", ours, name, baseline, unit))


def limit(report: Report, rounds: int) -> None:
    """The most prompts that a call may have. One round, as it takes minutes."""
    with server(model_folder("llama"), FLAG) as running, ThreadPoolExecutor() as pool:
        by_arrays(running, fresh(100, 2), 0)
        call, charged = pool.submit(watched, running, (MAX_SEQUENCES, 2), 0), 0.0
        while not (charged or call.done()):
            time.sleep(1)
            charged = running.metric("admission_host_bytes") / MIB
        taken = {name: Samples([value]) for name, value in call.result().items()}
    case = f"{MAX_SEQUENCES:,} prompts of 2 tokens"
    report.add(
        Row(
            f"{case}, memory", taken["growth"], "the charge", Samples([charged]), " MiB"
        )
    )
    report.add(
        Row(f"{case}, slowest /health", taken["health"], "the limit", Samples([0.1]))
    )


PARTS = {"http": http, "offline": offline, "scale": scale, "limit": limit}

if __name__ == "__main__":
    args = argument_parser(__doc__, rounds=3, parts=list(PARTS)).parse_args()
    report = Report("teacher")
    for part in args.parts:
        PARTS[part](report, args.rounds)
    report.write(args.out)

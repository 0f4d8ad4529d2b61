"""The callers, the neighbour and the trainer."""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import safetensors.torch

from benchmarks.soak.answers import Checker
from benchmarks.soak.worker import CONTROLS_VARIABLE, WARM_UP_STEPS, open_controls
from tests.support import (
    FLAG,
    MIB,
    NGRAM,
    Server,
    model_folder,
    narrow_model,
    random_tokens,
    server,
)
from tests.support.neighbour import Neighbour

VOCAB_SIZE = 8192
CALLERS = 16
COMPLETIONS = "/v1/completions"
STEMS = [random_tokens(120, seed, VOCAB_SIZE) for seed in range(20)]
FLAGS = (
    FLAG,
    "--worker-cls=benchmarks.soak.worker.SoakWorker",
    "--dtype=float32",
    "--async-scheduling",
    "--max-logprobs=500",
    "--max-model-len=256",
    "--max-num-batched-tokens=1024",
    "--max-num-seqs=48",
    "--block-size=16",
    "--num-gpu-blocks-override=120",  # few enough for requests to be preempted
    "--disable-uvicorn-access-log",
)
POLICY = """
latency: {max_token_gap: 0.1}
queue: {order: fair}
scoring: {serve_hidden_states: true}
cache: {size: 4MiB}  # so that it is full by halfway
"""


class Engine(NamedTuple):
    model: Callable[[], Path]
    # Of the requests. Drafts and a hybrid's states take Triton's slow interpreter.
    share: int
    flags: tuple[str, ...] = ()


ENGINES = {
    "attention": Engine(partial(narrow_model, VOCAB_SIZE), 4),
    "speculation": Engine(
        partial(narrow_model, VOCAB_SIZE), 1, (f"-sc={json.dumps(NGRAM)}",)
    ),
    "hybrid": Engine(partial(model_folder, "hybrid", vocab_size=VOCAB_SIZE), 1),
}
STALL_SECONDS = 2.0
CALLS_BETWEEN_STALLS = 500
SECONDS_BETWEEN_UPDATES = 1.0
CALL_TIMEOUT_SECONDS = 120


@dataclass
class Result:
    """Counts of prompts, each of which is a request to the engine."""

    answered: int = 0
    abandoned: int = 0  # by their callers
    stalled: int = 0
    weight_updates: int = 0
    forced_failures: int = 0
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    # Of the API server, the engine core and the worker: halfway, and at the end.
    resident_mib: list[list[int]] = field(default_factory=list)


def random_call(rng: random.Random, most_prompts: int) -> dict[str, Any]:
    stem = rng.choice(STEMS)
    prompts = [
        stem[: rng.randint(1, 90)] + rng.choices(range(10, 99), k=rng.randint(0, 20))
        for _ in range(min(rng.choice([1, 1, 2, 4]), most_prompts))
    ]
    body = {
        "prompt": prompts,
        "prompt_logprobs": rng.choice(
            [None] * 12 + [0, 1, 1, 1, 5] * 3 + [20, 20, 100]
        ),
        "max_tokens": rng.choice([1, 1, 1, 3, 3, 12]),
        "n": 1,
        "temperature": 0,
        "logprobs": 1,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    if rng.random() < 0.3:
        body |= {"n": rng.choice([1, 1, 3]), "temperature": 1, "top_p": 0.9, "seed": 1}
    return body | {"user": rng.choice(["a", "b", "c", None])}


def as_other_kinds(rng: random.Random, prompts: list[list[int]]) -> dict[str, Any]:
    """A call to the array route, with one item for each of these prompts."""

    def item(ids: list[int]) -> dict[str, Any]:
        if (kind := rng.random()) < 0.5:
            ends = [
                rng.choices(range(10, 99), k=rng.choice([1, 1, 3])) for _ in range(4)
            ]
            return {"context": ids, "continuations": ends}
        if kind < 0.8:
            edges = sorted(rng.choices(range(1, len(ids) + 1), k=4))
            return {"token_ids": ids, "spans": [edges[:2], edges[2:]]}
        turns = zip(["user", "assistant"] * 2, rng.choices(ids, k=4), strict=True)
        return {"messages": [{"role": role, "content": str(n)} for role, n in turns]}

    options = {"top_k": rng.choice([0, 5]), "hidden_states": rng.random() < 0.3}
    return {"prompts": list(map(item, prompts)), **options}


class Soak:
    def __init__(self, running: Server, model: Path, controls: Any, seed: int) -> None:
        self.result = Result()
        self._running, self._controls = running, controls
        self._rng = random.Random(seed)
        self._checker = Checker(model)

    async def run(self, requests: int, failure_rate: float) -> None:
        timeout = aiohttp.ClientTimeout(total=CALL_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(self._running.url, timeout=timeout) as session:
            while self._controls["steps"] <= WARM_UP_STEPS:
                await self._send_all(session, 4 * CALLERS)
            self.result, started = Result(), time.monotonic()
            self._controls["failure_rate"] = failure_rate
            async with asyncio.TaskGroup() as group:
                tasks = (
                    group.create_task(self._crowd()),
                    group.create_task(self._train()),
                )
                for share in requests // 2, requests - requests // 2:
                    await self._send_all(session, share)
                    self.result.resident_mib.append(self._resident_mib())
                for task in tasks:
                    task.cancel()
        self.result.seconds = time.monotonic() - started
        self.result.forced_failures = int(self._controls["forced_failures"])
        self.result.metrics = _settled_metrics(self._running)

    async def _send_all(self, session: aiohttp.ClientSession, requests: int) -> None:
        calls = self._calls(requests)

        async def caller() -> None:
            for body, stalls, patience in calls:
                try:
                    async with asyncio.timeout(patience) as deadline:
                        await self._call(session, body, stalls)
                except TimeoutError:
                    if not deadline.expired():
                        raise
                    self.result.abandoned += len(body["prompt"])

        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    def _calls(self, requests: int) -> Iterator[tuple[dict[str, Any], bool, Any]]:
        """Each call, whether its reader stalls, and when its caller gives up."""
        rng, count = self._rng, 0
        while requests:
            body, patience = random_call(rng, requests), None
            if stalls := count % CALLS_BETWEEN_STALLS == 0:
                # An answer of some 7 MB, which no socket's buffers can take.
                body |= {
                    "prompt": [STEMS[0] + STEMS[1]],
                    "prompt_logprobs": 500,
                    "n": 1,
                }
            elif rng.random() < 0.03:
                patience = rng.uniform(0, 0.1)
            requests, count = requests - len(body["prompt"]), count + 1
            yield body, stalls, patience

    async def _call(
        self, session: aiohttp.ClientSession, body: dict[str, Any], stalls: bool
    ) -> None:
        oldest, route, count = (
            int(self._controls["version"]),
            COMPLETIONS,
            len(body["prompt"]),
        )
        if not stalls and self._rng.random() < 0.25:
            route, body = "/v1/prompt_scores", as_other_kinds(self._rng, body["prompt"])
        async with session.post(route, json=body) as response:
            versions = range(oldest, int(self._controls["version"]) + 1)
            if stalls:
                self.result.stalled += 1
                await asyncio.sleep(STALL_SECONDS)
            text = await response.read()
            assert response.ok, text
        if route == COMPLETIONS:
            self._checker.check(body, json.loads(text), versions)
        else:
            self._checker.check_arrays(body, safetensors.torch.load(text), versions)
        self.result.answered += count

    async def _crowd(self) -> None:
        neighbour, rng = Neighbour(int(self._controls["pid"])), random.Random(1)
        while True:
            neighbour.take_all(leave_bytes=rng.choice([0, 0, 4, 64]) * MIB)
            await asyncio.sleep(rng.uniform(0, 0.1))

    async def _train(self) -> None:
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_UPDATES)
            self._controls["version"] += 1
            self.result.weight_updates += 1

    def _resident_mib(self) -> list[int]:
        worker = psutil.Process(int(self._controls["pid"]))
        processes = psutil.Process(self._running.pid), worker.parent(), worker
        return [process.memory_info().rss // MIB for process in processes]


def _settled_metrics(running: Server) -> dict[str, float]:
    """The counters, once nothing is held or waiting any more."""
    deadline = time.monotonic() + 10
    gauges = "deferred_requests", "host_bytes", "waiting_calls"
    while busy := [name for name in gauges if running.metric(f"admission_{name}")]:
        assert time.monotonic() < deadline, f"{busy} did not return to 0"
        time.sleep(0.2)
    counters: dict[str, float] = {}
    for name, labels, value, *_ in running.metrics():
        if name.endswith("_total") and name.startswith(
            ("admission", "vllm:num_preempt")
        ):
            kinds = [
                labels[key] for key in ("action", "reason", "source") if key in labels
            ]
            counters[" ".join([name, *kinds])] = value
    return counters


def soak(
    engine: str, requests: int, failure_rate: float = 0.02, seed: int = 0
) -> Result:
    """Raises at the first answer that is lost or wrong."""
    with tempfile.NamedTemporaryFile() as file:
        controls = open_controls(file.name, create=True)
        env = {
            CONTROLS_VARIABLE: file.name,
            "ADMISSION_TESTBED_PROFILE": "1",
            # Or the server may close an idle connection just as the client reuses it.
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
        }
        model, flags = ENGINES[engine].model(), (*FLAGS, *ENGINES[engine].flags)
        with server(
            model, *flags, headroom=64 * MIB, policy=POLICY, env=env
        ) as running:
            run = Soak(running, model, controls, seed)
            try:
                asyncio.run(run.run(requests, failure_rate))
            except Exception as error:
                error.add_note(f"The server's log ends:\n{running.log[-3000:]}")
                raise
    return run.result

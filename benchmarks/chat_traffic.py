"""Clients for the latency benchmark: chat streams, floods and competing callers."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import httpx
import numpy as np

from benchmarks.simulation import LEARNING_STEPS

ROUTE = "/v1/completions"
STREAMS = 4
PROMPT_TOKENS = 1000
FLOOD_CLIENTS = 3
# The route, and a call's body given its prompt.
FLOODS: dict[str, tuple[str, Callable[[list[int]], dict[str, Any]]]] = {
    "scored": (
        ROUTE,
        lambda ids: {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 0},
    ),
    "start row": ("/v1/prompt_scores", lambda ids: {"prompts": [ids], "start": 750}),
    "plain": (ROUTE, lambda ids: {"prompt": ids, "max_tokens": 1}),
}
_random = np.random.default_rng(0)


class Measured(NamedTuple):
    p99: float
    tokens_per_second: float


def prompt(num_tokens: int) -> list[int]:
    return _random.integers(10, 2000, num_tokens).tolist()


async def complete(client: httpx.AsyncClient, prompts: Any, **options: Any) -> float:
    """Returns the call's seconds."""
    reply = await client.post(
        ROUTE, json={"prompt": prompts, "max_tokens": 1} | options
    )
    return reply.raise_for_status().elapsed.total_seconds()


async def events(client: httpx.AsyncClient, **body: Any) -> AsyncIterator[str]:
    body |= {"stream": True, "return_token_ids": True, "temperature": 0}
    async with client.stream("POST", ROUTE, json=body) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                yield line.removeprefix("data: ")


async def beside_chat(client: httpx.AsyncClient, flood: str, steps: int) -> Measured:
    """The streams' gaps and the flood's rate, over this many steps of both."""
    finished: list[float] = []

    async def chat() -> list[float]:
        body = {"max_tokens": LEARNING_STEPS + steps, "ignore_eos": True}
        stream = events(client, prompt=prompt(8), **body)
        return [time.perf_counter() async for _ in stream][LEARNING_STEPS:]

    async def send_prompts() -> None:
        route, body_for = FLOODS[flood]
        while True:
            reply = await client.post(route, json=body_for(prompt(PROMPT_TOKENS)))
            reply.raise_for_status()
            finished.append(time.perf_counter())

    chats = asyncio.gather(*(chat() for _ in range(STREAMS)))
    await asyncio.sleep(0.05)  # so that the streams are first in the queue
    flooding = asyncio.gather(*(send_prompts() for _ in range(FLOOD_CLIENTS)))
    streams = await chats
    flooding.cancel()
    await asyncio.wait([flooding])
    if not isinstance(error := flooding.exception(), asyncio.CancelledError):
        raise error
    await complete(client, prompt(8))  # wait out what the flood left in flight

    gaps = np.concatenate([np.diff(times) for times in streams])
    during = [at for at in finished if streams[0][0] <= at <= streams[0][-1]]
    rate = PROMPT_TOKENS / np.diff(during).mean() if len(during) > 1 else 0.0
    return Measured(float(np.quantile(gaps, 0.99)), float(rate))


def every_prefix() -> dict[str, Any]:
    document = prompt(1000)
    prompts = [[*document[:end], 5] for end in range(1, 1001)]
    return {"prompts": prompts, "start": [len(ids) - 1 for ids in prompts]}


def many_endings() -> dict[str, Any]:
    stem = prompt(3000)
    return {"prompts": [stem + prompt(2) for _ in range(500)], "top_k": 20}


# Calls that are nearly all reuse, so that their time is the scheduler's own.
SHARING_CALLS = {"1,000 prefixes": every_prefix, "500 endings": many_endings}


async def beside_one_call(client: httpx.AsyncClient, body: dict[str, Any]) -> Measured:
    """The streams' gaps for as long as one call to the array route takes."""
    content, has_learnt = json.dumps(body), asyncio.Event()
    streams: list[list[float]] = [[] for _ in range(STREAMS)]

    async def chat(times: list[float]) -> None:
        options = {"max_tokens": 4000, "ignore_eos": True}
        async for _ in events(client, prompt=prompt(8), **options):
            times.append(time.perf_counter())
            if len(times) == LEARNING_STEPS:
                has_learnt.set()

    chats = [asyncio.create_task(chat(times)) for times in streams]
    await has_learnt.wait()
    start, headers = time.perf_counter(), {"content-type": "application/json"}
    options = {"content": content, "headers": headers}
    async with client.stream("POST", "/v1/prompt_scores", **options) as reply:
        async for _ in reply.raise_for_status().aiter_raw():
            pass
    seconds = time.perf_counter() - start
    for task in chats:
        task.cancel()
    await asyncio.wait(chats)
    gaps = np.concatenate([np.diff(times[LEARNING_STEPS:]) for times in streams])
    tokens = sum(map(len, body["prompts"]))
    return Measured(float(np.quantile(gaps, 0.99)), tokens / seconds)


async def steps_behind_a_batch(client: httpx.AsyncClient, step_tokens: int) -> float:
    """A 200-token call's time, in steps of another caller's 16 long prompts."""
    prompts = [prompt(2 * step_tokens) for _ in range(16)]
    batch = asyncio.create_task(complete(client, prompts, prompt_logprobs=0))
    await asyncio.sleep(0.5)
    seconds = await complete(client, prompt(200), prompt_logprobs=0)
    return seconds / (await batch / (2 * len(prompts)))


async def shares(client: httpx.AsyncClient, num_callers: int = 50) -> np.ndarray:
    """Each caller's tokens over the mean, while all of them have prompts waiting."""
    served = np.zeros(num_callers)
    has_begun = np.zeros(num_callers, bool)

    async def call(caller: int, length: int) -> None:
        prompts = [prompt(length) for _ in range(2400 // length)]
        async for line in events(client, prompt=prompts, max_tokens=1):
            if json.loads(line)["choices"][0]["finish_reason"]:
                has_begun[caller] = True
                served[caller] += length * has_begun.all()

    lengths = zip(range(num_callers), itertools.cycle((40, 60, 80)))
    calls = [asyncio.create_task(call(*each)) for each in lengths]
    done, rest = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    for task in rest:
        task.cancel()
    done.pop().result()
    return served / served.mean()

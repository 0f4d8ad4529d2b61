"""The front end's peak memory for each form of result, beside the gate's estimate."""

import tracemalloc
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
from vllm import SamplingParams

from admission.engine.frontend.front_end import front_ends
from admission.engine.frontend.gate.pricing import Price
from admission.engine.frontend.gate.tickets import Ticket
from tests.support import front_end
from tests.support.synthetic_server import SyntheticServer

# A case grows until its estimate is this much, so that its peak is above 16 MiB.
ESTIMATE_BYTES = 24 * 2**20
_PROMPT_ROWS = 4096

_FLAT = {"flat_logprobs": True}
_BARE = {"flat_logprobs": True, "detokenize": False}
# Each form's `SamplingParams` for a batch of prompts, given rows and k.
_IN_PYTHON: dict[str, Callable[[int, int], dict]] = {
    "objects": lambda rows, k: {"prompt_logprobs": k},
    "flat": lambda rows, k: {"prompt_logprobs": k, **_BARE},
    "flat with text": lambda rows, k: {"prompt_logprobs": k, **_FLAT},
    "given ids": lambda rows, k: {"prompt_logprob_token_ids": np.ones((rows, k), int)},
    "sampled objects": lambda rows, k: {"logprobs": k},
    "sampled flat": lambda rows, k: {"logprobs": k, **_BARE},
    "sampled flat with text": lambda rows, k: {"logprobs": k, **_FLAT},
}
# Each form's request, given prompts and k.
_PROMPTS_OVER_HTTP: dict[str, Callable[[list[list[int]], int], front_end.Send]] = {
    "echo": front_end.echo,
    "prompt_logprobs": front_end.prompt_logprobs,
    "streamed echo": lambda prompts, k: front_end.echo(prompts, k, stream=True),
    "given ids over HTTP": lambda prompts, k: front_end.generate(
        prompts[0],
        {"prompt_logprob_token_ids": [list(range(999, 999 + k))] * len(prompts[0][1:])},
    ),
    "flat over HTTP": lambda prompts, k: front_end.generate(
        prompts[0], {"prompt_logprobs": k, **_FLAT}
    ),
}
# In these forms, a batch takes about half of what its prompts would one by one.
_HALF_PASSING = {"flat", "flat with text", "given ids", "streamed echo"}
_SAMPLED_OVER_HTTP = {
    f"{'streamed ' * stream}{route}": (route, stream)
    for route in front_end.SAMPLING_ROUTES
    for stream in (False, True)
}


def cases() -> Iterator[tuple[str, int]]:
    """Each form's name and a k at which it reaches its size in a few seconds."""
    for name in "objects", "echo", "prompt_logprobs":
        yield from ((name, top_k) for top_k in (0, 1, 20, 100))
    for name in "flat", "flat with text", "given ids", "streamed echo":
        yield from ((name, top_k) for top_k in (20, 1000))
    yield from (("given ids over HTTP", 100), ("flat over HTTP", 100))
    for name in "sampled objects", "chat", "streamed responses":
        yield name, 20
    for name in "sampled objects", "sampled flat", "sampled flat with text":
        yield name, 1000
    yield from ((name, 1000) for name in _SAMPLED_OVER_HTTP)


async def measure(
    server: SyntheticServer, name: str, top_k: int, text: list[int]
) -> tuple[int, int]:
    """The estimate and the peak in bytes, for prompts made of the tokens `text`."""
    few_rows = 100  # which also has their tokens decoded
    estimate, _ = await _run(server, name, top_k, text, few_rows, traced=False)
    rows = ESTIMATE_BYTES * few_rows // estimate
    if name.startswith("sampled flat"):
        # Their columns double. Tracing would count the part that is never touched.
        rows = 1 << rows.bit_length()
    elif name in _HALF_PASSING and rows > 2 * _PROMPT_ROWS:
        rows *= 2
    return await _run(server, name, top_k, text, rows, traced=True)


async def _run(
    server: SyntheticServer,
    name: str,
    top_k: int,
    text: list[int],
    rows: int,
    traced: bool,
) -> tuple[int, int]:
    count = max(rows // _PROMPT_ROWS, 1)
    # They differ from the start, so that they share nothing.
    prompts = [
        np.resize(np.roll(text, -shift), rows // count + 1).tolist()
        for shift in range(count)
    ]
    estimates = []
    if name in _IN_PYTHON:
        options = _IN_PYTHON[name](rows // count, top_k)
        if "logprobs" in options:
            options |= {"max_tokens": rows // count, "ignore_eos": True}
            prompts = [text[:2]] * count
        sends = [front_end.objects(prompt, **options) for prompt in prompts]
        # As `LLM` does, count the whole batch as one call.
        ticket = Ticket(front_ends[server.engine.input_processor].gate)
        params = SamplingParams(**{"max_tokens": 1} | options)
        for prompt in prompts:
            Price(ticket, params, len(prompt)).add_to_ticket()
        estimates = [ticket.needed_bytes]
    elif name in _PROMPTS_OVER_HTTP:
        sends = [_PROMPTS_OVER_HTTP[name](prompts, top_k)]
    else:
        route, stream = _SAMPLED_OVER_HTTP[name]
        sends = [front_end.sampled(route, rows, top_k, stream)]

    def close(
        ticket: Ticket, original: Callable[[Ticket], None] = Ticket.close
    ) -> None:
        estimates.append(ticket.needed_bytes)
        original(ticket)

    with mock.patch.object(Ticket, "close", close):
        if traced:
            tracemalloc.start()
        try:
            results = [await send(server) for send in sends]
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    del results
    return estimates[0], peak_bytes

"""Requests for logprobs on each route of a synthetic server."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from tests.support.synthetic_server import SyntheticServer

Send = Callable[[SyntheticServer], Awaitable[Any]]

SAMPLING_ROUTES = "completions", "chat", "responses", "generate text", "generate tokens"


def post(path: str, **body: Any) -> Send:
    content = json.dumps(body).encode()

    async def discard(piece: bytes) -> None:
        pass

    async def send(server: SyntheticServer) -> None:
        assert (await server.call(path, content, read=discard)).status == 200

    return send


def echo(prompt: Any, top_k: int, **more: Any) -> Send:
    """What lm-eval's `local-completions` backend sends, at k=1."""
    options = {"echo": True, "logprobs": top_k, "max_tokens": 1, "temperature": 0}
    return post("/v1/completions", prompt=prompt, **options | more)


def prompt_logprobs(prompt: Any, top_k: int) -> Send:
    return post("/v1/completions", prompt=prompt, prompt_logprobs=top_k, max_tokens=1)


def generate(prompt: list[int], params: dict[str, Any], **more: Any) -> Send:
    path, params = "/inference/v1/generate", {"max_tokens": 1} | params
    return post(path, token_ids=prompt, sampling_params=params, **more)


def sampled(route: str, tokens: int, top_k: int | None, stream: bool) -> Send:
    """A request to one of `SAMPLING_ROUTES`, for `tokens` tokens with logprobs."""
    if route == "completions":
        body = {"prompt": "Hello", "max_tokens": tokens, "logprobs": top_k}
        return post("/v1/completions", stream=stream, **body)
    if route == "chat":
        body = {
            "messages": [{"role": "user", "content": "Hello"}],
            "max_tokens": tokens,
        }
        if top_k is not None:
            body |= {"logprobs": True, "top_logprobs": top_k}
        return post("/v1/chat/completions", stream=stream, **body)
    if route == "responses":
        body = {"input": "Hello", "max_output_tokens": tokens, "top_logprobs": top_k}
        include = ["message.output_text.logprobs"]
        return post("/v1/responses", stream=stream, include=include, **body)
    params = {"max_tokens": tokens, "logprobs": top_k}
    return generate([5, 6], params, stream=stream, output_mode=route.split()[1])


def objects(prompt: list[int], **options: Any) -> Send:
    """Results as Python objects, from the same output processor as `LLM`'s."""
    options = {"max_tokens": 1, "output_kind": RequestOutputKind.FINAL_ONLY} | options
    params = SamplingParams(**options)

    async def send(server: SyntheticServer) -> Any:
        rendered = {"type": "token", "prompt_token_ids": prompt}
        outputs = server.engine.generate(rendered, params, "0")
        return [output async for output in outputs]

    return send

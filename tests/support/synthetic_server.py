"""vLLM's real API server, called in process, on an engine core that makes up scores."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

# Ids, logprobs and ranks for rows with these targets, each with k more entries.
Scores = Callable[[list[int], int], tuple[np.ndarray, np.ndarray, np.ndarray]]
# How many generated tokens `Scores` is asked for at a time.
SAMPLED_AT_ONCE = 100


def prompt_again(prompt: list[int], length: int) -> list[int]:
    return np.resize(prompt, length).tolist()


class SyntheticCore:
    """Answers each request at once, with the tokens that `tokens` gives."""

    def __init__(self, scores: Scores, vllm_config: Any) -> None:
        self.scores = scores
        self.tokens = prompt_again
        # The CPU time spent on making up answers.
        self.seconds = 0.0
        self.vllm_config = vllm_config
        self.vocab_size = vllm_config.model_config.get_vocab_size()
        self.client_index = 0
        self.resources = SimpleNamespace(engine_dead=False)
        self.engine_ranks_managed = [0]
        self.added: list[Any] = []
        self.aborted: list[str] = []
        # One step's outputs, or a whole answer's, made as the server asks for them.
        self.outputs: asyncio.Queue[Any] = asyncio.Queue()
        self._answering: Iterator[EngineCoreOutputs] = iter(())
        # Otherwise requests stay in `added` until `answer` is called.
        self.answers_at_once = True
        # Says whether the server has yet to take the last step's outputs. While it
        # does, the next step waits, so a stream gets an event for each token.
        self.is_behind: Callable[[], bool] = lambda: False

    def answer(self, request: Any) -> None:
        self.outputs.put_nowait(self._steps(request))

    def _steps(self, request: Any) -> Iterator[EngineCoreOutputs]:
        params, prompt = request.sampling_params, list(request.prompt_token_ids)
        tokens = self.tokens(prompt, params.max_tokens)
        for step, token in enumerate(tokens):
            output = EngineCoreOutput(request.request_id, [token])
            if step == 0 and params.prompt_logprobs is not None:
                targets = prompt[1 + (params.prompt_logprob_start or 0) :]
                arrays = self._rows(targets, params.prompt_logprobs)
                tensors = LogprobsTensors(*map(torch.from_numpy, arrays))
                output.new_prompt_logprobs_tensors = tensors
            if step == 0 and params.prompt_logprob_token_ids is not None:
                shape = params.prompt_logprob_token_ids.shape
                scores = np.full(shape, -1.0, np.float32)
                output.prompt_token_id_logprobs = torch.from_numpy(scores)
            if step == params.max_tokens - 1:
                output.finish_reason = FinishReason.LENGTH
            batch = EngineCoreOutputs(outputs=[output])
            if params.num_logprobs is not None:
                row = step % SAMPLED_AT_ONCE
                if row == 0:
                    ahead = tokens[step : step + SAMPLED_AT_ONCE]
                    sampled = self._rows(ahead, params.num_logprobs)
                rows = LogprobsLists(*(a[row : row + 1] for a in sampled), [0, 1])
                if hasattr(batch, "packed_logprobs"):
                    batch.packed_logprobs = rows
                else:  # vLLM 0.35
                    output.new_logprobs = rows
            yield batch

    def _rows(self, targets: list[int], top_k: int) -> tuple[np.ndarray, ...]:
        return self.scores(targets, self.vocab_size if top_k == -1 else top_k)

    async def add_request_async(self, request: Any) -> None:
        if self.answers_at_once:
            self.answer(request)
        else:
            self.added.append(request)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self.aborted += request_ids

    async def get_output_async(self) -> EngineCoreOutputs:
        while self.is_behind():
            await asyncio.sleep(0)
        while True:
            start = time.process_time()
            outputs = next(self._answering, None)
            self.seconds += time.process_time() - start
            if outputs is not None:
                return outputs
            queued = await self.outputs.get()
            if isinstance(queued, EngineCoreOutputs):
                return queued
            self._answering = queued

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def call_utility_all_async(self, *args: Any) -> list[Any]:
        return []

    def shutdown(self, timeout: float | None = None) -> None:
        pass


@dataclass
class Reply:
    status: int
    headers: dict[bytes, bytes]
    body: bytes


@dataclass
class SyntheticServer:
    app: Any
    engine: AsyncLLM
    core: SyntheticCore

    def keep_pace(self) -> "SyntheticServer":
        """Give the server one step's outputs at a time, as a real engine does."""
        states = self.engine.output_processor.request_states
        self.core.is_behind = lambda: any(s.queue.output for s in states.values())
        return self

    async def call(
        self,
        path: str,
        body: dict[str, Any] | bytes | None = None,
        *,
        gone: asyncio.Event | None = None,
        read: Callable[[bytes], Awaitable[None]] | None = None,
        headers: Sequence[tuple[bytes, bytes]] = (),
    ) -> Reply:
        """POST `body`, or GET. The client leaves when `gone` is set.

        If `read` is given, it gets the response's pieces instead of the reply.
        """
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        incoming = [{"type": "http.request", "body": content}]
        start: dict[str, Any] = {}
        pieces = []

        async def receive() -> dict[str, Any]:
            if incoming:
                return incoming.pop()
            await (gone or asyncio.Event()).wait()
            return {"type": "http.disconnect"}

        async def send(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                start.update(message)
            elif read is not None:
                await read(message["body"])
            else:
                pieces.append(message["body"])

        scope = {
            "type": "http",
            "scheme": "http",
            "method": "GET" if body is None else "POST",
            "path": path,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json"), *headers],
        }
        await self.app(scope, receive, send)
        return Reply(start["status"], dict(start["headers"]), b"".join(pieces))


async def synthetic_server(model: str, scores: Scores, *flags: str) -> SyntheticServer:
    """What `vllm serve MODEL FLAGS` builds, but for the engine core and the socket."""
    parser = make_arg_parser(FlexibleArgumentParser())
    args = parser.parse_args(["--model", model, "--disable-log-stats", *flags])
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    core = SyntheticCore(scores, config)
    with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core):
        engine = AsyncLLM.from_vllm_config(config, disable_log_stats=True)
    app = build_app(args, ("generate",), engine.model_config)
    await init_app_state(engine, app.state, args, ("generate",))
    return SyntheticServer(app, engine, core)

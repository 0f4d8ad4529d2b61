"""What scores a file: an engine of our own, or a server. A refusal is a ValueError."""

import asyncio
import ctypes
import json
import os
import signal
from typing import Any

import httpx
import safetensors.numpy

import admission
from admission.cli.console import CommandError
from admission.cli.engines import FLAG, parse_flags

# A job may be resumed with other values of these, since they change no score.
_SIZING_FLAGS = {"gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_seqs"}
_SIZING_FLAGS |= {"max_num_batched_tokens", "tensor_parallel_size", "enforce_eager"}
_SET_PDEATHSIG = 1


class Engine:
    def __init__(self, model: str, flags: list[str], top_k: int) -> None:
        from vllm import AsyncEngineArgs

        self._arguments = arguments = parse_flags(AsyncEngineArgs, model, flags)
        defaults = vars(parse_flags(AsyncEngineArgs, "", []))
        self.identity = {
            name: str(value)
            for name, value in vars(arguments).items()
            if value != defaults[name] and name not in {*_SIZING_FLAGS, "hf_token"}
        }
        arguments.scheduler_cls = arguments.scheduler_cls or FLAG
        arguments.max_logprobs = top_k
        self._engine: Any = None

    def start(self) -> None:
        from vllm.v1.engine.async_llm import AsyncLLM

        # If we are killed, the engine must not keep the GPU from the run that resumes.
        prctl = ctypes.CDLL(None).prctl
        os.register_at_fork(
            after_in_child=lambda: prctl(_SET_PDEATHSIG, signal.SIGKILL)
        )
        self._engine = AsyncLLM.from_engine_args(self._arguments)
        self.window = self._engine.model_config.max_model_len

    async def score(self, prompts: list[Any], **options: Any) -> dict[str, Any]:
        return await admission.prompt_scores_async(self._engine, prompts, **options)

    async def tokenize(self, text: str, adds: bool) -> list[int]:
        encode = self._engine.renderer.get_tokenizer().encode
        return await asyncio.to_thread(encode, text, add_special_tokens=adds)

    def close(self) -> None:
        if self._engine:
            self._engine.shutdown()


class Server:
    def __init__(self, url: str) -> None:
        key = os.environ.get("VLLM_API_KEY")
        self._client = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=10),
        )
        model = self._call("GET", "/v1/models").json()["data"][0]
        self.window = model["max_model_len"]
        self.identity = {"model": model["root"], "max_model_len": str(self.window)}

    def start(self) -> None:
        pass

    async def score(self, prompts: list[Any], **options: Any) -> dict[str, Any]:
        body = {"prompts": prompts, **options}
        data = (await self._post("/v1/prompt_scores", body)).content
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        errors = json.loads(header["__metadata__"]["errors"])
        return safetensors.numpy.load(data) | {
            "errors": {int(i): e for i, e in errors.items()}
        }

    async def tokenize(self, text: str, adds: bool) -> list[int]:
        body = {"prompt": text, "add_special_tokens": adds}
        return (await self._post("/tokenize", body)).json()["tokens"]

    def close(self) -> None:
        self._client.close()

    async def _post(self, path: str, body: Any) -> httpx.Response:
        return await asyncio.to_thread(self._call, "POST", path, body)

    def _call(self, method: str, path: str, body: Any = None) -> httpx.Response:
        try:
            reply = self._client.request(method, path, json=body)
        except TypeError as error:  # such as an image's bytes, from Parquet
            raise ValueError(error) from None
        except httpx.TransportError as error:
            raise CommandError(f"the server does not answer: {error}") from None
        if reply.status_code == 400:
            raise ValueError(reply.json()["error"]["message"])
        if reply.status_code == 404:
            raise CommandError(
                f"the server has no {path}; does it run with the plugin?"
            )
        if not reply.is_success:
            raise CommandError(
                f"the server gave {reply.status_code}: {reply.text:.300}"
            )
        return reply

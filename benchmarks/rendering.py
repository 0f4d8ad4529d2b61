"""What the API server spends on logprobs, with the plugin and without.

Both sides are vLLM's real app in this process, on a synthetic engine core that
replays a real model's scores. So the time is the API server's alone: parsing
the request, processing the engine's output and writing the response.
"""

import asyncio
import functools
import gc
import json
import socket
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.pairs import SMOL as MODEL  # isort: skip
import httpx
import numpy as np
import torch
import transformers
import uvicorn
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from admission.cost.host import host_bytes
from admission.engine.frontend.state import front_ends
from benchmarks.harness import Report, Row, Samples, argument_parser, interleave
from tests.support.synthetic_server import SyntheticServer, synthetic_server

MAX_TOP_K = 100
PROMPT_TOKENS = 500
ENGLISH = (Path(__file__).parents[1] / "LICENSE").read_text()
CHINESE = (
    "清晨的渡口还没有人。老船工把缆绳解开。河面上的雾慢慢散去。对岸的集市已经传来叫卖声。"
    "他记得小时候这里没有桥。每逢赶集的日子。船上总是挤满挑着蔬菜和鸡鸭的乡亲。"
    "如今汽车从下游的大桥上驶过。坐船的只剩几个学生和写生的画家。他却依旧每天早起。"
    "先看水位。再听风向。然后烧一壶茶。等第一位客人沿着石阶走下来。"
    "有人问他为什么不肯退休。他笑着说。河水天天不同。总得有人替它记着。"
    "傍晚收工以后。他把当天的天气和乘客的数目写进一本旧账簿。这样的账簿已经堆满了阁楼。"
)

Send = Callable[[SyntheticServer], Awaitable[Any]]


class Replay:
    """The model's scores for one text, repeated for prompts that repeat it."""

    def __init__(self, model: Any, token_ids: list[int]) -> None:
        self.prompt = token_ids[:PROMPT_TOKENS]
        with torch.no_grad():
            logprobs = model(torch.tensor([self.prompt])).logits[0].log_softmax(-1)
        targets = torch.tensor(self.prompt).roll(-1)[:, None]
        ids = torch.cat([targets, logprobs.topk(MAX_TOP_K).indices], dim=1)
        self.logprobs = logprobs.gather(1, ids).numpy()
        self.ranks = (logprobs >= logprobs.gather(1, targets)).sum(1).numpy()
        self.ids = ids.int().numpy()

    def __call__(self, targets: list[int], top_k: int) -> Any:
        rows = np.arange(len(targets)) % len(self.prompt)
        ids = self.ids[rows, : top_k + 1]
        ids[:, 0] = targets
        return ids, self.logprobs[rows, : top_k + 1], self.ranks[rows]


def post(path: str, **body: Any) -> Send:
    content = json.dumps({"max_tokens": 1, "temperature": 0} | body).encode()

    async def discard(piece: bytes) -> None:
        pass

    async def send(server: SyntheticServer) -> None:
        assert (await server.call(path, content, read=discard)).status == 200

    return send


def echo(prompt: list[int], top_k: int, **more: Any) -> Send:
    """What lm-eval's `local-completions` backend sends, at k=1."""
    return post("/v1/completions", prompt=[prompt], echo=True, logprobs=top_k, **more)


def objects(prompt: list[int], top_k: int, detokenize: bool = True) -> Send:
    """Results as Python objects, from the same output processor as `LLM`'s."""

    async def send(server: SyntheticServer) -> Any:
        params = SamplingParams(
            prompt_logprobs=top_k,
            max_tokens=1,
            detokenize=detokenize,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        rendered = {"type": "token", "prompt_token_ids": prompt}
        return [out async for out in server.engine.generate(rendered, params, "0")]

    return send


async def microseconds_a_row(server: SyntheticServer, send: Send, calls: int) -> float:
    kept = []  # as `LLM` keeps a batch's results, for the collector to walk
    gc.collect()
    start = time.process_time()
    for _ in range(calls):
        # Token texts stay warm, as on a running server. Repairs depend on the
        # prompt, so remembering them from the same one would be cheating.
        if front := front_ends.get(server.engine.input_processor):
            front.token_text.forget_repairs()
        kept.append(await send(server))
    return (time.process_time() - start) / calls / PROMPT_TOKENS * 1e6


async def longest_health_ms(server: SyntheticServer, prompt: list[int]) -> float:
    """Over a real socket, polled while one k=20 `echo` response is built and sent."""
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1}

    def poll() -> float:
        longest = 0.0
        with ThreadPoolExecutor() as pool, httpx.Client(timeout=None) as client:
            large = pool.submit(client.post, f"{url}/v1/completions", json=body)
            while not large.done():
                start = time.perf_counter()
                client.get(f"{url}/health").raise_for_status()
                longest = max(longest, time.perf_counter() - start)
                time.sleep(0.01)
        large.result().raise_for_status()
        return longest * 1e3

    http = uvicorn.Server(uvicorn.Config(server.app, lifespan="off", log_config=None))
    serving = asyncio.create_task(http.serve([listener]))
    try:
        return await asyncio.to_thread(poll)
    finally:
        http.should_exit = True
        await serving


async def peak_mib(server: SyntheticServer, send: Send) -> float:
    await send(server)
    tracemalloc.start()
    await send(server)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 2**20


def time_cases(texts: dict[str, Replay], decode: Callable[..., str]) -> Any:
    english, chinese = texts["English"], texts["Chinese"]
    chat = [{"role": "user", "content": decode(english.prompt[30:])}]
    for k in (1, 20, MAX_TOP_K):
        yield f"echo, k={k}", english, k, echo(english.prompt, k), 0.25
        yield f"echo, Chinese, k={k}", chinese, k, echo(chinese.prompt, k), 0.25
        send = post("/v1/completions", prompt=english.prompt, prompt_logprobs=k)
        yield f"prompt_logprobs, k={k}", english, k, send, 0.25
        send = post("/v1/chat/completions", messages=chat, prompt_logprobs=k)
        yield f"chat prompt_logprobs, k={k}", english, k, send, 0.25
        yield f"objects, k={k}", english, k, objects(english.prompt, k), None
    yield "objects, no text, k=1", english, 1, objects(english.prompt, 1, False), None


def memory_cases(replay: Replay) -> Any:
    for k, rows in ((0, 8000), (1, 8000), (20, 4000), (MAX_TOP_K, 2000)):
        prompt = (replay.prompt * 20)[: rows + 1]
        yield f"echo, k={k}", echo(prompt, k), host_bytes(rows, k, True)
        yield f"objects, k={k}", objects(prompt, k), host_bytes(rows, k, False)
        rows //= 8
        dumped_bytes = host_bytes(rows, k, True, dumped=True)
        send = echo(prompt[: rows + 1], k, stream=True)
        yield f"streamed echo, k={k}", send, dumped_bytes
        chat = [{"role": "user", "content": "Hello"}]
        options = {"max_tokens": rows, "logprobs": True, "top_logprobs": k}
        send = post("/v1/chat/completions", messages=chat, **options)
        yield f"generated by chat, k={k}", send, dumped_bytes


def main() -> None:
    parser = argument_parser(__doc__, rounds=3)
    parser.add_argument("--memory", action="store_true", help="check `host_bytes`")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    texts = {
        name: Replay(model, tokenizer.encode(text))
        for name, text in (
            ("English", " ".join(ENGLISH.split())),
            ("Chinese", CHINESE * 2),
        )
    }
    english = texts["English"]

    run = asyncio.Runner().run
    flags = [f"--max-logprobs={MAX_TOP_K}"]
    stock = run(synthetic_server(MODEL, english, *flags))
    flags.append("--scheduler-cls=admission.Scheduler")
    ours = run(synthetic_server(MODEL, english, *flags))
    gc.freeze()  # as `vllm serve` does once it has started

    def compare(case: str, measure: Any, unit: str, at_most: float | None) -> Row:
        sides = {
            "ours": lambda: run(measure(ours)),
            "stock": lambda: run(measure(stock)),
        }
        taken = interleave(sides, args.rounds)
        return Row(case, taken["ours"], "stock", taken["stock"], unit, at_most)

    report = Report("host-memory" if args.memory else "rendering")
    if args.memory:
        for case, send, estimate_bytes in memory_cases(english):
            peak, estimate = run(peak_mib(ours, send)), estimate_bytes / 2**20
            report.add(
                Row(case, Samples([peak]), "estimate", Samples([estimate]), " MiB", 1)
            )
    else:
        prompt = (english.prompt * 17)[:8191]
        health = functools.partial(longest_health_ms, prompt=prompt)
        report.add(compare("longest /health, 8,191 tokens, k=20", health, " ms", None))
        for case, replay, top_k, send, at_most in time_cases(texts, tokenizer.decode):
            ours.core.scores = stock.core.scores = replay
            calls = max(20 // top_k, 1)
            cpu = functools.partial(microseconds_a_row, send=send, calls=calls)
            report.add(compare(case, cpu, " µs a row", at_most))
    report.write(args.out)


if __name__ == "__main__":
    main()

"""What the API server spends on logprobs, with the plugin and without.

Both sides are vLLM's real app in this process, on a synthetic engine core that
replays a real model's scores. So the time is the API server's alone: parsing
the request, processing the engine's output and writing the response.

`--memory` compares the peaks with the estimates that the host gate works with.
"""

import asyncio
import functools
import gc
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.pairs import SMOL as MODEL  # isort: skip
import httpx
import numpy as np
import torch
import transformers
import uvicorn

from benchmarks.harness import Report, Row, Samples, argument_parser, interleave
from tests.support import FLAG, front_end, peaks
from tests.support.front_end import Send
from tests.support.synthetic_server import (
    SAMPLED_AT_ONCE,
    SyntheticServer,
    synthetic_server,
)

MAX_TOP_K = 1000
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

# A case's name, its text, the rows that it makes, and the request.
Case = tuple[str, "Replay", int, Send]


class Replay:
    """The model's scores for one text, for prompts and answers that repeat it."""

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

    def answer(self, prompt: list[int], length: int) -> list[int]:
        return np.resize(self.ids[:SAMPLED_AT_ONCE, 0], length).tolist()


async def microseconds_a_row(server: SyntheticServer, send: Send, rows: int) -> float:
    gc.collect()
    start = time.process_time() - server.core.seconds
    await send(server)
    return (time.process_time() - server.core.seconds - start) / rows * 1e6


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


def prompt_cases(texts: dict[str, Replay]) -> Iterator[Case]:
    for k in 1, 20, 100:
        for name, text in texts.items():
            send = front_end.echo(text.prompt, k)
            yield f"echo, {name}, k={k}", text, PROMPT_TOKENS, send
        text = texts["English"]
        send = front_end.prompt_logprobs(text.prompt, k)
        yield f"prompt_logprobs, k={k}", text, PROMPT_TOKENS, send
        send = front_end.objects(text.prompt, prompt_logprobs=k)
        yield f"prompt objects, k={k}", text, PROMPT_TOKENS, send


def sampled_cases(texts: dict[str, Replay]) -> Iterator[Case]:
    for name, k, rows in ("English", 100, 100), ("Chinese", 100, 100):
        for route in front_end.SAMPLING_ROUTES:
            for stream in False, True:
                case = f"{route}{', streamed' * stream}, {name}, k={k}"
                yield case, texts[name], rows, front_end.sampled(route, rows, k, stream)
    for route, k, rows in (
        ("responses", 0, 200),
        ("chat", 0, 200),
        ("completions", 8, 200),
        ("chat", MAX_TOP_K, 20),
    ):
        for stream in False, True:
            send = front_end.sampled(route, rows, k, stream)
            case = f"{route}{', streamed' * stream}, English, k={k}"
            yield case, texts["English"], rows, send
    send = front_end.objects([1, 2], logprobs=100, max_tokens=100)
    yield "sampled objects, k=100", texts["English"], 100, send


def plain_cases(texts: dict[str, Replay]) -> Iterator[Case]:
    for stream in False, True:
        send = front_end.sampled("chat", 2000, None, stream)
        yield f"chat{', streamed' * stream}, no logprobs", texts["English"], 2000, send


def main() -> None:
    parts = {"prompt": prompt_cases, "sampled": sampled_cases, "plain": plain_cases}
    parser = argument_parser(__doc__, rounds=3, parts=[*parts, "health"])
    parser.add_argument("--memory", action="store_true", help="check the estimates")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    english = Replay(model, tokenizer.encode(" ".join(ENGLISH.split())))
    texts = {
        "English": english,
        "Chinese": Replay(model, tokenizer.encode(CHINESE * 2)),
    }

    run = asyncio.Runner().run
    # No model runs, and the longest answers need more than SmolLM2's context.
    longer = '--hf-overrides={"max_position_embeddings": 32768}'
    flags = f"--max-logprobs={MAX_TOP_K}", "--enable-scale-out", longer
    stock = run(synthetic_server(MODEL, english, *flags)).keep_pace()
    ours = run(synthetic_server(MODEL, english, *flags, FLAG)).keep_pace()
    gc.freeze()  # as `vllm serve` does once it has started

    def replay(text: Replay) -> None:
        for server in ours, stock:
            server.core.scores, server.core.tokens = text, text.answer

    def compare(case: str, measure: Any, unit: str) -> Row:
        sides = {
            "ours": lambda: run(measure(ours)),
            "stock": lambda: run(measure(stock)),
        }
        taken = interleave(sides, args.rounds)
        return Row(case, taken["ours"], "stock", taken["stock"], unit)

    replay(english)
    report = Report("host-memory" if args.memory else "rendering")
    if args.memory:
        for name, top_k in peaks.cases():
            sizes = run(peaks.measure(ours, name, top_k, english.prompt))
            estimate, peak = (Samples([size / 2**20]) for size in sizes)
            report.add(Row(f"{name}, k={top_k}", estimate, "the peak", peak, " MiB"))
    else:
        if "health" in args.parts:
            prompt = (english.prompt * 17)[:8191]
            health = functools.partial(longest_health_ms, prompt=prompt)
            report.add(compare("longest /health, 8,191 tokens, k=20", health, " ms"))
        for part in filter(parts.__contains__, args.parts):
            for case, text, rows, send in parts[part](texts):
                replay(text)
                cpu = functools.partial(microseconds_a_row, send=send, rows=rows)
                report.add(compare(case, cpu, " µs a row"))
    report.write(args.out)


if __name__ == "__main__":
    main()

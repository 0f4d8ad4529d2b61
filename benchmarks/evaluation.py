"""Unmodified lm-eval on SmolLM2, through both of its vLLM backends."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.pairs import SMOL  # isort: skip
from lm_eval.api.registry import get_model
from transformers import AutoTokenizer

from benchmarks.harness import Report, Row, Samples, argument_parser, interleave
from benchmarks.tasks import SHAPES, requests_of
from tests.support import FLAG, plain, scoring, server
from tests.support.bare import BareEngine

MAX_LENGTH = 2048
BATCH = 32
# The size and number of KV blocks, and the tokens that cost as much as one more step.
SCHEDULERS = {"the testbed": (64, 182, 25), "8B on an H100": (16, 20_000, 400)}


@dataclass
class Client:
    lm: Any
    reset: Callable[[], object]

    def answer(self, requests: list[Any]) -> list[float]:
        self.reset()
        return [
            logprob for logprob, _ in self.lm.loglikelihood(requests, disable_tqdm=True)
        ]

    def seconds(self, requests: list[Any]) -> float:
        start = time.perf_counter()
        self.answer(requests)
        return time.perf_counter() - start


@contextmanager
def offline(plugin: bool, **options: Any) -> Iterator[Client]:
    if plugin:
        options["scheduler_cls"] = "admission.Scheduler"
    lm = get_model("vllm")(SMOL, batch_size="auto", max_model_len=MAX_LENGTH, **options)
    try:
        yield Client(lm, lm.model.reset_prefix_cache)
    finally:
        lm.model.llm_engine.engine_core.shutdown()


@contextmanager
def over_http(plugin: bool, **options: Any) -> Iterator[Client]:
    flags = [f"--{name}={value}" for name, value in options.items()] + [FLAG] * plugin
    env = {"VLLM_SERVER_DEV_MODE": "1"}  # for /reset_prefix_cache
    with server(SMOL, f"--max-model-len={MAX_LENGTH}", *flags, env=env) as running:
        url = f"{running.url}/v1/completions"
        lm = get_model("local-completions")(model=SMOL, base_url=url, batch_size=BATCH)
        yield Client(lm, lambda: running.post("/reset_prefix_cache").raise_for_status())


BACKENDS = {"vllm": offline, "local-completions": over_http}


@contextmanager
def client_pair(
    backend: str, requests: list[Any], **options: Any
) -> Iterator[dict[str, Client]]:
    with ExitStack() as stack:
        pair = {
            name: stack.enter_context(BACKENDS[backend](name == "ours", **options))
            for name in ("ours", "stock")
        }
        for client in pair.values():
            client.answer(requests[:1])
        yield pair


def speed(
    report: Report, rounds: int, tasks: dict[str, list[Any]], backend: str
) -> None:
    with client_pair(backend, next(iter(tasks.values()))) as pair:
        for shape, requests in tasks.items():
            runs = {name: partial(c.seconds, requests) for name, c in pair.items()}
            taken = interleave(runs, rounds, warm_ups=0)
            report.add(
                Row(f"{shape}, {backend}", taken["ours"], "stock", taken["stock"])
            )


def tokens(report: Report, tasks: dict[str, list[Any]], tokenizer: Any) -> None:
    """Counts need no model, so vLLM's scheduler runs with a scripted worker."""
    for shape, requests in tasks.items():
        prompts = [tokenizer.encode("".join(request.args)) for request in requests]
        prompts.sort(key=lambda prompt: (-len(prompt), prompt))  # as lm-eval does
        least = Samples([tree_nodes(prompts) + len(prompts)])
        for name, (block_size, blocks, step_tokens) in SCHEDULERS.items():
            options = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}
            engine = BareEngine(blocks=blocks, block_size=block_size, **options)
            engine.scheduler.lender.step_tokens = step_tokens
            for number, prompt in enumerate(prompts):
                engine.add(str(number), prompt, scoring(1))
            steps, sent = len(engine.run()), sum(map(len, prompts))
            case = f"{shape}, as on {name}: {sent:,} tokens sent, {steps} steps"
            computed = Samples([engine.computed_tokens])
            report.add(Row(case, computed, "the fewest", least, " tokens"))
            # At best, stock reads its prefix cache as it does for plain requests.
            contexts = dict.fromkeys(request.args[0] for request in requests)
            best = {"a start row": prompts}
            if all(len(tokenizer.encode(r.args[1])) == 1 for r in requests):
                best["labels"] = list(map(tokenizer.encode, contexts))
            for way, sent_prompts in best.items():
                stock = BareEngine(
                    plugin=False, blocks=blocks, block_size=block_size, **options
                )
                for number, prompt in enumerate(sent_prompts):
                    stock.add(str(number), prompt, plain(1))
                stock.run()
                theirs = Samples([stock.computed_tokens])
                report.add(Row(case, computed, f"stock with {way}", theirs, " tokens"))


def tree_nodes(prompts: list[list[int]]) -> int:
    """The number of distinct prefixes."""
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = -1
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def accuracy(requests: list[Any], backend: str) -> None:
    with client_pair(backend, requests, dtype="float32") as pair:
        ours, stock = (client.answer(requests) for client in pair.values())
    for start in range(0, len(requests), 4):
        choices = range(start, start + 4)
        assert max(choices, key=ours.__getitem__) == max(choices, key=stock.__getitem__)
    gap = max(abs(a - b) for a, b in zip(ours, stock, strict=True))
    print(f"float32, {backend}: stock's choices, and a largest gap of {gap:.1e}")


def main() -> None:
    parser = argument_parser(__doc__, rounds=1, parts=["tokens", "speed", "accuracy"])
    add = parser.add_argument
    add("--mmlu", type=Path, required=True, help="a folder with MMLU's CSV files")
    add("--subject", default="anatomy")
    add("--limit", type=int, help="questions to time (default: all)")
    # Stock takes a quarter of an hour on a CPU for each round of five shots.
    add("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES][:2], help="to time")
    add("--backends", nargs="+", choices=BACKENDS, default=[*BACKENDS])
    args, report = parser.parse_args(), Report("evaluation")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    ask = partial(requests_of, args.mmlu, args.subject, tokenizer=tokenizer)
    tasks = {name: ask(SHAPES[name], limit=args.limit) for name in args.shapes}
    if "tokens" in args.parts:
        tokens(report, {name: ask(shape) for name, shape in SHAPES.items()}, tokenizer)
    for backend in args.backends:
        if "speed" in args.parts:
            speed(report, args.rounds, tasks, backend)
        if "accuracy" in args.parts:
            accuracy(tasks[args.shapes[0]][:24], backend)  # float32 is slow
    report.write(args.out)


if __name__ == "__main__":
    main()

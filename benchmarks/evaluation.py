"""Unmodified lm-eval on SmolLM2, through both of its vLLM backends.

`--tasks` is a folder of lm-eval task files that has the two MMLU subjects below.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.pairs import SMOL  # isort: skip
import lm_eval
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from benchmarks.harness import Report, Row, Samples, argument_parser, interleave
from tests.support import FLAG, server

ANATOMY, BIOLOGY = "local_mmlu_anatomy", "local_mmlu_high_school_biology"
MAX_LENGTH = 2048
BATCH = 32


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


def requests_of(tasks: TaskManager, name: str, limit: int) -> list[Any]:
    """What lm-eval asks a model for this task: four choices a question."""
    recorder, asked = get_model("dummy")(), []
    recorder.loglikelihood = lambda batch: (
        asked.extend(batch) or [(0.0, False)] * len(batch)
    )
    lm_eval.simple_evaluate(
        recorder, tasks=[name], task_manager=tasks, limit=limit, bootstrap_iters=0
    )
    return asked


def speed(
    report: Report, rounds: int, requests: list[Any], backends: list[str]
) -> None:
    for backend in backends:
        for options, speed_up in ({}, 6), ({"block_size": 16}, 10):
            with client_pair(backend, requests, **options) as pair:
                runs = {name: partial(c.seconds, requests) for name, c in pair.items()}
                taken = interleave(runs, rounds, warm_ups=0)
            case = f"anatomy, {backend}, blocks of {options.get('block_size', 64)}"
            report.add(
                Row(case, taken["ours"], "stock", taken["stock"], at_most=1 / speed_up)
            )


def tokens(report: Report, subjects: dict[str, list[Any]]) -> None:
    for block_size in (64, 16):
        with offline(True, block_size=block_size) as client:
            outputs: list[Any] = []
            generate = client.lm.model.generate

            def recorded(
                *args: Any, generate=generate, outputs=outputs, **kwargs: Any
            ) -> Any:
                outputs[:] = generate(*args, **kwargs)
                return outputs

            client.lm.model.generate = recorded
            for subject, requests in subjects.items():
                client.answer(requests)
                prompts = [tuple(output.prompt_token_ids) for output in outputs]
                computed = sum(map(len, prompts)) - sum(
                    o.num_cached_tokens for o in outputs
                )
                least = Samples([fewest_tokens(prompts, block_size)])
                case = f"{subject}, tokens computed, blocks of {block_size}"
                report.add(
                    Row(case, Samples([computed]), "the minimum", least, "", 1.1)
                )


def fewest_tokens(prompts: list[tuple[int, ...]], block_size: int) -> int:
    """Each distinct whole block once, and each prompt's own tail."""
    blocks = {p[:end] for p in prompts for end in range(block_size, len(p), block_size)}
    return len(blocks) * block_size + sum(
        (len(p) - 1) % block_size + 1 for p in prompts
    )


def accuracy(report: Report, requests: list[Any], backends: list[str]) -> None:
    for backend in backends:
        with client_pair(backend, requests, dtype="float32") as pair:
            ours, stock = (client.answer(requests) for client in pair.values())
        for start in range(0, len(requests), 4):
            question = range(start, start + 4)
            assert max(question, key=ours.__getitem__) == max(
                question, key=stock.__getitem__
            )
        gap = max(abs(a - b) for a, b in zip(ours, stock, strict=True))
        case = f"float32, {backend}, same choices; largest gap"
        report.add(
            Row(
                case,
                Samples([gap * 1e6]),
                "the limit",
                Samples([1000]),
                " millionths",
                1,
            )
        )


def main() -> None:
    parser = argument_parser(__doc__, rounds=2, parts=["speed", "tokens", "accuracy"])
    parser.add_argument("--tasks", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=24, help="questions a subject")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=[*BACKENDS])
    args, report = parser.parse_args(), Report("evaluation")
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    tasks = TaskManager(include_path=str(args.tasks), include_defaults=False)
    subjects = {
        "anatomy": requests_of(tasks, ANATOMY, args.limit),
        "biology": requests_of(tasks, BIOLOGY, args.limit),
    }
    if "speed" in args.parts:
        speed(report, args.rounds, subjects["anatomy"], args.backends)
    if "tokens" in args.parts:
        tokens(report, subjects)
    if "accuracy" in args.parts:
        quarter = subjects["anatomy"][: args.limit // 4 * 4]  # float32 is slow
        accuracy(report, quarter, args.backends)
    report.write(args.out)


if __name__ == "__main__":
    main()

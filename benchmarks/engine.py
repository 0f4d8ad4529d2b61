"""Whole engines through `LLM`, against stock."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.pairs import SMOL, engine_pair  # isort: skip
from benchmarks.harness import Report, Row, argument_parser, interleave, timed
from tests.support import (
    core_of,
    generate,
    guarded,
    metric,
    model_folder,
    plain,
    random_tokens,
    scoring,
    set_policy,
)

STEP = {"max_num_batched_tokens": 8192, "max_logprobs": 1000, "max_num_seqs": 256}
_seeds = itertools.count()

# The length and the parameters of each request of a batch.
Batch = list[tuple[int, Any]]


def seconds(llm: Any, batch: Batch) -> float:
    """On prompts that no cache has seen."""
    prompts = [random_tokens(length, next(_seeds), 49_152) for length, _ in batch]
    return timed(partial(generate, llm, prompts, [params for _, params in batch]))()


def comparer(
    report: Report, rounds: int, pair: dict[str, Any], model: str
) -> Callable[..., None]:
    for llm in pair.values():
        seconds(llm, [(1100, scoring(1))])

    def compare(case: str, batch: Batch) -> None:
        runs = {name: partial(seconds, llm, batch) for name, llm in pair.items()}
        taken = interleave(runs, rounds, warm_ups=0)
        report.add(Row(f"{model}: {case}", taken["ours"], "stock", taken["stock"]))

    return compare


def sharded(report: Report, rounds: int) -> None:
    with engine_pair(model_folder("wide"), tensor_parallel_size=2, **STEP) as pair:
        compare = comparer(report, rounds, pair, "wide")
        for top_k in (0, 1, 20):
            compare(f"8,192 tokens, k={top_k}, two ranks", [(8192, scoring(top_k))])


def one_rank(report: Report, rounds: int, name: str) -> None:
    is_wide = name == "wide"
    model = model_folder("wide") if is_wide else SMOL
    # SmolLM2's forward pass is some fifty times as long.
    long, short = (8192, 256) if is_wide else (2048, 64)
    with engine_pair(model, max_model_len=2 * long, **STEP) as pair:
        compare = comparer(report, rounds, pair, name)
        for top_k in (0, 1, 20) if is_wide else (1,):
            compare(f"{long:,} tokens, k={top_k}", [(long, scoring(top_k))])
            batch = [(short, scoring(top_k)), (long - short - 36, plain(1))]
            case = f"{short} scored beside {batch[1][0]:,} plain, k={top_k}"
            compare(case, batch)
        compare("20 tokens, k=1", [(20, scoring(1))])
        narrow, wide = [(short, scoring(1))] * 8, [(32, scoring(1000))]
        compare(f"8 x {short} tokens at k=1 beside 32 at k=1,000", narrow + wide)
        ours = pair["ours"]
        rows = metric(ours, "scored_rows_total", source="computed")
        compare(
            f"n=8 on {2 * short} tokens", [(2 * short, scoring(1, n=8, temperature=1))]
        )
        rows = metric(ours, "scored_rows_total", source="computed") - rows
        assert rows == rounds * (2 * short - 1), "each prompt is scored once"
        if is_wide:
            compare("256 requests, 16 tokens each, no scoring", [(8, plain(16))] * 256)

        def under(policy: str, batch: Batch) -> float:
            set_policy(ours, policy)
            return seconds(ours, batch)

        runs = {
            "together": partial(under, "", narrow + wide),
            "apart": lambda: under("", narrow) + under("", wide),
        }
        taken = interleave(runs, rounds, warm_ups=0)
        case = f"{name}: k=1 and k=1,000 together"
        report.add(Row(case, taken["together"], "apart", taken["apart"]))
        cost_of_reuse(report, 5 * rounds, ours, name)


def cost_of_reuse(report: Report, rounds: int, llm: Any, name: str) -> None:
    """Where there is little or nothing to share."""

    def unrelated() -> list[list[int]]:
        return [random_tokens(64, next(_seeds), 49_152) for _ in range(8)]

    def choices() -> list[list[int]]:
        question = random_tokens(25, next(_seeds), 49_152)
        return [question + random_tokens(4, next(_seeds), 49_152) for _ in range(4)]

    def measure(make: Callable[[], Any], policy: str, steps: list[int]) -> float:
        set_policy(llm, policy)
        before = core_of(llm).num_executed_steps
        taken = timed(partial(generate, llm, make(), scoring(1)))()
        steps.append(core_of(llm).num_executed_steps - before)
        return taken

    for case, make in ("unrelated prompts", unrelated), ("four short choices", choices):
        on, off = [], []
        runs = {
            "on": partial(measure, make, "", on),
            "off": partial(measure, make, "cache: {size: 0}", off),
        }
        taken = interleave(runs, rounds)
        label = f"{name}: {case}, in {max(on)} steps against {max(off)}"
        report.add(Row(label, taken["on"], "reuse off", taken["off"]))


def _time_the_sampler(worker: Any) -> None:
    sample = worker.model_runner.sampler.sample

    def timed_sample(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = sample(*args, **kwargs)
        worker.sampler_seconds += time.perf_counter() - start
        return result

    worker.sampler_seconds = 0.0
    worker.model_runner.sampler.sample = timed_sample


def sampler(report: Report, rounds: int) -> None:
    options = {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "frequency_penalty": 0.3}
    with guarded(model_folder("wide"), **STEP) as llm:
        worker = core_of(llm).model_executor.driver_worker.worker
        _time_the_sampler(worker)

        def sampler_seconds(budget: str) -> float:
            set_policy(llm, f"memory: {{budget: {budget}}}")
            worker.sampler_seconds = 0.0
            seconds(llm, [(4, plain(2, seed=seed, **options)) for seed in range(256)])
            return worker.sampler_seconds

        runs = {
            budget: partial(sampler_seconds, budget) for budget in ("80MiB", "auto")
        }
        taken = interleave(runs, rounds)
        assert metric(llm, "decisions_total", action="shrink")
    case = "wide: sampling 256 rows in 80 MiB"
    report.add(Row(case, taken["80MiB"], "unchunked", taken["auto"]))


def main() -> None:
    parts = {
        "sharded": sharded,
        "wide": partial(one_rank, name="wide"),
        "SmolLM2": partial(one_rank, name="SmolLM2"),
        "sampler": sampler,
    }
    args = argument_parser(__doc__, rounds=3, parts=list(parts)).parse_args()
    report = Report("engine")
    for name in args.parts:
        parts[name](report, args.rounds)
    report.write(args.out)


if __name__ == "__main__":
    main()

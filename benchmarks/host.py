"""What a GPU waits for: the host's time, with an 8B model on vLLM's defaults.

On the phantom the device takes no time, so a call's seconds are the host's alone:
`python -m tests.phantom python -m benchmarks.host`. On a real GPU they include its own.
"""

import ctypes
import gc
import itertools
import time
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch

import admission
from admission.cli import engines
from admission.cli.side import Side, side
from admission.cli.workloads import Workload, seconds_for, workload
from benchmarks.harness import Report, Row, Samples, argument_parser, timed
from tests.gpu.engines import full_size

# Both engines are on the card at once.
OPTIONS = {
    "enforce_eager": False,
    "kv_cache_memory_bytes": 12 << 30,
    "gpu_memory_utilization": 0.1,
}
# Like a 5-shot subject of MMLU: one stem, 135 questions, and four choices for each.
MMLU = (1, 300), (135, 60), (4, 1)
# Each workload, how many calls make a round, and how many rounds for each `--rounds`.
# Many short rounds let a busy machine's noise fall on both sides alike.
CASES = {
    "20 tokens, no scoring": (workload((1, 20)), 5, 20),
    "one stream of 50": (workload((1, 32), max_tokens=50), 1, 5),
    "256 streams of 48": (workload((256, 8), max_tokens=48, temperature=1.0), 1, 2),
    "20 tokens, k=1": (workload((1, 20), prompt_logprobs=1), 5, 20),
    "400 x 60 tokens, k=1": (workload((400, 60), prompt_logprobs=1), 1, 2),
    "6 x 4,000 tokens, k=20": (workload((6, 4000), prompt_logprobs=20), 1, 1),
    "MMLU, k=1": (workload(*MMLU, prompt_logprobs=1), 1, 1),
    "MMLU, no scoring": (workload(*MMLU), 1, 1),
    # Stock does not score at all here.
    "MMLU as labels, over no scoring": (workload(*MMLU, labels=4), 1, 1),
}


class Seconds(NamedTuple):
    wall: float
    front_end_cpu: float
    engine_cpu: float


def measure(llm: Any, calls: list[engines.Prompts], options: dict[str, Any]) -> Seconds:
    clocks = [_cpu_clock(child.pid) for child in psutil.Process().children(True)]

    def cpu_seconds() -> tuple[float, float]:
        return time.process_time(), sum(map(time.clock_gettime, clocks))

    labels = (options := dict(options)).pop("labels", 0)
    run = partial(seconds_for, llm, calls, options)
    if labels and engines.facts(llm).plugin:
        run = timed(
            partial(
                admission.prompt_scores,
                llm,
                _as_labels(calls[0], labels),
                use_tqdm=False,
            )
        )
    if len(calls[0]) > 1:
        gc.collect()  # so that no large call pays for an earlier one's objects
    before = cpu_seconds()
    wall = run()
    pairs = zip(before, cpu_seconds(), strict=True)
    return Seconds(wall, *((end - start) / len(calls) for start, end in pairs))


def _as_labels(prompts: engines.Prompts, count: int) -> list[dict[str, Any]]:
    groups = (prompts[first : first + count] for first in range(0, len(prompts), count))
    return [
        {"context": g[0][:-1], "continuations": [p[-1:] for p in g]} for g in groups
    ]


def _cpu_clock(pid: int) -> int:
    """It counts nanoseconds, where psutil counts hundredths of a second."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return clock.value


def compare(
    sides: dict[str, Side], work: Workload, calls: int, rounds: int
) -> dict[str, list[Seconds]]:
    """Both get the same prompts, in an order that reverses each round."""
    facts, seeds = sides["stock"].run(engines.facts), itertools.count()
    taken: dict[str, list[Seconds]] = {name: [] for name in sides}
    for index in range(1 + rounds):
        prompts = [work.prompts(next(seeds), facts) for _ in range(calls)]
        for name in reversed(sides) if index % 2 else sides:
            taken[name].append(sides[name].run(measure, prompts, work.options))
    return {name: seconds[1:] for name, seconds in taken.items()}


def main() -> None:
    args = argument_parser(__doc__, rounds=7, parts=list(CASES)).parse_args()
    if not torch.cuda.is_available():
        print("There is no GPU and no phantom, so host time is left out.")
        return
    report = Report("host")
    with ExitStack() as stack:
        sides = {
            name: stack.enter_context(side(partial(full_size, "8B", is_on, **OPTIONS)))
            for name, is_on in (("ours", True), ("stock", False))
        }
        for name in args.parts:
            work, calls, rounds = CASES[name]
            taken = compare(sides, work, calls, rounds * args.rounds)
            for index, kind in enumerate(("", ": caller's CPU", ": engine's CPU")):
                ours, stock = (
                    Samples([1000 * seconds[index] for seconds in taken[side_name]])
                    for side_name in sides
                )
                report.add(Row(name + kind, ours, "stock", stock, " ms"))
    report.write(args.out)


if __name__ == "__main__":
    main()

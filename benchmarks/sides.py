"""A stock engine and one with the plugin, each with a front end in its own process.

So none of the plugin's patches reaches the stock side.
"""

import ctypes
import gc
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import Samples, interleave

FLAGS = {"ours": {"scheduler_cls": "admission.Scheduler"}, "stock": {}}
DEFAULTS = {"max_tokens": 1, "temperature": 0, "detokenize": False, "ignore_eos": True}

Prompts = list[list[int]]


@dataclass(frozen=True)
class Case:
    # Makes one call's prompts from a seed, so that no cache has seen them.
    prompts: Callable[[int], Prompts]
    params: dict[str, Any] = field(default_factory=dict)
    calls: int = 1
    reads_rows: bool = False  # as lm-eval does


class Seconds(NamedTuple):
    wall: float
    front_end_cpu: float
    engine_cpu: float

    @property
    def cpu(self) -> float:
        return self.front_end_cpu + self.engine_cpu


# In a side's own process.
_stack = ExitStack()
_llm: Any = None


@contextmanager
def both_sides(
    start: Callable[..., AbstractContextManager[Any]], method: str = "spawn"
) -> Iterator[dict[str, ProcessPoolExecutor]]:
    """`start(**flags)` yields an `LLM`."""
    with ExitStack() as stack:
        sides = {}
        for name, flags in FLAGS.items():
            pool = ProcessPoolExecutor(1, multiprocessing.get_context(method))
            sides[name] = stack.enter_context(pool)
            stack.callback(pool.submit, _stop)
            pool.submit(_start, start, flags).result()
        yield sides


def compare(
    sides: dict[str, ProcessPoolExecutor],
    case: Case,
    rounds: int,
    figure: Callable[[Seconds], float],
    seeds: Iterator[int] = itertools.count(),  # noqa: B008
) -> dict[str, Samples]:
    """Both sides get the same prompts, which are new in each round."""
    calls = [case.prompts(next(seeds)) for _ in range((1 + rounds) * case.calls)]

    def measure(pool: ProcessPoolExecutor, left: Iterator[Prompts]) -> float:
        batch = list(itertools.islice(left, case.calls))
        return figure(pool.submit(_run, batch, case.params, case.reads_rows).result())

    runs = {name: partial(measure, pool, iter(calls)) for name, pool in sides.items()}
    return interleave(runs, rounds)


def _start(start: Callable[..., AbstractContextManager[Any]], flags: Any) -> None:
    global _llm
    _llm = _stack.enter_context(start(**flags))


def _stop() -> None:
    _stack.close()


def _run(calls: list[Prompts], options: dict[str, Any], reads_rows: bool) -> Seconds:
    from vllm import SamplingParams

    params = SamplingParams(**DEFAULTS | options)
    clocks = [_cpu_clock(child.pid) for child in psutil.Process().children(True)]

    def now() -> tuple[float, ...]:
        return (
            time.perf_counter(),
            time.process_time(),
            sum(map(time.clock_gettime, clocks)),
        )

    if len(calls[0]) > 1:
        gc.collect()  # so that no large run pays for an earlier one's objects
    before = now()
    for prompts in calls:
        for output in _llm.generate(prompts, params, use_tqdm=False):
            for row in output.prompt_logprobs[1:] if reads_rows else ():
                {token: entry.logprob for token, entry in row.items()}
    return Seconds(*((b - a) / len(calls) for a, b in zip(before, now(), strict=True)))


def _cpu_clock(pid: int) -> int:
    """It counts nanoseconds, where psutil counts hundredths of a second."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return clock.value

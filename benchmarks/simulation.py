"""Chat beside a flood of prompts, on a device that exists only as step times.

The times follow an H100 serving an 8B model to 16 streams: 7.2 ms with no
prefill; 20, 23, 24 and 37 ms with 112, 240, 496 and 1,024 scored tokens; and
28 µs a token in large steps.
"""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from admission.latency.time_budget import Cut, TimeBudget
from admission.latency.work import Work, decode_work

MAX_STEP_TOKENS = 8192
STREAMS = 16
# The first steps are left out of the figures: the controller is learning.
LEARNING_STEPS = 20


@dataclass(frozen=True)
class Device:
    """All in seconds. Neither curve is the linear one that the controller fits."""

    decode: float
    token: float
    scored_row: float
    attended_pair: float
    # A step with prefill has no whole CUDA graph, so the host launches its kernels.
    launch: float
    noise: float = 0.04

    def device_seconds(self, work: Work) -> float:
        padded_tokens = -(-work.prefill_tokens // 64) * 64
        return (
            self.decode * (0.9 + 0.1 * work.decode_tokens / STREAMS)
            + self.token * padded_tokens
            + self.scored_row * work.scored_tokens
            + self.attended_pair * work.attended
        )

    def host_seconds(self, work: Work) -> float:
        tokens = work.prefill_tokens
        return self.launch * (0.72 + 0.28 * min(tokens / 260, 1)) if tokens else 1e-3


H100_8B = Device(7.2e-3, 23.7e-6, 1.6e-6, 1.3e-9, launch=23.5e-3)
# From the same card's offline runs: 2.1 ms a decode, 3.8 µs a plain token.
H100_06B = replace(
    H100_8B,
    decode=2.1e-3,
    token=2.8e-6,
    scored_row=0.7e-6,
    attended_pair=0.5e-9,
    launch=10e-3,
)


class Flood(NamedTuple):
    """Prompts of one length, one after another. `start` is the first scored row."""

    length: int
    start: int


FLOODS = {
    "scored": Flood(4000, 0),
    "start row": Flood(4000, 3000),
    "plain": Flood(4000, 4000),
}


class Run(NamedTuple):
    gaps: np.ndarray
    tokens: np.ndarray

    @property
    def p99(self) -> float:
        return float(np.quantile(self.gaps[LEARNING_STEPS:], 0.99))

    @property
    def tokens_per_second(self) -> float:
        return self.tokens[LEARNING_STEPS:].sum() / self.gaps[LEARNING_STEPS:].sum()


def simulate(
    device: Device,
    flood: Flood,
    limit: TimeBudget | int,
    steps: int = 1000,
    seed: int = 0,
    slowdown: Callable[[int], float] = lambda step: 1.0,
) -> Run:
    """Async scheduling: the host launches a step, then awaits the one before."""
    noise = random.Random(seed)
    rows, position = range(flood.start, flood.length), 0
    now = device_free_at = 0.0
    in_flight: deque[tuple[int, float, int]] = deque()
    output_times, tokens = [0.0], []
    for step in range(steps + 1):
        decodes = work = decode_work(STREAMS, STREAMS * (100 + step))
        allowance = None if isinstance(limit, int) else limit.allowance(decodes)
        room = limit if isinstance(limit, int) else MAX_STEP_TOKENS - STREAMS
        cuts = []
        while True:
            cut = Cut(position, min(flood.length - position, room), rows, 1)
            if allowance and room:
                granted = allowance.tokens_for(cut)
                allowance.grant(cut, granted, granted < cut.num_tokens)
                cut = cut._replace(num_tokens=granted)
            if not cut.num_tokens:
                break
            cuts.append(cut)
            work = work.plus(cut.work(cut.num_tokens))
            room -= cut.num_tokens
            position = (position + cut.num_tokens) % flood.length
        if not isinstance(limit, int):
            limit.launch(step, decodes, cuts)

        factor = slowdown(step) * noise.lognormvariate(0, device.noise)
        device_free_at = max(device_free_at, now) + factor * device.device_seconds(work)
        now += factor * device.host_seconds(work)
        device_free_at = max(device_free_at, now)
        in_flight.append((step, device_free_at, work.prefill_tokens))
        if len(in_flight) == 2:
            returned, done_at, num_tokens = in_flight.popleft()
            now = max(now, done_at)
            output_times.append(now)
            tokens.append(num_tokens)
            if not isinstance(limit, int):
                limit.finish(returned, now)
    return Run(np.diff(output_times), np.array(tokens))


def sweep(device: Device, flood: Flood) -> list[Run]:
    """Fixed limits from 64 tokens to a whole step, three to each doubling."""
    limits = (int(64 * 2 ** (index / 3)) for index in range(22))
    return [simulate(device, flood, limit, steps=400) for limit in limits]


def best_fixed_rate(runs: Sequence[Any], p99: float) -> float:
    """Tokens a second of the best fixed limit that holds `p99`.

    It may lie between two limits of the sweep, so the curve is interpolated.
    """
    points = sorted((run.p99, run.tokens_per_second) for run in runs)
    gaps, rates = zip(*points, strict=True)
    return float(np.interp(p99, gaps, np.maximum.accumulate(rates)))

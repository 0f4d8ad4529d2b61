"""Metric updates on their way from an engine to the process that exports them."""

from collections import defaultdict, deque
from functools import partial

# (metric, label values, numbers): plain types, so that it crosses any transport.
Update = tuple[str, tuple[str, ...], list[float]]

# Bounds a tally that nothing drains.
MAX_SAMPLES = 1 << 16


class Tally:
    """What has happened since the last `drain`.

    A metric goes by its exported name less `admission_` and `_total`. Label
    values follow the order in `admission.metrics.series`.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
        self._samples: dict[str, deque[float]] = defaultdict(
            partial(deque, maxlen=MAX_SAMPLES)
        )
        self._levels: dict[str, tuple[tuple[str, ...], float]] = {}

    def count(self, metric: str, *labels: str, amount: float = 1) -> None:
        self._counts[metric, labels] += amount

    def observe(self, metric: str, value: float) -> None:
        self._samples[metric].append(value)

    def set(self, metric: str, value: float, labels: tuple[str, ...] = ()) -> None:
        self._levels[metric] = labels, value

    def drain(self) -> list[Update]:
        updates: list[Update] = [
            *((metric, labels, [n]) for (metric, labels), n in self._counts.items()),
            *((metric, (), list(values)) for metric, values in self._samples.items()),
            *((metric, labels, [n]) for metric, (labels, n) in self._levels.items()),
        ]
        self._counts.clear()
        self._samples.clear()
        self._levels.clear()
        return updates

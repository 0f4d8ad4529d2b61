"""Metric updates on their way from an engine to the process that exports them."""

from collections import Counter, defaultdict

# (metric, label values, numbers): plain types, so that it crosses any transport.
Update = tuple[str, tuple[str, ...], list[float]]

# Past this many distinct samples, the rest are rounded. That bounds a tally that
# nothing drains, such as an `LLM`'s whose metrics are never read.
MAX_EXACT_SAMPLES = 1 << 16


class Tally:
    """A metric goes by its exported name less `admission_` and `_total`.

    Label values follow the order in `admission.metrics.series`.
    """

    def __init__(self) -> None:
        self.counts: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
        self.levels: dict[str, tuple[tuple[str, ...], float]] = {}
        self._drained: dict[tuple[str, tuple[str, ...]], float] = {}
        self._samples: dict[str, Counter[float]] = defaultdict(Counter)

    def count(self, metric: str, *labels: str, amount: float = 1) -> None:
        self.counts[metric, labels] += amount

    def observe(self, metric: str, value: float) -> None:
        samples = self._samples[metric]
        samples[
            value if len(samples) < MAX_EXACT_SAMPLES else float(f"{value:.3g}")
        ] += 1

    def set(self, metric: str, value: float, labels: tuple[str, ...] = ()) -> None:
        self.levels[metric] = labels, value

    def drain(self) -> list[Update]:
        """The levels, and what has been counted and observed since the last call."""
        before, self._drained = self._drained, dict(self.counts)
        samples, self._samples = self._samples, defaultdict(Counter)
        return [
            *(
                (*key, [n - before.get(key, 0)])
                for key, n in self.counts.items()
                if n != before.get(key)
            ),
            *(
                (metric, (), list(values.elements()))
                for metric, values in samples.items()
            ),
            *((metric, labels, [n]) for metric, (labels, n) in self.levels.items()),
        ]

"""The exported metrics, and how a tally's updates reach them."""

import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from admission.metrics.tally import Update

logger = logging.getLogger("vllm.admission")

ENGINE_LABELS = ("model_name", "engine")

ACTIONS = ("admit", "shrink", "split", "defer", "refuse")
MODES = ("enforce", "observe")
REASONS = ("device_memory", "host_memory", "wait_limit", "out_of_memory", "parameter")

_BYTE_BUCKETS = [2**power for power in range(16, 36)]  # 64 KiB to 32 GiB
_ROW_BUCKETS = [2**power for power in range(14)]  # 1 to 8,192
_WAIT_BUCKETS = [0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600]
# 4 ms to 2 s. vLLM's own buckets are too wide to compare with a target.
_GAP_BUCKETS = [float(f"{0.004 * 2 ** (step / 3):.2g}") for step in range(28)]


@dataclass(frozen=True)
class Spec:
    kind: type
    meaning: str
    # Every value of each label, so that all series exist from start-up.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def _gauge(meaning: str, across_api_servers: str = "mostrecent") -> Spec:
    return Spec(Gauge, meaning, options={"multiprocess_mode": across_api_servers})


def _counter(meaning: str, **labels: tuple[str, ...]) -> Spec:
    return Spec(Counter, meaning, labels)


def _histogram(meaning: str, buckets: Iterable[float]) -> Spec:
    return Spec(Histogram, meaning, options={"buckets": buckets})


# Keyed by the names that a `Tally` uses.
SPECS = {
    # Its labels' values are not known beforehand, and an engine has only one series.
    "info": Spec(
        Gauge,
        "1 while the plugin is on.",
        dict.fromkeys(("version", "mode", "scorer", "sealed"), ()),
        {"multiprocess_mode": "mostrecent"},
    ),
    "headroom_bytes": _gauge("Free memory on the tightest rank that samples."),
    "budget_bytes": _gauge("Memory that the sampling stage of one step may use."),
    "step_estimated_bytes": _histogram(
        "Estimated peak memory of a step's sampling stage.", _BYTE_BUCKETS
    ),
    "step_measured_bytes": _histogram(
        "Measured peak memory of a step's sampling stage.", _BYTE_BUCKETS
    ),
    "underestimates": _counter("Steps whose measured peak was above the estimate."),
    "oom_recoveries": _counter("Failed allocations that the engine survived."),
    "chunk_rows": _histogram("Rows scored at once, for each step.", _ROW_BUCKETS),
    "decisions": _counter(
        "Requests that an action applied to, each at most once.",
        action=ACTIONS,
        mode=MODES,
    ),
    "refusals": _counter("Requests refused.", reason=REASONS, mode=MODES),
    "deferred_requests": _gauge("Requests waiting for memory now."),
    "defer_seconds": _histogram("Time that a deferred request waited.", _WAIT_BUCKETS),
    "scored_rows": _counter("Prompt rows scored.", source=("computed", "cache")),
    "prompt_tokens": _counter(
        "Prompt tokens of scoring requests, computed or skipped through reuse.",
        source=("computed", "reuse"),
    ),
    "scoring_seconds": _counter("Time spent scoring prompt rows."),
    "host_bytes": _gauge("Host memory reserved for results in flight.", "livesum"),
    "waiting_calls": _gauge("HTTP calls waiting for host memory.", "livesum"),
    "step_token_limit": _gauge(
        "Prefill tokens that latency.max_token_gap now allows a step; 0 with no target."
    ),
    "token_gap_seconds": _histogram(
        "Gaps between decoding requests' tokens, while there is a target.", _GAP_BUCKETS
    ),
    "token_gap_target_seconds": _gauge("latency.max_token_gap; 0 with no target."),
    "token_gap_out_of_reach": _gauge(
        "1 while even steps with the least prefill miss the target, else 0."
    ),
    "cache_bytes": _gauge("Host memory that the score cache holds."),
    "policy_reloads": _counter(
        "Edits to the policy file that were read.", result=("ok", "error")
    ),
    "policy_last_reload_successful": _gauge(
        "0 while the policy file is broken and an earlier policy is in force, else 1."
    ),
}

_METHODS: dict[type, str] = {Counter: "inc", Gauge: "set", Histogram: "observe"}

Recorders = dict[tuple[str, tuple[str, ...]], Callable[[float], None]]


class Metrics:
    """The metrics of one model's engines."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self.registry = registry
        self._model_name = model_name
        self._families = {
            name: spec.kind(
                f"admission_{name}",
                spec.meaning,
                (*ENGINE_LABELS, *spec.labels),
                registry=registry,
                **spec.options,
            )
            for name, spec in SPECS.items()
        }
        self._recorders: dict[int, Recorders] = {}
        self._info_labels: dict[int, tuple[object, ...]] = {}

    def record(self, engine: int, updates: Iterable[Update]) -> None:
        """Apply a drained tally. An engine's first call creates all its series."""
        if engine not in self._recorders:
            self._recorders[engine] = self._create_series(engine)
        recorders = self._recorders[engine]
        for name, labels, values in updates:
            if name == "info":
                self._set_info(engine, (self._model_name, engine, *labels))
                continue
            record = recorders.get((name, tuple(labels)))
            if record is None:
                # An engine of another version must not end the output loop.
                logger.warning("vllm-admission: no metric %s%s", name, list(labels))
                record = recorders[name, tuple(labels)] = lambda value: None
            for value in values:
                record(value)

    def read(self) -> dict[str, float]:
        """Values by series, named as on /metrics but summed over engines."""
        values: dict[str, float] = {}
        for family in self.registry.collect():
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    series = _series_name(sample.name, sample.labels)
                    values[series] = values.get(series, 0) + sample.value
        return values

    def _set_info(self, engine: int, labels: tuple[object, ...]) -> None:
        family, old = self._families["info"], self._info_labels.get(engine, labels)
        if old != labels:
            # Among several API servers a series cannot be removed, and stays at 0.
            family.labels(*old).set(0)
            family.remove(*old)
        family.labels(*labels).set(1)
        self._info_labels[engine] = labels

    def _create_series(self, engine: int) -> Recorders:
        return {
            (name, labels): getattr(
                self._families[name].labels(self._model_name, engine, *labels),
                _METHODS[spec.kind],
            )
            for name, spec in SPECS.items()
            for labels in itertools.product(*spec.labels.values())
        }


def _series_name(name: str, labels: dict[str, str]) -> str:
    pairs = [f'{k}="{v}"' for k, v in labels.items() if k not in ENGINE_LABELS]
    return f"{name}{{{','.join(pairs)}}}" if pairs else name

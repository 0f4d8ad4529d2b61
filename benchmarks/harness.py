"""Interleaved timing, and reports as a Markdown table, a plot and JSON."""

import argparse
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from tests import phantom


@dataclass(frozen=True)
class Samples:
    """Repeated measurements of one thing."""

    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def over(self, other: "Samples") -> "Samples":
        """Ratios round by round, which cancels the machine's slow drifts."""
        return Samples([a / b for a, b in zip(self.values, other.values, strict=True)])

    def text(self, unit: str) -> str:
        """The median, then the lowest and highest."""
        median, low, high = (
            f"{value:.3g}" if value < 100 else f"{value:.0f}"
            for value in (self.median, min(self.values), max(self.values))
        )
        return f"{median}{unit}" + (f" ({low}-{high})" if len(self.values) > 1 else "")


def timed(function: Callable[[], object]) -> Callable[[], float]:
    """`function` as a measurement of its own seconds, with the device's work."""

    def measure() -> float:
        _synchronise()
        start = time.perf_counter()
        function()
        _synchronise()
        return time.perf_counter() - start

    return measure


def interleave(
    measurements: Mapping[str, Callable[[], float]], rounds: int, warm_ups: int = 1
) -> dict[str, Samples]:
    """Take each measurement once a round, in an order that reverses each round."""
    values: dict[str, list[float]] = {name: [] for name in measurements}
    for index in range(warm_ups + rounds):
        for name in reversed(values) if index % 2 else values:
            values[name].append(measurements[name]())
    return {name: Samples(taken[warm_ups:]) for name, taken in values.items()}


@dataclass(frozen=True)
class Row:
    case: str
    ours: Samples
    baseline_name: str
    baseline: Samples
    unit: str = " s"

    @property
    def ratio(self) -> Samples:
        return self.ours.over(self.baseline)


@dataclass
class Report:
    name: str
    rows: list[Row] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(f"{row.case}: {row.ratio.text('x')} {row.baseline_name}", flush=True)

    def table(self) -> str:
        lines = [["Case", "Ours", "Baseline", "Ours / baseline"], ["---"] * 4]
        for row in self.rows:
            baseline = f"{row.baseline_name}: {row.baseline.text(row.unit)}"
            ours, ratio = row.ours.text(row.unit), row.ratio.text("x")
            lines.append([row.case, ours, baseline, ratio])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def write(self, folder: Path) -> None:
        """Print the table, and save it as NAME.md, NAME.json and NAME.png."""
        folder.mkdir(parents=True, exist_ok=True)
        text = f"{hardware()}. Medians, with the range.\n\n{self.table()}\n"
        print(f"\n{text}")
        (folder / f"{self.name}.md").write_text(text)
        (folder / f"{self.name}.json").write_text(json.dumps(asdict(self), indent=1))
        self._plot(folder / f"{self.name}.png")

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 1.2 + 0.3 * len(self.rows)), layout="constrained")
        axes = figure.subplots()
        for place, row in enumerate(self.rows):
            ratio = row.ratio
            axes.barh(place, ratio.median)
            axes.hlines(place, min(ratio.values), max(ratio.values), color="black")
        labels = [f"{row.case} / {row.baseline_name}" for row in self.rows]
        axes.set_yticks(range(len(labels)), labels)
        axes.invert_yaxis()
        axes.axvline(1, color="grey", linestyle=":")
        axes.set_xlabel("ours / baseline: lower is better")
        figure.savefig(path)


def argument_parser(
    description: str | None, rounds: int = 5, parts: Sequence[str] = ()
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--rounds", type=int, default=rounds)
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    return parser


def hardware() -> str:
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    machine = f"{processor}, {os.cpu_count()} cores"
    if torch.cuda.is_available():
        card = "The phantom" if phantom.IS_ON else torch.cuda.get_device_name()
        machine = f"{card} beside {machine}"
    return f"{machine}, torch {torch.__version__}"


def _synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()

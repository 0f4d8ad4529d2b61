"""The README's picture, from the reports that the other benchmarks have written."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Samples

# What the picture calls a case, its report, and how the report's row begins.
CASES = [
    ("lm-eval, 5-shot MMLU", "evaluation", "5-shot, vllm"),
    ("lm-eval, zero-shot MMLU", "evaluation", "zero-shot, letters, vllm"),
    (
        "A teacher's top 100 as arrays (host)",
        "teacher",
        "HTTP, 16 x 1,000 tokens, k=100",
    ),
    ("MMLU over HTTP (host)", "serving", "the server's CPU time"),
    ("One prompt of 2,048 tokens", "engine", "SmolLM2: 2,048 tokens"),
    ("256 streams, no scoring (host)", "host", "256 streams of 48"),
    ("One short request, no scoring (host)", "host", "20 tokens, no scoring"),
    ("One short request, scored (host)", "host", "20 tokens, k=1"),
    ("400 short requests, scored (host)", "host", "400 x 60 tokens, k=1"),
]


def times_faster(report: Path, case: str) -> float:
    rows = json.loads(report.read_text())["rows"]
    row = next(row for row in rows if row["case"].startswith(case))
    return Samples(**row["baseline"]).over(Samples(**row["ours"])).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    folder = parser.parse_args().out
    gains = {
        label: times_faster(folder / f"{report}.json", case)
        for label, report, case in CASES
    }

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, gain in enumerate(gains.values()):
        colour = "tab:blue" if gain >= 1 else "tab:red"
        axes.barh(place, gain - 1, left=1, color=colour)
        text = f" {gain:.0f}x" if gain >= 10 else f" {gain:.2f}x"
        axes.text(max(gain, 1), place, text, verticalalignment="center")
    axes.set_yticks(range(len(gains)), gains)
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.set_xticks([1, 10, 100], ["stock", "10x", "100x"])
    axes.set_xlim(0.7, 2 * max(gains.values()))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed on a 2-core CPU. (host): without the model's time")
    figure.savefig(folder / "gains.png")


if __name__ == "__main__":
    main()

"""Every benchmark in turn, each in a process of its own."""

import argparse
import subprocess
import sys

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "--mmlu",
    help="a folder with MMLU's CSV files; without it, lm-eval is left out",
)
mmlu = parser.parse_args().mmlu
with_mmlu = ["--mmlu", mmlu] if mmlu else []

commands = [
    ["gpu"],  # which does nothing without one
    ["stage"],
    ["engine"],
    ["scheduling"],
    ["rendering"],
    ["rendering", "--memory"],
    ["serving", *with_mmlu],
    ["teacher"],
    ["kinds"],
    ["latency"],
    ["soak"],
]
if mmlu:
    commands += [["evaluation", *with_mmlu]]
host = [sys.executable, "-m", "benchmarks.host"]
subprocess.run([sys.executable, "-m", "tests.phantom", *host], check=True)
for name, *arguments in commands:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)

"""Every benchmark in turn, each in a process of its own."""

import argparse
import subprocess
import sys
import time

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
add = parser.add_argument
add("--mmlu", help="a folder with MMLU's CSV files; without it, lm-eval is left out")
add("--limit", default="135", help="questions for lm-eval")
args = parser.parse_args()
with_mmlu = ["--mmlu", args.mmlu] if args.mmlu else []

sections = [
    ["gpu"],  # which does nothing without one
    ["host"],
    ["stage"],
    ["engine"],
    ["scheduling"],
    ["rendering"],
    ["rendering", "--memory"],
    ["serving", *with_mmlu],
    ["teacher"],
    ["kinds"],
    ["latency"],
    *[["evaluation", *with_mmlu, "--limit", args.limit]] * bool(args.mmlu),
    ["soak"],
]
for name, *arguments in sections:
    print(f"\n## {name}, at {time.strftime('%X')}\n", flush=True)
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    phantom = [sys.executable, "-m", "tests.phantom"] * (name == "host")
    subprocess.run([*phantom, *command], check=True)

"""Every benchmark in turn, each in a process of its own."""

import argparse
import subprocess
import sys
import time

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
add = parser.add_argument
add("--mmlu", help="a folder with MMLU's CSV files; without it, lm-eval is left out")
add("--limit", help="questions for lm-eval to time (default: all)")
args = parser.parse_args()
with_mmlu = ["--mmlu", args.mmlu] if args.mmlu else []
with_limit = ["--limit", args.limit] if args.limit else []

sections = [
    ["gpu"],  # these two do nothing without one
    ["gpu_servers"],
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
]
if args.mmlu:
    sections.append(["evaluation", *with_mmlu, *with_limit])
sections.append(["soak"])
for name, *arguments in sections:
    print(f"\n## {name}, at {time.strftime('%X')}\n", flush=True)
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    if name == "host":
        command = [sys.executable, "-m", "tests.phantom", *command]
    subprocess.run(command, check=True)

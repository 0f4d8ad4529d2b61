"""Every benchmark in turn, each in a process of its own."""

import argparse
import subprocess
import sys

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "--tasks", help="a folder of lm-eval tasks; without it, lm-eval is left out"
)
tasks = parser.parse_args().tasks

commands = [
    ["stage"],
    ["engine"],
    ["scheduling"],
    ["rendering"],
    ["rendering", "--memory"],
    ["serving"],
    ["soak"],
]
if tasks:
    commands.append(["evaluation", "--tasks", tasks])
for name, *arguments in commands:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)

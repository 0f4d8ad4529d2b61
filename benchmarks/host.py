"""What a GPU waits for, measured without one: launches, and the host's CPU time.

The model is so small that its arithmetic does not count. CPU time is the front end's
and the engine's together.
"""

import os
from functools import partial

import benchmarks.pairs  # noqa: F401  # isort: skip  # it turns the testbed on
import torch

from admission.cost.scoring import full_speed_rows
from benchmarks.harness import Report, Row, Samples, argument_parser
from benchmarks.sides import Case, Prompts, both_sides, compare
from tests.scoring.conftest import scorer_for
from tests.scoring.fake_cuda import fake_problem, watch_scoring
from tests.support import engine, model_folder, random_tokens
from tests.support.engines import OWN_PROCESS

# Rows, vocabulary, hidden size and k.
CALLS = [
    (20, 151_936, 1024, 1),
    (128, 151_936, 1024, 256),
    (512, 151_936, 1024, 20),
    (3000, 50_257, 768, 20),
    (8192, 128_256, 4096, 20),
]


def unrelated(count: int, length: int, seed: int) -> Prompts:
    return [random_tokens(length, f"{seed} {index}") for index in range(count)]


def case(count: int, length: int, calls: int = 1, **params: object) -> Case:
    return Case(partial(unrelated, count, length), params, calls)


# Name: the case, the unit, and how many of those a call has.
CASES = {
    "20 tokens, no scoring": (case(1, 20, calls=4), "request", 1),
    "one stream": (case(1, 32, max_tokens=25), "step", 25),
    "256 streams": (case(256, 8, max_tokens=8), "step", 8),
    "20 tokens, k=1": (case(1, 20, calls=4, prompt_logprobs=1), "request", 1),
    "400 x 60 tokens, k=1": (case(400, 60, prompt_logprobs=1), "request", 400),
    "4 x 500 tokens, k=20": (case(4, 500, prompt_logprobs=20), "row", 4 * 499),
}


def launches(report: Report) -> None:
    for rows, vocab_size, hidden_size, top_k in CALLS:
        with fake_problem(rows, vocab_size, hidden_size, top_k) as (
            hidden,
            head,
            query,
        ):
            scorer = scorer_for(head)
            chunk_rows = full_speed_rows(scorer.shape, top_k)
            counts = watch_scoring(scorer, hidden, query, chunk_rows).launches
        ours = Samples([counts.total() + 1])  # with the upload of the targets
        allowed = Samples([2 * counts["mm"] + 10])
        name = f"{rows:,} x {hidden_size:,} x {vocab_size:,}, k={top_k}: launches"
        report.add(Row(name, ours, "2 a tile and 10 more", allowed, ""))


def cpu_time(report: Report, rounds: int) -> None:
    # Spare threads would spin, and count as work.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    model = model_folder("llama", num_hidden_layers=1)
    options = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "env": OWN_PROCESS}
    with both_sides(partial(engine, model, **options), "fork") as sides:
        for name, (work, unit, count) in CASES.items():
            # Many short rounds let a busy machine's noise fall on both sides alike.
            repeats = 10 * rounds if len(work.prompts(0)) == 1 else rounds
            taken = compare(sides, work, repeats, lambda s, n=count: 1e6 * s.cpu / n)
            label = f"{name}: CPU time a {unit}"
            report.add(Row(label, taken["ours"], "stock", taken["stock"], " µs"))


def main() -> None:
    args = argument_parser(__doc__, rounds=9, parts=["time", "launches"]).parse_args()
    report = Report("host")
    if "time" in args.parts:
        cpu_time(report, args.rounds)
    if "launches" in args.parts:
        launches(report)
    report.write(args.out)


if __name__ == "__main__":
    main()

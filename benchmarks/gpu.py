"""On a real GPU: the scorer alone, against its bare matmul and stock vLLM's.

For whole engines there are `admission verify` and `benchmarks.host`.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from admission.cost.scoring import full_speed_rows
from admission.scoring import Head, Query, Scorer, score
from benchmarks.harness import Report, Row, argument_parser, interleave, timed
from benchmarks.stage import MIB, fastest_matmul, matmuls, problem

# Rows, vocabulary, hidden size, and each k.
SHAPES = [
    (8192, 128_256, 4096, (0, 1, 20, 128, 256, 1000)),
    (512, 128_256, 4096, (1, 20)),
    (16, 128_256, 4096, (1, 20)),
    (8192, 151_936, 1024, (0, 1, 20, 128, 256, 1000)),
    (512, 151_936, 1024, (1, 20)),
    (16, 151_936, 1024, (1, 20)),
    (3000, 50_257, 768, (1, 20)),
]


def stock_scores(head: Head, hidden: Tensor, targets: Tensor, top_k: int) -> object:
    from vllm.v1.worker.gpu.sample import prompt_logprob

    def compute_logits(states: Tensor) -> Tensor:
        widen = {"out_dtype": torch.float32} if head.widens else {}
        logits = torch.mm(states, head.weight.T, **widen)
        head.cap_and_scale(logits)
        return logits

    return prompt_logprob.compute_prompt_logprobs_with_chunking(
        targets, hidden, compute_logits, top_k
    )


def scorer_alone(report: Report, rounds: int) -> None:
    for rows, vocab_size, hidden_size, top_ks in SHAPES:
        hidden, weight, targets = problem(rows, vocab_size, hidden_size)
        plain, shape = (
            Head(weight, vocab_size),
            f"{rows:,} x {hidden_size:,} x {vocab_size:,}",
        )
        cases = {f"k={top_k}": (plain, top_k) for top_k in top_ks}
        if rows == 8192:
            cases["k=20, soft cap"] = replace(plain, soft_cap=30.0), 20
            cases["k=20, float32 head"] = replace(plain, widens=True), 20
        for name, (head, top_k) in cases.items():
            scorer = Scorer(head, head.shape())
            chunk_rows = full_speed_rows(scorer.shape, top_k)
            runs = {
                "ours": partial(
                    scorer.score, hidden, Query(targets, top_k), chunk_rows
                ),
                "stock": partial(stock_scores, head, hidden, targets, top_k),
            }
            variations = {}
            if name == "k=20":
                ours = partial(score, hidden, weight, targets, top_k)
                variations["entropy and temperature"] = partial(
                    ours, entropy=True, temperature=0.7
                )
                variations |= {
                    f"in {n} MiB": partial(ours, n * MIB) for n in (32, 16, 4)
                }
            timers = {key: timed(run) for key, run in (runs | variations).items()}
            taken = interleave(timers | matmuls(hidden, weight), rounds)
            case, ours = f"{shape}, {name}", taken["ours"]
            report.add(Row(case, ours, "stock", taken["stock"]))
            report.add(Row(case, ours, "matmul", fastest_matmul(taken)))
            for variation in variations:
                report.add(Row(f"{case}, {variation}", taken[variation], "plain", ours))


def main() -> None:
    args = argument_parser(__doc__, rounds=7).parse_args()
    if not torch.cuda.is_available():
        print("No GPU was found, so the GPU's scorer is left out.")
        return
    report = Report("gpu")
    scorer_alone(report, args.rounds)
    report.write(args.out)


if __name__ == "__main__":
    main()

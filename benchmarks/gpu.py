"""On a GPU: the scorer alone, and whole engines, against stock vLLM.

The engines have Qwen3's shapes and random weights, so nothing is downloaded. Both are
on the GPU at once, which for the 8B model takes about 65 GiB.
"""

import json
import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from admission.cost.scoring import full_speed_rows
from admission.scoring import Head, Query, Scorer, score
from benchmarks.harness import Report, Row, argument_parser, interleave, timed
from benchmarks.sides import Case, Prompts, both_sides, compare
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
QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151_936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {"0.6B": (1024, 3072, 28, 16), "8B": (4096, 12_288, 36, 32)}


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


def tree(levels: list[tuple[int, int]], seed: int) -> Prompts:
    """Prompts that fork. Each level gives a number of branches, and their length."""
    generator, prompts = random.Random(seed), [[]]
    for branches, length in levels:
        prompts = [
            stem + generator.choices(range(20, 49_000), k=length)
            for stem in prompts
            for _ in range(branches)
        ]
    return prompts


def case(*levels: tuple[int, int], calls: int = 1, **params: Any) -> Case:
    return Case(partial(tree, list(levels)), params, calls)


# Like a 5-shot subject of MMLU: one stem, 135 questions, and four choices for each.
QUESTIONS = (1, 300), (135, 60), (4, 1)
FLAT = {"flat_logprobs": True}
CASES = {
    "20 tokens, no scoring": case((1, 20), calls=9),
    "one stream of 100 tokens": case((1, 32), max_tokens=100),
    "256 streams of 48": case((256, 8), max_tokens=48, temperature=1.0),
    "20 tokens, k=1": case((1, 20), calls=9, prompt_logprobs=1),
    "400 x 60 tokens, k=1": case((400, 60), prompt_logprobs=1),
    "6 x 4,000, no scoring": case((6, 4000)),
    "6 x 4,000, k=1": case((6, 4000), prompt_logprobs=1),
    "6 x 4,000, k=20": case((6, 4000), prompt_logprobs=20),
    "6 x 4,000, k=20, flat": case((6, 4000), prompt_logprobs=20, **FLAT),
    "3 groups of 8 rollouts, k=20": case(
        (3, 500), (8, 500), prompt_logprobs=20, prompt_logprob_start=499
    ),
    "multiple choice, no scoring": case(*QUESTIONS),
    "multiple choice, read": replace(
        case(*QUESTIONS, prompt_logprobs=1), reads_rows=True
    ),
    "multiple choice, flat": case(*QUESTIONS, prompt_logprobs=1, **FLAT),
}


def _randomise(model: torch.nn.Module) -> None:
    """Dummy weights give flat logits, on which a top-k takes another time."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.fill_(1) if weight.dim() == 1 else weight.data.normal_(0, 0.02)


@contextmanager
def random_engine(size: str, **flags: Any) -> Iterator[Any]:
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # to send `_randomise`
    from vllm import LLM

    with tempfile.TemporaryDirectory() as folder:
        config = QWEN3 | dict(zip(SIZES, MODELS[size], strict=True))
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=16_384,
            kv_cache_memory_bytes=12 << 30,
            gpu_memory_utilization=0.1,
            **flags,
        )
        try:
            llm.apply_model(_randomise)
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


def engines(report: Report, rounds: int, size: str) -> None:
    with both_sides(partial(random_engine, size)) as sides:
        for name, work in CASES.items():
            taken = compare(sides, work, rounds, lambda seconds: seconds.wall)
            report.add(Row(f"{size}: {name}", taken["ours"], "stock", taken["stock"]))


def main() -> None:
    args = argument_parser(__doc__, rounds=7, parts=["scorer", *MODELS]).parse_args()
    if not torch.cuda.is_available():
        print("No GPU was found, so the GPU's benchmarks are left out.")
        return
    report = Report("gpu")
    for part in args.parts:
        if part == "scorer":
            scorer_alone(report, args.rounds)
            torch.cuda.empty_cache()
        else:
            engines(report, args.rounds, part)
        report.write(args.out)


if __name__ == "__main__":
    main()

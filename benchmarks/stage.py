"""The scorer alone, against its bare matmul and stock's scorer.

On a GPU this needs only torch. Stock's method is then the one written out here.
"""

import inspect
import os
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from admission import testbed
from admission.scoring import score
from benchmarks.harness import Report, Row, Samples, argument_parser, interleave, timed
from tests.peaks import peak_bytes

MIB = 1 << 20
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
ROWS = 8192 if ON_GPU else 1024
# Without instructions for it, torch multiplies bfloat16 six times more slowly.
HAS_BFLOAT16 = ON_GPU or torch.ops.mkldnn._is_mkldnn_bf16_supported()
DTYPE = torch.bfloat16 if HAS_BFLOAT16 else torch.float32
STOCK_CHUNK_ROWS = 1024
# Rows by columns. Which is fastest depends on the shape and the machine.
MATMUL_TILES = [(1024, 1 << 20), (512, 8192), (1024, 1024)]
# Rows, vocabulary, hidden size, type and k: none of them was tuned on.
SWEEP = [
    (1, 128_256, 1024, DTYPE, 1),
    (33, 50_257, 768, DTYPE, 5),
    (777, 262_144, 640, DTYPE, 20),
    (2048, 49_152, 576, DTYPE, 1),
    (12_000, 32_000, 512, DTYPE, 1),
    (1500, 100_003, 896, DTYPE, 1000),
    (300, 32_001, 512, torch.float16, 1),
    (600, 65_537, 512, torch.float32, 20),
]

Problem = tuple[Tensor, Tensor, Tensor]


def problem(rows: int, vocab: int, hidden: int, dtype: torch.dtype = DTYPE) -> Problem:
    torch.manual_seed(0)
    weight = torch.randn(vocab, hidden, dtype=dtype, device=DEVICE).mul_(
        2 / hidden**0.5
    )
    states = torch.randn(rows, hidden, dtype=dtype, device=DEVICE)
    return states, weight, torch.randint(vocab, (rows,), device=DEVICE)


def matmuls(hidden: Tensor, weight: Tensor) -> dict[str, Callable[[], float]]:
    """Every logit and nothing else, into memory that is already there."""

    def run(rows: int, columns: int, out: Tensor) -> None:
        for states in hidden.split(rows):
            for tile in weight.split(columns):
                logits = out[: len(states) * len(tile)].view(len(states), -1)
                torch.mm(states, tile.T, out=logits)

    out = hidden.new_zeros(min(len(hidden), STOCK_CHUNK_ROWS) * len(weight))
    return {f"matmul {tile}": timed(partial(run, *tile, out)) for tile in MATMUL_TILES}


def fastest_matmul(taken: dict[str, Samples]) -> Samples:
    tried = (samples for name, samples in taken.items() if name.startswith("matmul"))
    return min(tried, key=lambda samples: samples.median)


@cache
def stock_scorers() -> dict[str, Callable[..., object]]:
    """Functions of hidden states, weight, targets and k."""
    if ON_GPU:
        return {"stock": _stock_method}
    os.environ["ADMISSION_TESTBED"] = "1"
    testbed.register()
    from vllm.v1.worker.cpu import logprob as on_cpu
    from vllm.v1.worker.gpu.sample import prompt_logprob as on_testbed

    from admission.testbed import kernels

    kernels.install()
    # The testbed turns compiling off. vLLM's CPU platform would not.
    for name in ("compute_token_logprobs", "_compute_token_ranks"):
        function = inspect.unwrap(getattr(on_cpu, name))
        setattr(on_cpu, name, torch.compile(function, dynamic=True, fullgraph=True))

    def call(module, hidden, weight, targets, top_k):  # type: ignore[no-untyped-def]
        logits_of = partial(torch.nn.functional.linear, weight=weight)
        return module.compute_prompt_logprobs_with_chunking(
            targets, hidden, logits_of, top_k
        )

    return {
        "stock": partial(call, on_testbed),
        "vLLM's CPU scorer": partial(call, on_cpu),
    }


def _stock_method(
    hidden: Tensor, weight: Tensor, targets: Tensor, top_k: int
) -> object:
    results = []
    for states, ids in zip(
        *(t.split(STOCK_CHUNK_ROWS) for t in (hidden, targets[:, None])), strict=True
    ):
        logits = states @ weight.T
        if top_k:
            ids = torch.cat((ids, logits.topk(top_k).indices), dim=1)
        results.append(_fused_passes()(logits, ids))
        del logits
    return results


@cache
def _fused_passes() -> Callable[..., object]:
    def passes(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        chosen = logits.gather(1, ids)
        normaliser = logits.float().logsumexp(1, keepdim=True)
        return chosen.float() - normaliser, (logits >= chosen[:, :1]).sum(1)

    return torch.compile(passes, dynamic=True)


def against_matmul(
    report: Report, rounds: int, rows: int, vocab: int, hidden: int
) -> None:
    inputs = problem(rows, vocab, hidden)
    shape = f"{rows:,} rows, {hidden:,} x {vocab:,}, {str(DTYPE)[6:]}"
    scorers = {f"k={k}": partial(score, *inputs, k) for k in (1, 20)}
    options = partial(scorers["k=20"], temperature=0.7, entropy=True)
    timers = {
        name: timed(run) for name, run in (scorers | {"options": options}).items()
    }
    taken = interleave(matmuls(*inputs[:2]) | timers, rounds)
    case = f"{shape}, k=20, entropy and temperature"
    report.add(Row(case, taken["options"], "without", taken["k=20"]))
    for name in scorers:
        report.add(
            Row(f"{shape}, {name}", taken[name], "matmul", fastest_matmul(taken))
        )
    ours, stock = (
        Samples([peak_bytes(function, DEVICE) / MIB])
        for function in (
            scorers["k=20"],
            partial(stock_scorers()["stock"], *inputs, 20),
        )
    )
    report.add(Row(f"{shape}, k=20, peak", ours, "stock", stock, " MiB"))


def against_others(report: Report, rounds: int) -> None:
    inputs, stock = problem(ROWS, 151_936, 1024), stock_scorers()
    for top_k in (1, 20, 128):
        runs = {
            name: partial(function, *inputs, top_k) for name, function in stock.items()
        }
        runs["ours"] = partial(score, *inputs, top_k)
        if top_k < 128 and not ON_GPU:
            runs["small"] = partial(score, *inputs, top_k, 4 * MIB)
        taken = interleave({name: timed(run) for name, run in runs.items()}, rounds)
        case = f"1,024 x 151,936, k={top_k}"
        for name in stock:
            report.add(Row(case, taken["ours"], name, taken[name]))
        if "small" in taken:
            report.add(
                Row(f"{case}, in 4 MiB", taken["small"], "unconstrained", taken["ours"])
            )


def sweep(report: Report, rounds: int) -> None:
    for rows, vocab, hidden, dtype, top_k in SWEEP:
        inputs = problem(rows, vocab, hidden, dtype)
        runs = {
            "ours": timed(partial(score, *inputs, top_k)),
            "stock": timed(partial(stock_scorers()["stock"], *inputs, top_k)),
        }
        taken = interleave(runs | matmuls(*inputs[:2]), rounds)
        case = f"{rows:,} rows, {hidden:,} x {vocab:,}, {str(dtype)[6:]}, k={top_k}"
        report.add(Row(case, taken["ours"], "matmul", fastest_matmul(taken)))
        report.add(Row(case, taken["ours"], "stock", taken["stock"]))


def main() -> None:
    parser = argument_parser(__doc__, rounds=3, parts=["matmul", "others", "sweep"])
    args, report = parser.parse_args(), Report("stage")
    if "matmul" in args.parts:
        rows = ROWS if ON_GPU else ROWS // 2  # an 8B model's head is slow on a CPU
        against_matmul(report, args.rounds, rows, 128_256, 4096)
        against_matmul(report, args.rounds, ROWS, 151_936, 1024)
    if "others" in args.parts:
        against_others(report, args.rounds)
    if "sweep" in args.parts:
        sweep(report, args.rounds)
    report.write(args.out)


if __name__ == "__main__":
    main()

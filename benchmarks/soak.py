"""Seeded mixed traffic, while another process moves the worker's memory limit."""

import random
import resource
from dataclasses import dataclass, field
from typing import Any

import benchmarks.pairs  # noqa: F401  # isort: skip
import psutil
import torch
from vllm.v1.engine.exceptions import EngineDeadError

import admission
from benchmarks.harness import argument_parser
from tests.support import (
    MIB,
    engine,
    metric,
    narrow_model,
    random_tokens,
    reference_logprobs,
    scoring,
    submit,
)
from tests.support.engines import OWN_PROCESS

VOCAB_SIZE = 32_000
HEADROOMS_MIB = [12, 16, 30, 60, 200]
MOST_IN_FLIGHT = 24
TOLERANCE = 1e-4
OPTIONS = {
    "max_logprobs": 1000,
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 32,
    "block_size": 16,
    "num_gpu_blocks_override": 80,
    "disable_log_stats": False,
}
POLICY = "{cache: {size: 8MiB}, scoring: {max_rows_per_step: 300}}"
STEMS = [random_tokens(200, seed, VOCAB_SIZE) for seed in range(20)]


@dataclass
class Result:
    answered: int = 0
    aborted: int = 0
    died: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    # Of the engine core and the worker: halfway through, and at the end.
    resident_mib: list[list[int]] = field(default_factory=list)


def random_request(rng: random.Random) -> tuple[list[int], Any]:
    prompt = rng.choice(STEMS)[: rng.randint(1, 200)] + rng.choices(
        range(10, 99), k=rng.randint(0, 40)
    )
    top_k = rng.choice([None] * 6 + [0, 0, 1, 1, 1, 1, 5, 20, 20, 100, 1000])
    options = {
        "max_tokens": rng.choice([1, 1, 4, 30]),
        "ignore_eos": True,
        "detokenize": False,
    }
    if rng.random() < 0.3:
        options |= {"n": rng.choice([1, 3]), "temperature": 1, "top_p": 0.9, "seed": 1}
    return prompt, scoring(top_k, logprobs=1, **options)


def check(output: Any, params: Any) -> None:
    """Every value, of the prompt and of each choice, against transformers."""
    prompt = list(output.prompt_token_ids)
    assert len(output.outputs) == params.n
    for choice in output.outputs:
        assert len(choice.token_ids) == params.max_tokens, choice.finish_reason
        truth = reference_logprobs(
            narrow_model(VOCAB_SIZE), [*prompt, *choice.token_ids]
        )
        _check_rows(choice.logprobs, choice.token_ids, truth[len(prompt) - 1 : -1], 1)
        if params.temperature == 0:
            assert all(len(row) == 1 for row in choice.logprobs)
    if params.prompt_logprobs is not None:
        rows = output.prompt_logprobs[1:]
        _check_rows(rows, prompt[1:], truth[: len(prompt) - 1], params.prompt_logprobs)


def _check_rows(rows: Any, targets: list[int], truth: torch.Tensor, top_k: int) -> None:
    for row, target, expected in zip(rows, targets, truth, strict=True):
        values = torch.tensor([entry.logprob for entry in row.values()])
        assert next(iter(row)) == target
        assert len(row) - top_k in (0, 1)
        assert (values - expected[list(row)]).abs().max() <= TOLERANCE
        if top_k:
            assert (expected > values.topk(top_k).values[-1] + TOLERANCE).sum() < top_k


def soak(requests: int, plugin: bool, seed: int = 0) -> Result:
    rng, result, pending = random.Random(seed), Result(), {}
    policy = POLICY if plugin else None
    with engine(
        narrow_model(VOCAB_SIZE), 200 * MIB, policy, OWN_PROCESS, **OPTIONS
    ) as llm:
        (core,) = llm.llm_engine.engine_core.resources.engine_manager.processes
        processes = [psutil.Process(core.pid), *psutil.Process(core.pid).children()]
        worker = max(processes[1:], key=lambda process: process.memory_info().rss)
        sent = 0
        try:
            for goal in (requests // 2, requests):
                while sent < goal or pending:
                    while sent < goal and len(pending) < MOST_IN_FLIGHT:
                        prompt, pending[str(sent)] = random_request(rng)
                        submit(llm, str(sent), prompt, pending[str(sent)])
                        sent += 1
                    for output in llm.llm_engine.step():
                        check(output, pending.pop(output.request_id))
                        result.answered += 1
                    if pending and rng.random() < 0.03:
                        del pending[victim := rng.choice(list(pending))]
                        llm.llm_engine.abort_request([victim])
                        result.aborted += 1
                    if rng.random() < 0.2:
                        _leave(worker, rng.choice(HEADROOMS_MIB) * MIB)
                result.resident_mib.append(
                    [p.memory_info().rss // MIB for p in (processes[0], worker)]
                )
        except EngineDeadError:
            result.died = True
        else:
            result.metrics = _final_metrics(llm) if plugin else {}
    return result


def _leave(worker: psutil.Process, headroom_bytes: int) -> None:
    """At any moment of a step. Like a neighbour, it takes only what is free."""
    limit = worker.memory_info().data + headroom_bytes
    worker.rlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def _final_metrics(llm: Any) -> dict[str, float]:
    for gauge in ("deferred_requests", "host_bytes"):
        assert metric(llm, gauge) == 0
    assert metric(llm, "cache_bytes") <= 8 * MIB
    counts = {
        name: value
        for name, value in admission.read_metrics(llm).items()
        if "_total" in name
    }
    (preemptions,) = (m for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    return counts | {"preemptions": preemptions.value}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    args, lines = parser.parse_args(), []
    for name, plugin in ("stock", False), ("ours", True):
        result = soak(args.requests, plugin)
        fate = (
            "the engine died" if result.died else f"resident MiB {result.resident_mib}"
        )
        lines.append(
            f"{name}: {result.answered} answered, {result.aborted} aborted, {fate}"
        )
        lines += [
            f"  {series} {value:g}" for series, value in result.metrics.items() if value
        ]
    print(text := "\n".join(lines))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "soak.txt").write_text(text + "\n")
    raise SystemExit(result.died)


if __name__ == "__main__":
    main()

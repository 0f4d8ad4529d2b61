"""`admission plan`: what one scoring request needs, from the model's config alone."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from admission.cli.console import CommandError
from admission.cli.model_config import find_size, read_config, size_in
from admission.controller.budget import RESERVE_BYTES, Budget
from admission.controller.controller import Controller
from admission.controller.record import Claim, Demand, Record
from admission.cost.host import engine_host_bytes, host_bytes
from admission.cost.sampler import SamplerShape
from admission.cost.step import (
    Load,
    Output,
    Shapes,
    sampled_row_bytes,
    stock_step_bytes,
)
from admission.cost.tiling import HeadShape
from admission.metrics.tally import Tally
from admission.policy import Policy, load_policy
from admission.policy.sizes import format_size, parse_size

_ITEMSIZES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MAX_COUNT = 2**31 - 1  # vLLM counts tokens in 32 bits
_DEFAULT_TOKENS = 8192
_ASYNC_STEPS_IN_FLIGHT = 2


def add_parser(subparsers: Any) -> None:
    summary = "show what scoring one prompt needs, with and without the plugin"
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, a folder or a config.json")
    add("--tokens", type=_count, help="in the prompt (default: 8192, or the window)")
    add(
        "-k", "--k", "--top-k", type=int, default=1, help="prompt_logprobs (default: 1)"
    )
    add("-tp", "--tensor-parallel-size", type=_count, default=1, metavar="RANKS")
    add("--headroom", type=_size, default="1GiB", help="free on a rank (default: 1GiB)")
    add("--max-num-batched-tokens", type=_count, default=8192, metavar="TOKENS")
    add("--dtype", choices=_ITEMSIZES, default="bfloat16")
    add("--device", choices=RESERVE_BYTES, default="cuda", help="cpu is the testbed")
    add("--policy", type=Path, help="a policy file (default: every key's default)")
    add("--vocab-size", type=_count, help="if the config leaves it out")
    add("--hidden-size", type=_count, help="if the config leaves it out")
    add("--max-model-len", type=_count, help="if the window is not the config's")
    add("--json", action="store_true", help="print the figures as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    config = read_config(args.model)
    window = args.max_model_len or find_size(config, "max_model_len") or _MAX_COUNT
    args.tokens = args.tokens or min(_DEFAULT_TOKENS, window)
    _check_that_vllm_would_run(args, config, window)
    shapes = _shapes(args, config)
    row_bytes = sampled_row_bytes(shapes)
    policy = load_policy(args.policy, row_bytes) if args.policy else Policy()
    figures = _figures(args, shapes, policy)
    print(json.dumps(figures, indent=2) if args.json else _report(figures))
    return 0


def _check_that_vllm_would_run(
    args: argparse.Namespace, config: dict[str, Any], window: int
) -> None:
    if args.tokens > window:
        raise CommandError(
            f"a prompt of {args.tokens:,} tokens is longer than the model's window of "
            f"{window:,}; pass --max-model-len if your engine extends the window"
        )
    ranks, heads = args.tensor_parallel_size, find_size(config, "num_attention_heads")
    if heads and heads % ranks:
        raise CommandError(
            f"{ranks} tensor-parallel ranks do not divide the model's {heads} "
            "attention heads, so vLLM would not start"
        )


def _shapes(args: argparse.Namespace, config: dict[str, Any]) -> Shapes:
    vocab_size = args.vocab_size or size_in(config, "vocab_size")
    hidden_size = args.hidden_size or size_in(config, "hidden_size")
    common = _ITEMSIZES[args.dtype], args.tensor_parallel_size, args.device
    head = HeadShape(vocab_size, hidden_size, *common)
    sampler = SamplerShape(vocab_size, *common, hidden_size=hidden_size)
    return Shapes(head, sampler, _ASYNC_STEPS_IN_FLIGHT)


def _figures(
    args: argparse.Namespace, shapes: Shapes, policy: Policy
) -> dict[str, Any]:
    head, rows = shapes.head, args.tokens - 1
    if not -1 <= args.k <= head.vocab_size:
        raise CommandError(f"k is {args.k}; expected 0 to {head.vocab_size}, or -1")
    if not rows:
        raise CommandError("a prompt of one token has nothing to score")
    top_k = head.vocab_size if args.k == -1 else args.k
    if policy.scoring.head == "model":
        shapes = replace(shapes, head=replace(head, tiled=False))
    step_tokens = min(args.tokens, args.max_num_batched_tokens)
    stock_load = Load(1, scoring_rows=rows, top_k=top_k)
    return {
        "vocab_size": head.vocab_size,
        "hidden_size": head.hidden_size,
        "tokens": args.tokens,
        "k": top_k,
        "headroom_bytes": args.headroom,
        "float32_logits_bytes": 4 * args.tokens * head.vocab_size,
        "stock_bytes": stock_step_bytes(shapes, stock_load, step_tokens),
        **_decide(args, shapes, policy, top_k),
        "host_bytes_http": host_bytes(rows, top_k, http=True),
        "host_bytes_offline": host_bytes(rows, top_k, http=False),
        "host_bytes_arrays": engine_host_bytes(rows, Output(top_k)),
    }


def _decide(
    args: argparse.Namespace, shapes: Shapes, policy: Policy, top_k: int
) -> dict[str, Any]:
    """The controller's first step for the request. The later ones are like it."""
    budget = Budget(args.headroom, RESERVE_BYTES[args.device])
    controller = Controller(shapes, policy, budget, Tally(), clock=lambda: 0.0)
    record = Record(Demand(output=Output(top_k)))
    controller.track("", record)
    if refusal := controller.take_refusals().get(""):
        return {"decisions": ["refuse"], "refusal": refusal.message}

    rows, step_tokens = args.tokens - 1, args.max_num_batched_tokens
    claim = Claim("", min(rows, step_tokens))
    granted = controller.offer(claim)
    assert granted, "a request that is alone always gets a step"
    controller.grant(claim, granted)
    plan = controller.plan([claim._replace(scoring_rows=granted)])
    return {
        "decisions": list(record.decisions),
        "step_bytes": plan.estimated_bytes(shapes),
        "chunk_rows": plan.jobs[0].chunk_rows,
        "rows_per_step": granted,
        # The last token is not scored, but needs a step if the others fill theirs.
        "steps": -(-(rows + (granted == step_tokens)) // granted),
    }


def _report(figures: dict[str, Any]) -> str:
    shown = {
        name: format_size(value) if "bytes" in name else value
        for name, value in figures.items()
    }
    fits = figures["stock_bytes"] <= figures["headroom_bytes"]
    ours = "{step_bytes} a step; chunk: {chunk_rows:,} rows; steps: {steps:,}"
    lines = [
        "Model       vocabulary {vocab_size:,}, hidden size {hidden_size:,}",
        "Request     {tokens:,} tokens at k={k:,}, with {headroom_bytes} of headroom",
        "All logits  {float32_logits_bytes} for one float32 copy",
        "Stock vLLM  {stock_bytes} a step: " + ("fits" if fits else "ends the engine"),
        "Plugin      " + ("refuses it: {refusal}" if "refusal" in figures else ours),
        "Host        {host_bytes_arrays} as arrays, {host_bytes_http} as JSON, "
        "{host_bytes_offline} as objects",
    ]
    return "\n".join(lines).format_map(shown)


def _count(text: str) -> int:
    digits = text.replace(",", "").replace("_", "")
    if not (digits.isdecimal() and 0 < int(digits) <= _MAX_COUNT):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number from 1 to {_MAX_COUNT}"
        )
    return int(digits)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None

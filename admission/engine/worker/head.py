"""Chooses the scorer from the structure of the model's head."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from admission.cost.scoring import HeadShape
from admission.policy import Policy
from admission.scoring import Head, LogitsScorer, Ranks, Scorer, TiledScorer

logger = logging.getLogger("vllm.admission")

_LAYERS = "vllm.model_executor.layers"
SEAMS = (
    *(
        f"{_LAYERS}.logits_processor:LogitsProcessor.{name}"
        for name in ("logits_as_input", "org_vocab_size", "scale", "soft_cap")
    ),
    *(
        f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding.{name}"
        for name in ("embedding_dim", "quant_method", "shard_indices", "tp_size")
    ),
)

PROBE_ROWS = 4
# Of the logits' range. A wrong reading of the head is off by far more than rounding.
PROBE_TOLERANCE = 0.02


class Projection(NamedTuple):
    """The one call that a plain `compute_logits` makes."""

    processor: Any
    lm_head: Any
    has_bias: bool

    def head(self) -> Head:
        """Built from the live parameters, which a weight update may replace."""
        shard, vocab_size = self.lm_head.shard_indices, self.processor.org_vocab_size
        start = shard.org_vocab_start_index
        size = max(min(shard.org_vocab_end_index, vocab_size) - start, 0)
        return Head(
            self.lm_head.weight[:size],
            vocab_size,
            start,
            self.lm_head.bias[:size] if self.has_bias else None,
            self.processor.scale,
            self.processor.soft_cap,
        )


def scorer_source(runner: Any, ranks: Ranks, policy: Policy) -> Callable[[], Scorer]:
    """A function that returns the scorer, pointed at the current weights."""
    model, config = runner.model, runner.model_config
    raw_logits = config.logprobs_mode in ("raw_logits", "processed_logits")
    hidden = _probe_input(runner)
    logits, projection = _trace(model, hidden)
    shape = HeadShape(
        config.get_vocab_size() if logits is None else logits.shape[1],
        hidden.shape[1],
        config.head_dtype.itemsize if logits is None else logits.element_size(),
        ranks.size,
        runner.device.type,
    )
    wanted = policy.scoring.head == "auto" and not envs.VLLM_BATCH_INVARIANT
    if (
        wanted
        and logits is not None
        and projection
        and _is_matmul(projection, logits, ranks)
    ):
        tiled = TiledScorer(projection.head(), ranks, raw_logits)

        def current() -> Scorer:
            tiled.head = projection.head()
            return tiled

        if ranks.least(_agrees(tiled.head, hidden, logits)):
            return current
        logger.warning("vllm-admission: the head is not the plain matmul that it seems")
    general = LogitsScorer(
        lambda rows: runner.model.compute_logits(rows), shape, ranks, raw_logits
    )
    return lambda: general


def _probe_input(runner: Any) -> torch.Tensor:
    heads = [m for m in runner.model.modules() if isinstance(m, VocabParallelEmbedding)]
    heads.sort(key=lambda module: isinstance(module, ParallelLMHead))
    width = heads[-1].embedding_dim if heads else runner.model_config.get_hidden_size()
    # Its own generator: the same on every rank, and sampling's stays untouched.
    values = torch.randn(PROBE_ROWS, width, generator=torch.Generator().manual_seed(0))
    return values.to(runner.device, runner.model_config.dtype)


@torch.inference_mode()
def _trace(
    model: Any, hidden: torch.Tensor
) -> tuple[torch.Tensor | None, Projection | None]:
    """The model's logits, and its projection if `compute_logits` is nothing more.

    The projection's output is swapped for a marker, which must come back
    unchanged. Dummy weights give flat logits that could hide a later step.
    """
    calls: list[tuple[Any, Any, torch.Tensor, Any, torch.Tensor]] = []

    def record(processor: Any, args: Any, kwargs: Any, output: Any) -> Any:
        names = ("lm_head", "hidden_states", "embedding_bias")
        given = dict(zip(names, args, strict=False)) | kwargs
        calls.append((processor, *(given.get(name) for name in names), output))
        return _marker(output)

    hooks = [
        module.register_forward_hook(record, with_kwargs=True)
        for module in model.modules()
        if type(module) is LogitsProcessor
    ]
    try:
        logits = model.compute_logits(hidden.clone())
    except Exception as error:
        # It needs what only a real step has, such as an adapter's routing.
        logger.info("vllm-admission: cannot look into compute_logits: %r", error)
        return None, None
    finally:
        for hook in hooks:
            hook.remove()

    if len(calls) == 1:
        processor, lm_head, given, bias, output = calls[0]
        own_bias = bias is None or bias is getattr(lm_head, "bias", None)
        if own_bias and given.equal(hidden) and logits.equal(_marker(output)):
            return output, Projection(processor, lm_head, bias is not None)
    return logits, None


def _marker(logits: torch.Tensor) -> torch.Tensor:
    ramp = torch.linspace(-200, 200, logits.numel(), device=logits.device)
    return ramp.to(logits.dtype).view(logits.shape)


def _is_matmul(projection: Projection, logits: torch.Tensor, ranks: Ranks) -> bool:
    processor, lm_head, _ = projection
    return (
        not processor.logits_as_input
        and isinstance(lm_head, VocabParallelEmbedding)
        and type(lm_head.quant_method)
        in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
        and lm_head.tp_size == ranks.size
        and lm_head.weight.dtype == logits.dtype
        and lm_head.weight.shape[1:] == (lm_head.embedding_dim,)
        and logits.shape[1] == processor.org_vocab_size <= lm_head.org_vocab_size
    )


@torch.inference_mode()
def _agrees(head: Head, hidden: torch.Tensor, logits: torch.Tensor) -> bool:
    if hidden.dtype != head.weight.dtype:  # an fp32 head on a 16-bit model
        return False
    ours = hidden.new_empty(len(hidden), len(head.weight))
    head.write_logits(hidden, 0, ours)
    theirs = logits[:, head.vocab_start :][:, : ours.shape[1]]
    return ours.allclose(
        theirs, rtol=0, atol=PROBE_TOLERANCE * logits.abs().max().item()
    )

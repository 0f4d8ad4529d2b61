"""Finds out whether the model's `compute_logits` is just a matmul that we can tile."""

import logging
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.parameter import ModelWeightParameter

from admission.scoring import Head

logger = logging.getLogger("vllm.admission")

PROBE_ROWS = 4
# Of the logits' range. A wrong reading of the head is off by far more than rounding.
PROBE_TOLERANCE = 0.02
# Any other subclass of Tensor, such as torchao's, may hold its numbers in any way.
_PLAIN_TENSORS = (torch.Tensor, Parameter, ModelWeightParameter)


class Projection(NamedTuple):
    """The one call that a plain `compute_logits` makes."""

    processor: Any
    lm_head: Any
    has_bias: bool
    dtype: torch.dtype  # of the hidden states

    def is_matmul(self, tp_size: int) -> bool:
        processor, lm_head = self.processor, self.lm_head
        return (
            not processor.logits_as_input
            and isinstance(lm_head, VocabParallelEmbedding)
            and type(lm_head.quant_method)
            in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
            and lm_head.tp_size == tp_size
            and processor.org_vocab_size <= lm_head.org_vocab_size
        )

    def head(self) -> Head | None:
        """The head as it is now, or None if its weights are not plain ones."""
        processor, lm_head = self.processor, self.lm_head
        weight, bias = lm_head.weight, lm_head.bias if self.has_bias else None
        rows, soft_cap = lm_head.num_embeddings_per_partition, processor.soft_cap
        widens = processor.head_dtype not in (None, self.dtype)
        if not (
            self._is_plain(weight, rows, lm_head.embedding_dim)
            and (not self.has_bias or self._is_plain(bias, rows))
            and (
                not widens or (weight.is_cuda and processor.head_dtype == torch.float32)
            )
            and isinstance(processor.scale, int | float)
            and (
                soft_cap is None or (isinstance(soft_cap, int | float) and soft_cap > 0)
            )
        ):
            return None
        shard, vocab_size = lm_head.shard_indices, processor.org_vocab_size
        start = shard.org_vocab_start_index
        size = max(min(shard.org_vocab_end_index, vocab_size) - start, 0)
        return Head(
            weight.data[:size],
            vocab_size,
            start,
            None if bias is None else bias.data[:size],
            processor.scale,
            soft_cap,
            widens,
        )

    def _is_plain(self, tensor: Any, *shape: int) -> bool:
        return (
            type(tensor) in _PLAIN_TENSORS
            and tensor.layout == torch.strided
            and tensor.dtype == self.dtype
            and tensor.shape == shape
            and (len(shape) > 1 or tensor.is_contiguous())
        )


def probe_input(runner: Any) -> torch.Tensor:
    heads = [m for m in runner.model.modules() if isinstance(m, VocabParallelEmbedding)]
    heads.sort(key=lambda module: isinstance(module, ParallelLMHead))
    width = heads[-1].embedding_dim if heads else runner.model_config.get_hidden_size()
    # Its own generator: the same on every rank, and sampling's stays untouched.
    values = torch.randn(PROBE_ROWS, width, generator=torch.Generator().manual_seed(0))
    return values.to(runner.device, runner.model_config.dtype)


@torch.inference_mode()
def trace(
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
            projection = Projection(processor, lm_head, bias is not None, hidden.dtype)
            return output, projection
    return logits, None


@torch.inference_mode()
def reaches_head(model: Any, hidden: torch.Tensor) -> bool:
    """Whether `compute_logits` gives its head the hidden states as they are."""
    inputs: list[Any] = []

    def stop(processor: Any, args: Any, kwargs: Any) -> None:
        inputs.append(kwargs.get("hidden_states", args[1] if args[1:] else None))
        raise InterruptedError  # an adapter's head runs only in a real step

    with ExitStack() as hooks, suppress(Exception):
        for module in model.modules():
            if "LogitsProcessor" in type(module).__name__:
                hook = module.register_forward_pre_hook(stop, with_kwargs=True)
                hooks.enter_context(hook)
        model.compute_logits(hidden.clone())
    return any(given is not None and given.equal(hidden) for given in inputs)


def _marker(logits: torch.Tensor) -> torch.Tensor:
    ramp = torch.linspace(-200, 200, logits.numel(), device=logits.device)
    return ramp.to(logits.dtype).view(logits.shape)


@torch.inference_mode()
def agrees(head: Head, hidden: torch.Tensor, logits: torch.Tensor) -> bool:
    """Whether `head` gives the model's own `logits` in its shard."""
    if logits.dtype != head.dtype or logits.shape[1] != head.vocab_size:
        return False
    ours = logits.new_empty(len(hidden), len(head.weight))
    head.write_logits(hidden, 0, ours)
    head.cap_and_scale(ours)
    theirs = logits[:, head.vocab_start :][:, : ours.shape[1]]
    return ours.allclose(
        theirs, rtol=0, atol=PROBE_TOLERANCE * logits.abs().max().item()
    )

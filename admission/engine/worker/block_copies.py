"""vLLM's copies of KV blocks, made in whole pages."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from admission.engine.patches import wrap


def install(runner: Any) -> None:
    if type(runner).update_requests is GPUModelRunner.update_requests:
        wrap(runner, "update_requests")(partial(_update_requests, runner))


def _update_requests(
    runner: Any, update: Callable[[SchedulerOutput], None], step: SchedulerOutput
) -> None:
    """vLLM makes the copies last, as we do, after it has zeroed new blocks."""
    copies, step.kv_cache_block_copies = step.kv_cache_block_copies, None
    update(step)
    step.kv_cache_block_copies = copies
    if copies:
        caches = map(_in_memory_order, runner.kv_caches)
        copy_kv_cache_blocks_inplace(caches, runner.kv_cache_config.num_blocks, copies)


def _in_memory_order(cache: torch.Tensor) -> torch.Tensor:
    """Given a layer's own view, vLLM lists each head of each token as a copy."""
    inner = sorted(range(1, cache.ndim), key=cache.stride, reverse=True)
    return cache.permute(0, *inner)

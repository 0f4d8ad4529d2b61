"""Qwen3.5's gated delta net, a token at a time, on vLLM's own state blocks."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from admission.testbed.convolution import advance


def forward_core(
    layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
) -> None:
    batch: Any = get_forward_context().attn_metadata
    if batch is None:  # a profile run
        core_attn_out.zero_()
        return
    batch = batch[layer.prefix]
    if batch.spec_sequence_masks is not None:
        raise NotImplementedError("the testbed's delta net cannot verify drafts")
    windows, states = layer.kv_cache[:2]
    windows = windows if is_conv_state_dim_first() else windows.transpose(-1, -2)
    weight, bias = layer.conv1d.weight.flatten(1), layer.conv1d.bias
    decays = (-layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    rates = b.float().sigmoid()
    spans = pairwise(batch.non_spec_query_start_loc.tolist())
    for request, (start, end) in enumerate(spans):
        slot, rows = (
            int(batch.non_spec_state_indices_tensor[request]),
            slice(start, end),
        )
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            windows[slot].zero_()
            states[slot].zero_()
        mixed = F.silu(advance(mixed_qkv[rows].T, windows[slot], weight, bias)).T
        core_attn_out[rows] = _recur(states[slot], mixed, decays[rows], rates[rows])


def _recur(stored: Tensor, mixed: Tensor, decays: Tensor, rates: Tensor) -> Tensor:
    """Go on from the state, [heads, value size, key size], and leave the next."""
    heads, value_size, key_size = stored.shape
    width = (mixed.shape[1] - heads * value_size) // 2
    *both, values = mixed.float().split([width, width, heads * value_size], dim=1)
    queries, keys = (
        _unit(part.unflatten(1, (-1, key_size))).repeat_interleave(
            heads * key_size // width, dim=1
        )[..., None]
        for part in both
    )
    values = values.unflatten(1, (heads, value_size))[..., None]
    state, outputs = stored.float(), []
    for query, key, value, decay, rate in zip(
        queries, keys, values, decays, rates, strict=True
    ):
        state = state * decay[:, None, None]
        state += rate[:, None, None] * (value - state @ key) * key.mT
        outputs.append((state @ query)[..., 0] * key_size**-0.5)
    stored.copy_(state)
    return torch.stack(outputs)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def install() -> None:
    qwen.QwenGatedDeltaNetAttention._forward_core = forward_core

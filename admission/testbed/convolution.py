"""The short convolution of hybrid models, whose kernels the interpreter cannot run."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.mamba import short_conv
from vllm.v1.worker import mamba_utils


def advance(
    inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Convolve [channels, tokens], going on from the state and leaving the next."""
    history = state[:, : weight.shape[1] - 1]
    window = torch.cat((history, inputs), dim=1)
    history.copy_(window[:, -history.shape[1] :])
    return F.conv1d(window, weight[:, None], bias, groups=len(weight))


def prefill(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: Any,
) -> Tensor:
    outputs = []
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        state = conv_states[int(cache_indices[request])]
        if not has_initial_state[request]:
            state.zero_()
        outputs.append(advance(inputs[:, start:end], state, weight, bias))
    return torch.cat(outputs, dim=1)


def decode(
    inputs: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_state_indices: Tensor,
    activation: None = None,
) -> Tensor:
    rows = zip(inputs, conv_state_indices.flatten().tolist(), strict=True)
    return torch.stack(
        [advance(row[:, None], states[slot], weight, bias)[:, 0] for row, slot in rows]
    )


def install() -> None:
    short_conv.causal_conv1d_fn = prefill
    short_conv.causal_conv1d_update = decode
    # A GPU shares each copy of a state among 16 programs, which here would take turns.
    mamba_utils._TEMPORAL_TILES = 1

"""Mixture-of-experts layers, whose compiled kernels need a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)


def route(
    weights: Tensor,
    expert_ids: Tensor,
    _source_rows: Tensor,
    router_logits: Tensor,
    renormalize: bool = False,
    **_: Any,
) -> None:
    best = router_logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(F.normalize(best.values, p=1) if renormalize else best.values)
    expert_ids.copy_(best.indices)


@UnquantizedFusedMoEMethod.register_oot
class HostExperts(UnquantizedFusedMoEMethod):
    is_monolithic = False

    def forward_native(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        is_plain = layer.expert_map is None and not self.moe.has_bias
        if not is_plain or layer.activation.value != "silu":
            raise NotImplementedError("the testbed has only local SwiGLU experts")
        output = torch.zeros_like(x)
        for expert in topk_ids.unique().tolist():
            rows, choices = (topk_ids == expert).nonzero(as_tuple=True)
            gate, up = F.linear(x[rows], layer.w13_weight[expert]).chunk(2, -1)
            result = F.linear(F.silu(gate) * up, layer.w2_weight[expert])
            output[rows] += result * topk_weights[rows, choices, None]
        return output


def install() -> None:
    _custom_ops.topk_softmax = route

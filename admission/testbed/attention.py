"""Attention over the paged KV cache, on torch's SDPA."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

# Queries per SDPA call: keeps the mask small next to the sampler's buffers.
QUERY_TILE = 256


@dataclass
class HostMetadata:
    query_starts: list[int]
    seq_lens: list[int]
    block_table: Tensor
    causal: bool


class HostBuilder(AttentionMetadataBuilder[HostMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # abstract in vLLM

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> HostMetadata:
        common = common_attn_metadata
        return HostMetadata(
            common.query_start_loc.tolist(),
            common.seq_lens[: common.num_reqs].tolist(),
            common.block_table_tensor,
            common.causal,
        )


class HostImpl(AttentionImpl):
    """The cache is [blocks, kv heads, block size, key and value]."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes or sinks is not None:
            raise NotImplementedError("the testbed has no ALiBi or attention sinks")
        if not HostBackend.supports_attn_type(attn_type):
            raise NotImplementedError(f"the testbed has no {attn_type} attention")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.soft_cap = logits_soft_cap
        self.has_cache = attn_type == AttentionType.DECODER

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor
    ) -> None:
        if self.has_cache:
            rows = (slots >= 0).nonzero()[:, 0]
            slots, size = slots[rows], kv_cache.shape[2]
            kv_cache[slots // size, :, slots % size] = torch.cat((key, value), -1)[rows]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: HostMetadata | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if attn_metadata is None:  # the profile run
            return output.zero_()
        starts = attn_metadata.query_starts
        for i, seq_len in enumerate(attn_metadata.seq_lens):
            start, end = starts[i], starts[i + 1]
            if self.has_cache:
                num_blocks = -(-seq_len // kv_cache.shape[2])
                blocks = kv_cache[attn_metadata.block_table[i, :num_blocks]]
                pairs = blocks.transpose(0, 1).flatten(1, 2)[:, :seq_len]
            else:
                pairs = torch.cat((key[start:end], value[start:end]), -1).transpose(
                    0, 1
                )
            for lo in range(start, end, QUERY_TILE):
                tile = slice(lo, min(lo + QUERY_TILE, end))
                position = seq_len - (end - lo)
                output[tile] = self._attend(
                    query[tile].transpose(0, 1), pairs, position, attn_metadata.causal
                ).transpose(0, 1)
        return output

    def _attend(
        self, queries: Tensor, pairs: Tensor, position: int, causal: bool
    ) -> Tensor:
        """Both are [heads, tokens, size]; the first query is token `position`."""
        if self.window and (unseen := position - self.window + 1) > 0:
            pairs, position = pairs[:, unseen:], position - unseen
        num_queries = queries.shape[1]
        if causal:
            pairs = pairs[:, : position + num_queries]
        keys, values = pairs.chunk(2, -1)
        visible = torch.ones(num_queries, keys.shape[1], dtype=torch.bool)
        if causal:
            visible.tril_(position)
        if self.window:
            visible.triu_(position - self.window + 1).tril_(position + self.window - 1)
        if not self.soft_cap:
            return F.scaled_dot_product_attention(
                queries[None],
                keys[None],
                values[None],
                attn_mask=visible,
                scale=self.scale,
                enable_gqa=True,
            )[0]
        groups = queries.unflatten(0, (len(keys), -1))
        scores = groups @ keys[:, None].mT * (self.scale / self.soft_cap)
        scores.tanh_().mul_(self.soft_cap).masked_fill_(~visible, -torch.inf)
        return (scores.softmax(-1) @ values[:, None]).flatten(0, 1)


class HostBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.float16, torch.bfloat16, torch.float32)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[HostImpl]:
        return HostImpl

    @staticmethod
    def get_builder_cls() -> type[HostBuilder]:
        return HostBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

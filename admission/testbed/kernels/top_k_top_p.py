"""Top-k and top-p in place, like the fused kernel that SM80 and later use."""

from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton

NEG_INF = float("-inf")


def top_k_top_p(logits, k, p):
    """In place, like the fused kernel that SM80 and later use."""
    for i, row in enumerate(logits):
        if k is not None and k[i] < len(row):
            row.masked_fill_(row < row.topk(int(k[i])).values[-1], NEG_INF)
        if p is not None and p[i] < 1 and len(kept := (row != NEG_INF).nonzero()[:, 0]):
            row[kept] = topk_topp_sampler.apply_top_k_top_p_pytorch(
                row[None, kept], None, p[i : i + 1]
            )[0]
    return logits


def install(sorting: bool) -> None:
    topk_topp_triton.is_supported = lambda vocab_size: not sorting
    topk_topp_triton.reserve_workspace = lambda *args: None
    topk_topp_triton.apply_top_k_top_p_triton = top_k_top_p

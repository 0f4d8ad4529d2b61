"""All that differs between the supported vLLM releases."""

import weakref
from typing import Any

import vllm

SUPPORTED = ("0.35", "0.36")

RELEASE = ".".join(vllm.__version__.split(".")[:2])
IS_SUPPORTED = RELEASE in SUPPORTED
IS_0_35 = RELEASE == "0.35"

# The scheduler's methods that round a cut down to multimodal items, and last of all.
PLAN_ENCODER_INPUTS = (
    "_try_schedule_encoder_inputs" if IS_0_35 else "_plan_encoder_inputs"
)
CLIP_CUT = "_reserve_prefill_lookahead" if IS_0_35 else "_clip_prefill_chunk_end"

# Whether a prefix-cache hit may end inside a block, which vLLM then copies.
COPIES_PARTIAL_BLOCKS = not IS_0_35


def require_supported() -> None:
    if not IS_SUPPORTED:
        raise RuntimeError(
            "vllm-admission relies on private parts of vLLM, and was tested only on "
            f"{' and '.join(SUPPORTED)}; this is vLLM {vllm.__version__}"
        )


def cut_alignment(scheduler: Any) -> int:
    return 1 if IS_0_35 else scheduler.prefill_chunk_alignment


def note_chat_settings(renderer: Any, settings: Any) -> None:
    """0.35 keeps --chat-template and its kin with the `LLM` or the app instead."""
    if IS_0_35:
        renderer.chat_template_config = weakref.proxy(settings)


def ran_out_of_kv(scheduler: Any) -> bool:
    """Whether the last step left a prompt waiting for KV blocks. 0.35 does not say."""
    return not IS_0_35 and scheduler.prefill_kv_stopped


def filters_in_place(vocab_size: int) -> bool:
    """Whether top-k and top-p run in Triton, and not by sorting."""
    from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton

    return topk_topp_sampler.HAS_TRITON and (
        IS_0_35 or topk_topp_triton.is_supported(vocab_size)
    )


def reserve_filter_workspace(device: Any, rows: int, vocab_size: int) -> None:
    """Have Triton's top-k and top-p make the largest workspace that they will keep."""
    import torch
    from vllm.v1.sample.ops import topk_topp_triton

    if not IS_0_35:
        topk_topp_triton.reserve_workspace(device, rows, vocab_size)
        return
    # There it is made by a call, and has a row for each multiprocessor at most.
    logits = torch.rand(min(rows, 256), vocab_size, device=device)
    top_k = torch.ones(len(logits), dtype=torch.int32, device=device)
    topk_topp_triton.apply_top_k_top_p_triton(logits, top_k, None)

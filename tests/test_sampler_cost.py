"""The sampler's estimate, against what vLLM's and FlashInfer's sources allocate."""

from dataclasses import replace

import pytest
import torch

from admission.controller.budget import Budget
from admission.controller.plan import StepReport
from admission.cost.sampler import TOP_K, TOP_P, SamplerShape, Sampling, sampler_bytes
from admission.policy import Memory

VOCAB = 151_936
GPU = SamplerShape(VOCAB, 2, device="cuda", filter_workspace_rows=4096)
FILTERED = Sampling(processed=True, filters=TOP_K | TOP_P)


def entry_bytes(sampling, rows=1024, **traits):
    """For each logit, leaving out the few bytes for each block of them."""
    estimate = sampler_bytes(replace(GPU, **traits), sampling, rows, rows)
    return pytest.approx(estimate / rows / VOCAB, abs=0.02)


def test_drafts_are_verified_in_chunks_with_no_flashinfer_and_no_copy_if_greedy():
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits

    traits = {"max_rows_without_drafts": 256, "uses_flashinfer": True}
    assert entry_bytes(Sampling(), 4096, **traits) == 2
    copy = 4 * get_max_chunk_logits(VOCAB) / 4096
    assert entry_bytes(FILTERED, 4096, **traits) == 2 + copy
    # So few rows may have no drafts at all, and go to the ordinary sampler.
    assert entry_bytes(FILTERED, 256, **traits) == 2 + 4 + 8


def test_flashinfer_takes_twice_as_much_when_a_batch_has_both_filters():
    top_k, top_p = Sampling(True, TOP_K), Sampling(True, TOP_P)
    assert entry_bytes(top_k, uses_flashinfer=True) == 2 + 4 + 4
    assert entry_bytes(top_p, uses_flashinfer=True) == 2 + 4 + 4
    assert entry_bytes(top_k.union(top_p), uses_flashinfer=True) == 2 + 4 + 8


def test_triton_s_filter_is_charged_its_workspace_when_that_must_grow():
    from vllm.v1.sample.ops import topk_topp_triton

    if not hasattr(topk_topp_triton, "allocate"):
        pytest.skip("this vLLM's filter has another workspace")
    workspace = topk_topp_triton.allocate(torch.device("meta"), 100, VOCAB)
    real_bytes = sum(tensor.nbytes for tensor in workspace.values())
    kept, grown = (
        sampler_bytes(replace(GPU, filter_workspace_rows=rows), FILTERED, 100, 100)
        for rows in (100, 99)
    )
    assert real_bytes <= grown - kept <= 1.01 * real_bytes


def test_batch_invariant_logprobs_take_a_float32_copy():
    logprobs = Sampling(logprobs_width=1)
    assert entry_bytes(Sampling(), batch_invariant=True) == 2
    assert entry_bytes(logprobs, batch_invariant=True) == 2 + 4
    assert entry_bytes(logprobs, batch_invariant=True, processed_logprobs=True) == 2 + 4
    assert entry_bytes(logprobs._replace(processed=True), batch_invariant=True) == 10


def test_vllm_s_sampler_has_all_the_headroom_unless_the_operator_says_otherwise():
    budget = Budget(1000, reserve_bytes=10, allowed_bytes=500)
    assert budget.step_bytes(Memory()) == 400
    assert budget.plain_bytes(Memory()) == 1010
    assert budget.plain_bytes(Memory(headroom_share=0.5)) == 250
    assert budget.plain_bytes(Memory(budget="1GiB")) == 1010
    assert Budget().plain_bytes(Memory(budget="1GiB")) == 1 << 30


def test_a_floor_workspace_that_is_partly_gone_is_not_handed_out():
    budget = Budget(1000, reserve_bytes=10)
    budget.learn(StepReport(headroom_bytes=-6), Memory())
    assert budget.headroom_bytes == 0
    assert budget.step_bytes(Memory()) == budget.plain_bytes(Memory()) == 4

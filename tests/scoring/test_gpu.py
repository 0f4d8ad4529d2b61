"""What only a GPU can show."""

import pytest
import torch

from admission.headroom import CudaProbe
from admission.scoring import is_allocation_failure, score
from tests.scoring.conftest import assert_right, needs_gpu, problem

pytestmark = needs_gpu
MIB = 1 << 20


def test_scoring_never_waits_for_the_device():
    inputs = problem(2000, 50_001, 64, torch.bfloat16, "cuda")
    for top_k in (0, 20, 1000):  # the first call of each kind checks its kernel
        score(*inputs, top_k)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for top_k in (0, 20, 1000):
            score(*inputs, top_k)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_real_allocation_failure_is_survived_with_a_smaller_workspace():
    hidden, weight, targets = problem(2000, 50_000, device="cuda")
    score(hidden, weight, targets, 1)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 32 * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert CudaProbe(hidden.device).free_bytes() <= 32 * MIB
        with pytest.raises(RuntimeError) as caught:
            score(hidden, weight, targets, 1)
        assert is_allocation_failure(caught.value)
        del caught
        scores = score(hidden, weight, targets, 1, workspace_bytes=8 * MIB)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_right(scores, hidden @ weight.T, targets, 1)

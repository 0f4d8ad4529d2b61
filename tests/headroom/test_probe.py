"""Readings of a fake GPU. `scoring/test_gpu.py` takes some of a real one."""

from types import SimpleNamespace

import pytest
import torch

from admission.headroom import CudaProbe
from admission.scoring.failures import is_allocation_failure
from tests.headroom.gpu import CARD, DEVICE, MIB


@pytest.mark.parametrize(
    ("visible", "nvml", "free_mib"),
    [
        ("3,0", {f"GPU-{CARD}": (1000, 300)}, 300),
        ("GPU-x, MIG-b", {f"GPU-{CARD}": (7000, 6000), "MIG-b": (1000, 200)}, 200),
        ("0,1", {f"GPU-{CARD}": (7000, 6000)}, 111),  # a MIG slice with no name
        ("0,1", {}, 111),
    ],
)
def test_it_reads_the_card_or_slice_that_cuda_uses(
    gpu, monkeypatch, visible, nvml, free_mib
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpu.nvml, gpu.neighbour = nvml, 889 * MIB
    assert CudaProbe(torch.device("cuda", 1)).free_bytes() == free_mib * MIB


def test_a_container_that_loses_nvml_asks_cuda(gpu):
    probe = CudaProbe(DEVICE)
    gpu.nvml, gpu.neighbour = {}, 600 * MIB
    assert probe.free_bytes() == 400 * MIB


def test_unified_memory_counts_the_page_cache_as_free(gpu, monkeypatch):
    gpu.is_integrated, gpu.neighbour = True, 900 * MIB
    available = SimpleNamespace(available=700 * MIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: available)
    monkeypatch.setattr("platform.release", lambda: "6.8.0-tegra")
    assert CudaProbe(DEVICE).free_bytes() == 700 * MIB
    monkeypatch.setattr("platform.release", lambda: "6.6.87-microsoft-standard-WSL2")
    assert CudaProbe(DEVICE).free_bytes() == 100 * MIB


def test_the_cache_counts_but_not_graph_pools_fragments_or_memory_past_the_cap(gpu):
    gpu.empty(100 * MIB, pool_id=(0, 1))
    packed = [gpu.empty(5 * MIB) for _ in range(8)]
    del packed[::2]
    gpu.empty(1024)
    gpu.empty(200 * MIB)
    probe = CudaProbe(DEVICE)
    assert probe.free_bytes() == gpu.free + 200 * MIB
    gpu.fraction = (gpu.reserved + 50 * MIB) / gpu.total
    assert probe.free_bytes() == pytest.approx(250 * MIB, abs=1)


def test_reading_leaves_the_cache_and_a_trainer_s_peak_alone(gpu):
    gpu.empty(300 * MIB)
    probe = CudaProbe(DEVICE)
    probe.free_bytes()
    probe.reset_peak()
    gpu.empty(100 * MIB)
    assert probe.peak_bytes() is None
    assert (gpu.reserved, gpu.peak) == (300 * MIB, 300 * MIB)
    gpu.empty(400 * MIB)
    assert probe.peak_bytes() == 400 * MIB


def test_in_a_process_of_its_own_every_peak_is_known(gpu):
    gpu.empty(300 * MIB)
    probe = CudaProbe(DEVICE, may_reset_peak=True)
    probe.reset_peak()
    gpu.empty(100 * MIB)
    assert probe.peak_bytes() == 100 * MIB


@pytest.mark.parametrize(
    ("message", "is_failure"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA driver error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("TopKMaskLogits failed with error code out of memory", True),
        ('torch_call_dispatcher( "aten::new_empty", "", stack) API call failed', True),
        ("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("DefaultCPUAllocator: can't allocate memory", True),
        ("could not create a primitive", True),
        ("could not create a primitive descriptor for the matmul primitive", False),
        ('torch_call_dispatcher( "aten::narrow", "", stack) API call failed', False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_failed_allocations_are_told_from_other_errors(message, is_failure):
    assert is_allocation_failure(RuntimeError(message)) == is_failure

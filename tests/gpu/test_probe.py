"""Readings of the free memory."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from admission.headroom import CudaProbe
from tests.gpu.card import DEVICE, MIB, empty
from tests.gpu.neighbour import neighbour

CARD = "GPU-00000000-0000-0000-0000-000000000000"


def let_nvml_know(monkeypatch, devices):
    """The phantom has no MIG. `devices` gives the total and the free MiB by name."""

    def sizes_of(name):
        if not isinstance(name, str) or name not in devices:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        total, free = devices[name]
        return SimpleNamespace(total=total * MIB, free=free * MIB)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", sizes_of)


def test_it_sees_another_process():
    probe = CudaProbe(DEVICE)
    with neighbour(leaves_mib=500):
        assert probe.driver.free_bytes() == pytest.approx(500 * MIB, abs=4 * MIB)


@pytest.mark.parametrize(
    ("visible", "devices", "free_mib"),
    [
        ("3,0", {CARD: (81_000, 300)}, 300),
        (" MIG-b, GPU-x", {CARD: (500_000, 6000), "MIG-b": (81_000, 200)}, 200),
        ("0,1", {CARD: (500_000, 6000)}, 1000),  # a MIG slice with no name
        ("0,1", {}, 1000),
    ],
)
def test_it_reads_the_card_or_slice_that_cuda_uses(
    gpu, monkeypatch, visible, devices, free_mib
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    let_nvml_know(monkeypatch, devices)
    assert CudaProbe(DEVICE).free_bytes() == free_mib * MIB


def test_a_container_that_loses_nvml_asks_cuda(gpu, monkeypatch):
    probe = CudaProbe(DEVICE)
    let_nvml_know(monkeypatch, {})
    gpu.allocate_outside_torch(600 * MIB)
    assert probe.free_bytes() == 400 * MIB


def test_unified_memory_counts_the_page_cache_as_free(gpu, monkeypatch):
    properties = SimpleNamespace(is_integrated=True, uuid=CARD.removeprefix("GPU-"))
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: properties)
    available = SimpleNamespace(available=700 * MIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: available)
    monkeypatch.setattr("platform.release", lambda: "6.8.0-tegra")
    assert CudaProbe(DEVICE).free_bytes() == 700 * MIB
    monkeypatch.setattr("platform.release", lambda: "6.6.87-microsoft-standard-WSL2")
    assert CudaProbe(DEVICE).free_bytes() == 1000 * MIB


def test_the_cache_counts_but_not_what_a_large_tensor_could_not_have(gpu):
    with torch.cuda.use_mem_pool(graph_pool := torch.cuda.MemPool()):
        empty(100 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        empty(50 * MIB)
    packed = [empty(5 * MIB) for _ in range(8)]
    del packed[::2]
    empty(1024)
    empty(200 * MIB)
    probe = CudaProbe(DEVICE)
    assert probe.free_bytes() == gpu.free + 200 * MIB
    cap = torch.cuda.memory_reserved() + 50 * MIB
    torch.cuda.set_per_process_memory_fraction(cap / probe.driver.total_bytes)
    assert probe.free_bytes() == pytest.approx(250 * MIB, abs=1)
    del graph_pool


def test_reading_leaves_the_cache_and_a_trainer_s_peak_alone(gpu):
    empty(300 * MIB)
    probe, peak = CudaProbe(DEVICE), torch.cuda.max_memory_allocated()
    probe.free_bytes()
    probe.reset_peak()
    empty(100 * MIB)
    assert probe.peak_bytes() is None
    assert (gpu.reserved, torch.cuda.max_memory_allocated()) == (300 * MIB, peak)
    empty(400 * MIB)
    assert probe.peak_bytes() == 400 * MIB


def test_in_a_process_of_its_own_every_peak_is_known(gpu):
    empty(300 * MIB)
    probe = CudaProbe(DEVICE, may_reset_peak=True)
    probe.reset_peak()
    empty(100 * MIB)
    assert probe.peak_bytes() == 100 * MIB

"""The probe. A GPU's driver is faked here; `scoring/test_gpu.py` uses a real one."""

import multiprocessing
import resource
from types import SimpleNamespace

import pynvml
import pytest
import torch

from admission import headroom

MIB = 1 << 20
CARD = "01234567-89ab-cdef-0123-456789abcdef"


@pytest.fixture
def gpu(monkeypatch):
    """A card of 1,000 MiB. NVML knows devices as `nvml` has them: (total, free)."""
    card = SimpleNamespace(
        reserved=500, allocated=450, fraction=1.0, cuda_free=111, nvml={}
    )

    def handle(name):
        if name not in card.nvml:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return name

    def memory_info(name):
        total, free = card.nvml[name]
        return SimpleNamespace(total=total * MIB, free=free * MIB)

    def stats(device):
        return {
            f"{kind}_bytes": {"all": {"current": getattr(card, kind) * MIB}}
            for kind in ("reserved", "allocated")
        }

    for owner, name, fake in [
        (torch.cuda, "empty_cache", lambda: None),
        (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=CARD)),
        (torch.cuda, "get_per_process_memory_fraction", lambda _: card.fraction),
        (torch.cuda, "mem_get_info", lambda _: (card.cuda_free * MIB, 1000 * MIB)),
        (torch.cuda, "memory_stats_as_nested_dict", stats),
        (pynvml, "nvmlInit", lambda: None),
        (pynvml, "nvmlDeviceGetHandleByUUID", handle),
        (pynvml, "nvmlDeviceGetMemoryInfo", memory_info),
    ]:
        monkeypatch.setattr(owner, name, fake)
    return card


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
    gpu.nvml = nvml
    assert headroom.probe_for(torch.device("cuda", 1)).free_bytes() == free_mib * MIB


def test_the_allocator_s_cache_counts_and_its_graph_pools_and_cap_do_not(gpu):
    gpu.cuda_free = 300
    probe = headroom.probe_for(torch.device("cuda", 0))
    gpu.reserved, gpu.cuda_free = 600, 200
    assert probe.free_bytes() == 300 * MIB
    gpu.fraction = 0.625
    assert probe.free_bytes() == 125 * MIB


@pytest.mark.parametrize(
    ("line", "folder", "names", "unlimited"),
    [
        ("0::/pod/engine", "", headroom._CGROUP_V2, "max"),
        ("4:memory:/pod/engine", "memory", headroom._CGROUP_V1, 1 << 62),
    ],
)
def test_a_parent_cgroup_s_limit_counts(tmp_path, line, folder, names, unlimited):
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{line}\n")
    limit, usage, droppable = names
    for group, most in ("pod", 1000), ("pod/engine", unlimited):
        (path := tmp_path / folder / group).mkdir(parents=True)
        (path / limit).write_text(f"{most}\n")
        (path / usage).write_text("700\n")
        (path / "memory.stat").write_text(f"anon 650\n{droppable} 50\n")
    assert min(headroom.cgroup_free_bytes(tmp_path / "cgroup", tmp_path)) == 350


def measure_under_a_limit():
    limit = headroom._process_bytes()["VmData"] + 300 * MIB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    probe = headroom.probe_for(torch.device("cpu"))
    probe.reset_peak()
    bytes(b"x" * (100 * MIB))
    return probe.free_bytes() / MIB, probe.peak_bytes() / MIB


def test_a_cpu_s_headroom_is_its_rlimit_and_its_peak_is_the_kernel_s():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(measure_under_a_limit) == pytest.approx((300, 100), abs=5)

"""Free memory and peak use of a device. Needs no vLLM."""

import logging
import os
import resource
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import psutil
import pynvml
import torch

logger = logging.getLogger("vllm.admission")

# Limit, usage, and the page cache in memory.stat that the kernel would drop first.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


class Probe(Protocol):
    """None of these waits for the device."""

    def free_bytes(self) -> int: ...

    def reset_peak(self) -> None: ...

    def peak_bytes(self) -> int:
        """The most that was in use since `reset_peak`, above what was in use then."""


def probe_for(device: torch.device) -> Probe:
    if device.type == "cuda":
        return CudaProbe(device)
    if device.type == "cpu":
        return HostProbe()
    raise ValueError(f"vllm-admission cannot measure headroom on {device.type!r}")


class CudaProbe:
    """Build it once CUDA graphs are captured and the KV cache is sized."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver_free_bytes = _driver_reading(device)
        self._total_bytes = torch.cuda.mem_get_info(device)[1]
        torch.cuda.empty_cache()
        # What an emptied cache keeps is graph pools and holes, of no use to scoring.
        reserved, allocated = self._allocator_bytes()
        self._stranded_bytes = reserved - allocated
        self._allocated_at_reset = allocated

    def free_bytes(self) -> int:
        reserved, allocated = self._allocator_bytes()
        # vLLM's extensible KV cache caps the allocator through this fraction.
        fraction = torch.cuda.get_per_process_memory_fraction(self._device)
        limit = int(fraction * self._total_bytes)
        growth = max(min(self._driver_free_bytes(), limit - reserved), 0)
        return growth + max(reserved - allocated - self._stranded_bytes, 0)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)
        self._allocated_at_reset = torch.cuda.memory_allocated(self._device)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) - self._allocated_at_reset

    def _allocator_bytes(self) -> tuple[int, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        return (
            stats["reserved_bytes"]["all"]["current"],
            stats["allocated_bytes"]["all"]["current"],
        )


def nvml_uuid(index: int, device_uuid: object) -> str:
    """NVML's name for CUDA device `index`.

    NVML numbers cards in its own order and ignores CUDA_VISIBLE_DEVICES, so an
    index would read another card.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if index < len(visible) and (name := visible[index].strip()).startswith("MIG-"):
        return name
    return f"GPU-{uuid.UUID(str(device_uuid))}"


def _driver_reading(device: torch.device) -> Callable[[], int]:
    index = torch.cuda.current_device() if device.index is None else device.index
    name = nvml_uuid(index, torch.cuda.get_device_properties(index).uuid)
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        total_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        # A total far above CUDA's is the whole card, of which we have a MIG slice.
        if total_bytes < 1.25 * torch.cuda.mem_get_info(device)[1]:
            return lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).free
    except pynvml.NVMLError as error:
        # ROCm, unified memory, or a container that may not query its MIG slice.
        logger.info("vllm-admission: NVML cannot read %s (%s)", name, error)
    return lambda: torch.cuda.mem_get_info(device)[0]


class HostProbe:
    def __init__(self) -> None:
        self._at_reset = _process_bytes()

    def free_bytes(self) -> int:
        return free_host_bytes()

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # lowers VmHWM to VmRSS
        self._at_reset = _process_bytes()

    def peak_bytes(self) -> int:
        now = _process_bytes()
        # Library code that was paged in is resident too, but was not allocated.
        mapped = now["RssFile"] + now["RssShmem"]
        return max(now["VmHWM"] - mapped - self._at_reset["RssAnon"], 0)


def free_host_bytes() -> int:
    """What this process may still allocate: the tightest of all its limits."""
    room = [psutil.virtual_memory().available, *cgroup_free_bytes()]
    for kind, used in (
        (resource.RLIMIT_DATA, "VmData"),
        (resource.RLIMIT_AS, "VmSize"),
    ):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            room.append(limit - _process_bytes()[used])
    return max(min(room), 0)


def cgroup_free_bytes(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The room under each memory limit of this process's cgroup and its ancestors."""
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, droppable = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for folder in (mount / controllers / g for g in (group, *group.parents)):
            if not (folder / limit_file).exists():
                continue
            limit = (folder / limit_file).read_text().strip()
            if limit != "max":
                words = (folder / "memory.stat").read_text().split()
                cached = int(words[words.index(droppable) + 1])
                yield int(limit) - int((folder / usage_file).read_text()) + cached


def _process_bytes() -> dict[str, int]:
    lines = (
        line.split() for line in Path("/proc/self/status").read_text().splitlines()
    )
    return {words[0][:-1]: int(words[1]) << 10 for words in lines if words[-1] == "kB"}

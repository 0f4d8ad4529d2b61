"""A fake GPU: a driver, and torch's caching allocator on top of it.

It follows c10/cuda/CUDACachingAllocator.cpp with default settings and one stream:
two pools, best fit, splitting and merging, a cap, and an emptied cache as the last
resort. Tensors are freed as real ones are, when the last reference goes.
"""

import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import torch

MIB = 1 << 20
CARD = "01234567-89ab-cdef-0123-456789abcdef"
DEVICE = torch.device("cuda", 0)


def round_up(size, step):
    return -(-size // step) * step


@dataclass(eq=False)
class Block:
    size: int
    is_live: bool = False


@dataclass(eq=False)
class Segment:
    blocks: list
    is_small: bool
    pool_id: tuple

    @property
    def size(self):
        return sum(block.size for block in self.blocks)


class Tensor:
    def __init__(self, nbytes):
        self.nbytes = nbytes

    def to(self, device, non_blocking):
        assert (device, non_blocking) == ("cpu", True)
        return Tensor(self.nbytes)


class Gpu:
    def __init__(self, total_mib):
        self.total = total_mib * MIB
        self.neighbour = 0
        self.fraction = 1.0
        self.segments = []
        self.peak = 0
        self.is_integrated = False
        # NVML's devices by name: None for this one, or (total, free) in MiB.
        self.nvml = {f"GPU-{CARD}": None}

    @property
    def reserved(self):
        return sum(segment.size for segment in self.segments)

    @property
    def allocated(self):
        return sum(b.size for s in self.segments for b in s.blocks if b.is_live)

    @property
    def free(self):
        return self.total - self.neighbour - self.reserved

    def neighbour_takes_all(self):
        self.neighbour += self.free

    def allocate_outside_torch(self, size):
        if size > self.free:
            raise RuntimeError("Triton Error [CUDA]: out of memory")
        self.neighbour += size

    def empty(self, nbytes, pool_id=(0, 0)):
        size = round_up(nbytes, 512)
        is_small = size <= MIB
        fits = [
            (segment, block)
            for segment in self.segments
            if (segment.is_small, segment.pool_id) == (is_small, pool_id)
            for block in segment.blocks
            if not block.is_live and block.size >= size
        ]
        if fits:
            segment, block = min(fits, key=lambda fit: fit[1].size)
        else:
            segment = self._new_segment(size, is_small, pool_id)
            (block,) = segment.blocks
        rest = block.size - size
        if rest >= 512 if is_small else rest > MIB:
            block.size = size
            segment.blocks.insert(segment.blocks.index(block) + 1, Block(rest))
        block.is_live = True
        self.peak = max(self.peak, self.allocated)
        tensor = Tensor(nbytes)
        weakref.finalize(tensor, self._free, segment, block)
        return tensor

    def empty_cache(self):
        self.segments = [
            segment
            for segment in self.segments
            if segment.pool_id != (0, 0) or any(b.is_live for b in segment.blocks)
        ]

    def reset_peak(self):
        self.peak = self.allocated

    def _new_segment(self, size, is_small, pool_id):
        if is_small:
            size = 2 * MIB
        else:
            size = 20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB)
        if size > self._room():
            self.empty_cache()
        if size > self._room():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.segments.append(Segment([Block(size)], is_small, pool_id))
        return self.segments[-1]

    def _room(self):
        return min(self.free, int(self.fraction * self.total) - self.reserved)

    def _free(self, segment, block):
        block.is_live = False
        merged = []
        for each in segment.blocks:
            if merged and not (each.is_live or merged[-1].is_live):
                merged[-1].size += each.size
            else:
                merged.append(each)
        segment.blocks = merged

    def _stats(self, _):
        return {
            "reserved_bytes": {"all": {"current": self.reserved}},
            "allocated_bytes": {"all": {"current": self.allocated, "peak": self.peak}},
        }

    def _snapshot(self):
        states = "inactive", "active_allocated"
        return [
            {
                "device": 0,
                "segment_pool_id": segment.pool_id,
                "segment_type": "small" if segment.is_small else "large",
                "blocks": [
                    {"size": block.size, "state": states[block.is_live]}
                    for block in segment.blocks
                ],
            }
            for segment in self.segments
        ]

    def _nvml_handle(self, name):
        if name not in self.nvml:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return name

    def _nvml_memory(self, name):
        if (sizes := self.nvml[self._nvml_handle(name)]) is None:
            return SimpleNamespace(total=self.total, free=self.free)
        return SimpleNamespace(total=sizes[0] * MIB, free=sizes[1] * MIB)

    def install(self, monkeypatch):
        def properties(_):
            return SimpleNamespace(uuid=CARD, is_integrated=self.is_integrated)

        def empty(*args, real_empty=torch.empty, **options):
            if options.get("device") != DEVICE:
                return real_empty(*args, **options)
            return self.empty(args[0] * options["dtype"].itemsize)

        for owner, name, fake in [
            (torch, "empty", empty),
            (torch.cuda, "empty_cache", self.empty_cache),
            (torch.cuda, "get_allocator_backend", lambda: "native"),
            (torch.cuda, "get_device_properties", properties),
            (torch.cuda, "get_per_process_memory_fraction", lambda _: self.fraction),
            (torch.cuda, "mem_get_info", lambda _: (self.free, self.total)),
            (torch.cuda, "memory_snapshot", self._snapshot),
            (torch.cuda, "memory_stats_as_nested_dict", self._stats),
            (torch.cuda, "reset_peak_memory_stats", lambda _: self.reset_peak()),
            (pynvml, "nvmlInit", lambda: None),
            (pynvml, "nvmlDeviceGetHandleByUUID", self._nvml_handle),
            (pynvml, "nvmlDeviceGetMemoryInfo", self._nvml_memory),
        ]:
            monkeypatch.setattr(owner, name, fake)
        return self

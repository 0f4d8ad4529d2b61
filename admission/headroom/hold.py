"""Keeps free memory in torch's cache, where no other process can take it.

A tensor that is allocated and dropped leaves its segment with the caching
allocator, which serves the forward pass, the sampler and the scorer from it in turn.
"""

from contextlib import suppress
from typing import Protocol

import torch

from admission.headroom.cuda import CudaProbe

MIB = 1 << 20
# Tensors of up to 1 MiB have a pool of their own. If it cannot grow, torch gives its
# whole cache back to the driver, so it needs some memory held too.
SMALL_POOL_BYTES = 16 * MIB
# From this size on, a tensor gets a segment of its own size, in steps of 2 MiB.
_LEAST_SEGMENT_BYTES = 10 * MIB
_SEGMENT_STEP_BYTES = 2 * MIB
# Left for cuBLAS, NCCL and kernels' code when there is less free than we would hold.
_NON_TORCH_BYTES = 32 * MIB


class Hold(Protocol):
    def set_aside(self, num_bytes: int) -> None:
        """Occupy memory until `take`, so that the KV cache is sized without it."""

    def take(self, num_bytes: int) -> int:
        """Hold this much from now on, or what is free. Returns what is held."""

    def restore(self) -> None:
        """Hold again what an emptied cache has lost, as far as it is still free."""

    def lend(self) -> None:
        """Give the memory to the driver until the next `restore`."""

    def release(self) -> None:
        """Give the memory to the driver until the next `take`."""


class CudaHold:
    """Use it on the model's stream: each stream has a cache of its own."""

    def __init__(self, probe: CudaProbe) -> None:
        self._probe = probe
        self._placeholder: torch.Tensor | None = None
        self._held_bytes = 0
        # If torch has less than this from the driver, its cache has been emptied.
        self._reserved_bytes = 0

    def set_aside(self, num_bytes: int) -> None:
        self._placeholder = self._allocate(num_bytes + SMALL_POOL_BYTES)

    def take(self, num_bytes: int) -> int:
        probe, self._placeholder = self._probe, None
        probe.survey()
        # vLLM may have left its sampler's buffers cached. One segment replaces them,
        # since it can serve tensors of any size, and is never smaller than they were.
        cached_bytes = probe.cached_bytes(probe.usage())
        torch.cuda.empty_cache()
        wanted = max(num_bytes + SMALL_POOL_BYTES, cached_bytes)
        wanted += -wanted % _SEGMENT_STEP_BYTES
        if wanted > (room := probe.growth_bytes(probe.usage())):
            wanted = max(room - _NON_TORCH_BYTES, min(cached_bytes, room))
        self._grow(wanted)
        usage = probe.usage()
        self._held_bytes = probe.cached_bytes(usage)
        self._reserved_bytes = usage.reserved_bytes
        return self._held_bytes

    def restore(self) -> None:
        probe = self._probe
        usage = probe.usage()
        if (lost_bytes := self._reserved_bytes - usage.reserved_bytes) <= 0:
            return
        if (room := probe.growth_bytes(usage)) < _SEGMENT_STEP_BYTES:
            return
        probe.survey()
        # A trainer in this process may have freed tensors of its own, not ours.
        missing_bytes = self._held_bytes + SMALL_POOL_BYTES - probe.cached_bytes(usage)
        self._grow(min(lost_bytes, missing_bytes, room))
        if min(lost_bytes, missing_bytes) <= room:
            self._reserved_bytes = probe.usage().reserved_bytes

    def lend(self) -> None:
        torch.cuda.empty_cache()

    def release(self) -> None:
        self._held_bytes = self._reserved_bytes = 0
        torch.cuda.empty_cache()

    def _grow(self, num_bytes: int) -> None:
        """Have torch take this much more from the driver."""
        goal = self._probe.usage().reserved_bytes + num_bytes
        # All stay alive to the end, or each would be served from the one before.
        tensors = []
        with suppress(torch.OutOfMemoryError):  # another process was quicker
            small_bytes = min(SMALL_POOL_BYTES, num_bytes)
            for _ in range(small_bytes // _SEGMENT_STEP_BYTES * 2):
                tensors.append(self._allocate(MIB))
            while (short := goal - self._probe.usage().reserved_bytes) >= (
                _LEAST_SEGMENT_BYTES
            ):
                tensors.append(self._allocate(short - short % _SEGMENT_STEP_BYTES))
        tensors.clear()
        self._probe.survey()

    def _allocate(self, num_bytes: int) -> torch.Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, device=self._probe.device)

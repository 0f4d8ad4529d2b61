"""Keeps free memory in torch's cache, where no other process can take it.

A tensor that is allocated and dropped leaves its segment with the caching
allocator, which serves the forward pass, the sampler and the scorer from it in turn.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

import torch

from admission.headroom.cuda import CudaProbe, Pool

MIB = 1 << 20
# Tensors of up to 1 MiB have a pool of their own. If it cannot grow, torch gives its
# whole cache back to the driver, so it needs some memory held too.
SMALL_POOL_BYTES = 16 * MIB
# Held on a stream that nothing uses, so that it can be given up even in mid-step,
# when the hidden states pin the rest. Torch itself does so before it gives up.
SPARE_BYTES = 64 * MIB
# From this size on, a tensor gets a segment of its own size, in steps of 2 MiB.
_LEAST_SEGMENT_BYTES = 10 * MIB
_SEGMENT_STEP_BYTES = 2 * MIB
# Left for cuBLAS, NCCL and kernels' code when there is less free than we would hold.
_NON_TORCH_BYTES = 32 * MIB


class Hold(Protocol):
    def set_aside(self, num_bytes: int) -> None:
        """Occupy memory until `take`, so that the KV cache is sized without it."""

    def learning(self) -> AbstractContextManager[None]:
        """Around a step before `take`, to learn where else it needs memory."""

    def take(self, num_bytes: int) -> int:
        """Hold this much from now on, or what is free. Returns what is held."""

    def restore(self) -> None:
        """Hold again what an emptied cache has lost, as far as it is still free."""

    def lend(self) -> None:
        """Give the memory to the driver until the next `restore`."""

    def release(self) -> None:
        """Give the memory to the driver until the next `take`."""


class CudaHold:
    """The model's stream gets `take`'s bytes, and others what they were seen to use."""

    def __init__(self, probe: CudaProbe) -> None:
        self._probe = probe
        self._placeholder: torch.Tensor | None = None
        self._spare_stream = torch.cuda.Stream(probe.device)
        # The unused bytes that each pool should have between steps, in order of need.
        self._wanted = {
            probe.main_pool._replace(is_small=True): SMALL_POOL_BYTES,
            Pool(self._spare_stream.cuda_stream, False): SPARE_BYTES,
        }
        # If torch has less than this from the driver, its cache has been emptied.
        self._reserved_bytes = 0

    def set_aside(self, num_bytes: int) -> None:
        self._placeholder = self._allocate(num_bytes + SMALL_POOL_BYTES + SPARE_BYTES)

    @contextmanager
    def learning(self) -> Iterator[None]:
        before = self._probe.cached_by_pool()
        yield
        for pool, num_bytes in self._probe.cached_by_pool().items():
            # Only by growth: the stream that captured CUDA graphs has a cache too.
            if pool.stream != self._probe.main_pool.stream and num_bytes > before[pool]:
                self._wanted[pool] = max(self._wanted.get(pool, 0), num_bytes)

    def take(self, num_bytes: int) -> int:
        probe, main, self._placeholder = self._probe, self._probe.main_pool, None
        before = probe.cached_by_pool()
        torch.cuda.empty_cache()
        cached = probe.cached_by_pool()
        # vLLM may have left its sampler's buffers cached. One segment replaces them,
        # since it can serve tensors of any size, and is never smaller than they were.
        freed_bytes = before[main] - cached[main]
        # Gaps between the weights come on top. After sleep, any further gaps are in
        # what was held before, and count as held.
        self._wanted.setdefault(main, cached[main] + max(num_bytes, freed_bytes))
        room = probe.growth_bytes(probe.usage())
        self._fill(cached, max(room - _NON_TORCH_BYTES, min(freed_bytes, room)))
        usage = probe.usage()
        self._reserved_bytes = usage.reserved_bytes
        return probe.cached_bytes(usage)

    def restore(self) -> None:
        probe = self._probe
        usage = probe.usage()
        if (lost_bytes := self._reserved_bytes - usage.reserved_bytes) <= 0:
            return
        if (room := probe.growth_bytes(usage)) < _SEGMENT_STEP_BYTES:
            return
        # A trainer in this process may have freed tensors of its own, not ours.
        is_full = self._fill(probe.cached_by_pool(), min(lost_bytes, room))
        if is_full or lost_bytes <= room:
            self._reserved_bytes = probe.usage().reserved_bytes

    def lend(self) -> None:
        torch.cuda.empty_cache()

    def release(self) -> None:
        self._reserved_bytes = 0
        torch.cuda.empty_cache()

    def _fill(self, cached: Counter[Pool], room: int) -> bool:
        """Give each pool what it lacks, out of `room`. False if that was too little."""
        is_full = True
        for pool, wanted in self._wanted.items():
            missing = max(wanted - cached[pool], 0)
            missing += -missing % _SEGMENT_STEP_BYTES
            is_full &= missing <= room
            self._grow(pool, min(missing, room))
            room = max(room - missing, 0)
        self._probe.survey()
        return is_full

    def _grow(self, pool: Pool, num_bytes: int) -> None:
        """Have torch take this much more from the driver."""
        probe = self._probe
        goal = probe.usage().reserved_bytes + num_bytes
        least = _SEGMENT_STEP_BYTES if pool.is_small else _LEAST_SEGMENT_BYTES
        stream = torch.cuda.get_stream_from_external(pool.stream, probe.device)
        # All stay alive to the end, or each would be served from the one before.
        tensors = []
        # It fails if another process was quicker.
        with suppress(torch.OutOfMemoryError), torch.cuda.stream(stream):
            while (short := goal - probe.usage().reserved_bytes) >= least:
                size = MIB if pool.is_small else short - short % _SEGMENT_STEP_BYTES
                tensors.append(self._allocate(size))

    def _allocate(self, num_bytes: int) -> torch.Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, device=self._probe.device)

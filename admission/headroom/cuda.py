"""What torch can still allocate on a GPU. No reading waits for the device."""

from collections import Counter
from typing import Any, NamedTuple

import torch

from admission.headroom.driver import Driver

# Torch packs tensors of 1 to 10 MiB into segments of this size. A smaller gap between
# live tensors is a fragment, which no logits or activations would fit in.
_LEAST_USEFUL_GAP_BYTES = 20 << 20
_DEFAULT_POOL_ID = (0, 0)


class Usage(NamedTuple):
    """The caching allocator's statistics."""

    reserved_bytes: int  # taken from the driver
    allocated_bytes: int  # in live tensors
    peak_allocated_bytes: int


class Pool(NamedTuple):
    """A part of torch's cache. No tensor is served from another part than its own."""

    stream: int
    is_small: bool  # for tensors of up to 1 MiB


class CudaProbe:
    """Changes nothing in the allocator, except its peak if `may_reset_peak`.

    Make it on the model's stream.
    """

    def __init__(self, device: torch.device, may_reset_peak: bool = False) -> None:
        self.device = device
        self.driver = Driver(device)
        self.main_pool = Pool(torch.cuda.current_stream(device).cuda_stream, False)
        self._may_reset_peak = may_reset_peak
        self._at_reset = self.usage()
        self._at_survey: Usage | None = None
        self._stranded_bytes = 0
        self.survey()

    def usage(self) -> Usage:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        allocated = stats["allocated_bytes"]["all"]
        reserved = stats["reserved_bytes"]["all"]
        return Usage(reserved["current"], allocated["current"], allocated["peak"])

    def free_bytes(self) -> int:
        usage = self.usage()
        return self.cached_bytes(usage) + self.growth_bytes(usage)

    def cached_bytes(self, usage: Usage) -> int:
        """What torch has, and could give to a large tensor on the model's stream."""
        unused_bytes = usage.reserved_bytes - usage.allocated_bytes
        return max(unused_bytes - self._stranded_bytes, 0)

    def growth_bytes(self, usage: Usage) -> int:
        """What torch could still take from the driver."""
        # vLLM's extensible KV cache caps the allocator through this fraction.
        fraction = torch.cuda.get_per_process_memory_fraction(self.device)
        below_cap = int(fraction * self.driver.total_bytes) - usage.reserved_bytes
        return max(min(self.driver.free_bytes(), below_cap), 0)

    def survey(self) -> None:
        """Count the cached memory that is of no use. This walks every block."""
        if (usage := self.usage()) != self._at_survey and _lists_blocks():
            self._at_survey = usage
            useful_bytes = self.cached_by_pool()[self.main_pool]
            unused_bytes = usage.reserved_bytes - usage.allocated_bytes
            self._stranded_bytes = unused_bytes - useful_bytes

    def cached_by_pool(self) -> Counter[Pool]:
        """The unused bytes of each pool, without fragments and CUDA graphs' memory."""
        cached: Counter[Pool] = Counter()
        for segment in torch.cuda.memory_snapshot() if _lists_blocks() else ():
            is_private = tuple(segment["segment_pool_id"]) != _DEFAULT_POOL_ID
            if segment["device"] == (self.device.index or 0) and not is_private:
                pool = Pool(segment["stream"], segment["segment_type"] == "small")
                cached[pool] += _useful_bytes(segment, pool)
        return cached

    def reset_peak(self) -> None:
        if self._may_reset_peak:
            torch.cuda.reset_peak_memory_stats(self.device)
        self._at_reset = self.usage()

    def peak_bytes(self) -> int | None:
        """The most in use since `reset_peak`, above the use then; None if unknown."""
        peak = self.usage().peak_allocated_bytes
        if not self._may_reset_peak and peak <= self._at_reset.peak_allocated_bytes:
            return None  # hidden by an earlier, higher peak
        return peak - self._at_reset.allocated_bytes


def _lists_blocks() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def _useful_bytes(segment: dict[str, Any], pool: Pool) -> int:
    blocks = segment["blocks"]
    gaps = [block["size"] for block in blocks if block["state"] == "inactive"]
    # Torch can trade an empty segment with the driver for any size.
    if pool.is_small or len(gaps) == len(blocks):
        return sum(gaps)
    return sum(size for size in gaps if size >= _LEAST_USEFUL_GAP_BYTES)

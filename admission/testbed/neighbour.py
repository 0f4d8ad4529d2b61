"""Another process on the worker's device, and the cache that it cannot touch.

On a GPU, a neighbour can take all but what the worker uses or has in torch's cache.
Here it lowers the worker's RLIMIT_DATA as far as that, and so takes no real memory.
The worker publishes the level of its cache as its RLIMIT_RSS, which other processes
can read and Linux ignores.
"""

import resource
from contextlib import AbstractContextManager, nullcontext

from admission.testbed.memory import data_bytes

# Python's own heap counts against the limit too, which it would not on a GPU.
HEAP_BYTES = 2 << 20


class HostHold:
    """Stands in for torch's cache. Unlike that, it survives a failed allocation."""

    def __init__(self) -> None:
        self.set_aside_bytes = 0
        self.held_bytes = 0

    def set_aside(self, num_bytes: int) -> None:
        self.set_aside_bytes = num_bytes

    def learning(self) -> AbstractContextManager[None]:
        return nullcontext()

    def take(self, num_bytes: int) -> int:
        self.held_bytes = num_bytes
        return self.publish()

    def restore(self) -> None:
        """Nothing was lost."""

    def lend(self) -> None:
        """There is one allocator, so all code can use what is held."""

    def release(self) -> None:
        self.take(0)

    def publish(self) -> int:
        """Count what is held from today's use on, and say how much of it is free."""
        limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
        if limit == resource.RLIM_INFINITY:
            return self.held_bytes
        used_bytes = data_bytes()
        level = min(used_bytes + self.held_bytes, limit)
        resource.setrlimit(resource.RLIMIT_RSS, (level, resource.RLIM_INFINITY))
        return max(level - used_bytes, 0)


class Neighbour:
    """Of a worker that has a headroom and has run a step. It may act at any moment."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._device_bytes, _ = resource.prlimit(pid, resource.RLIMIT_DATA)
        if self._device_bytes == resource.RLIM_INFINITY:
            raise ValueError(f"process {pid} is not a testbed worker with a headroom")

    def take_all(self, leave_bytes: int = 0) -> None:
        cache_level, _ = resource.prlimit(self._pid, resource.RLIMIT_RSS)
        kept_bytes = max(cache_level, data_bytes(self._pid) + HEAP_BYTES)
        self._limit(min(kept_bytes + leave_bytes, self._device_bytes))

    def give_back(self) -> None:
        self._limit(self._device_bytes)

    def _limit(self, num_bytes: int) -> None:
        limits = num_bytes, resource.RLIM_INFINITY
        resource.prlimit(self._pid, resource.RLIMIT_DATA, limits)

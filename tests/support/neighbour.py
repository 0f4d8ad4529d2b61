"""Another process on a testbed worker's device.

On a GPU, a neighbour can take all but what the worker uses or has in torch's cache.
Here it lowers the worker's RLIMIT_DATA as far as that, and so takes no real memory.
"""

import resource

from admission.testbed.memory import data_bytes

# Python's own heap counts against the limit too, which it would not on a GPU.
HEAP_BYTES = 2 << 20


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

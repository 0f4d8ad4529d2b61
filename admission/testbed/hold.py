"""The memory that a worker holds, which a neighbour cannot touch.

The tests' neighbour lowers the worker's RLIMIT_DATA. The worker publishes how far it
may as its RLIMIT_RSS, which other processes can read and Linux ignores.
"""

import resource
from contextlib import AbstractContextManager, nullcontext

from admission.testbed.memory import data_bytes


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

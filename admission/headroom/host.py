"""Free memory and peak use on the host."""

import functools
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Cgroup(NamedTuple):
    """The files of a cgroup that has a memory controller."""

    limit: Path
    usage: Path
    stat: Path
    # What starts the names in `stat` that count the cgroup's children too.
    stat_prefix: str

    def free_bytes(self) -> int | None:
        """The room under the limit, or None if there is no limit."""
        if (limit := self.limit.read_text().strip()) == "max":
            return None
        return int(limit) - int(self.usage.read_text()) + self._page_cache_bytes()

    def _page_cache_bytes(self) -> int:
        """The kernel drops these pages to make room, however often they were read."""
        if not self.stat.exists():  # as under gVisor
            return 0
        pattern = rf"^{self.stat_prefix}(?:in)?active_file (\d+)"
        return sum(map(int, re.findall(pattern, self.stat.read_text(), re.MULTILINE)))


class HostProbe:
    """Reads the memory of a worker whose device is the CPU."""

    def __init__(self) -> None:
        self._anonymous_at_reset: int | None = None

    def free_bytes(self) -> int:
        return free_host_bytes()

    def reset_peak(self) -> None:
        with suppress(OSError, KeyError):  # gVisor's /proc keeps no peak
            Path("/proc/self/clear_refs").write_text("5")  # lowers VmHWM to VmRSS
            self._anonymous_at_reset = _process_bytes()["RssAnon"]

    def peak_bytes(self) -> int | None:
        """The most in use since `reset_peak`, above the use then; None if unknown."""
        if self._anonymous_at_reset is None:
            return None
        now = _process_bytes()
        # Library code that was paged in is resident too, but was not allocated.
        mapped = now["RssFile"] + now["RssShmem"]
        return max(now["VmHWM"] - mapped - self._anonymous_at_reset, 0)


def free_host_bytes() -> int:
    """What this process may still allocate: the tightest of all its limits."""
    cgroup_rooms = (group.free_bytes() for group in own_cgroups())
    rooms = [psutil.virtual_memory().available, *_rlimit_rooms(), *cgroup_rooms]
    return max(min(room for room in rooms if room is not None), 0)


@functools.cache
def own_cgroups(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> list[Cgroup]:
    """This process's cgroup and its ancestors, whose limits all apply."""
    groups = []
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            limit, usage, prefix = "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
            prefix = "total_"
        else:
            continue
        own = Path(path.lstrip("/"))
        folders = (mount / controllers / name for name in (own, *own.parents))
        groups += [
            Cgroup(folder / limit, folder / usage, folder / "memory.stat", prefix)
            for folder in folders
            if (folder / limit).exists()
        ]
    return groups


def _rlimit_rooms() -> Iterator[int]:
    for kind, used in (resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize"):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - _process_bytes()[used]


def _process_bytes() -> dict[str, int]:
    status = Path("/proc/self/status").read_text()
    sizes = re.findall(r"^(\w+):\s+(\d+) kB", status, re.MULTILINE)
    return {name: int(kib) << 10 for name, kib in sizes}

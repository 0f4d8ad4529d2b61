"""A stand-in for a full device: RLIMIT_DATA, which the kernel enforces."""

import ctypes
import os
import resource
from collections.abc import Callable
from pathlib import Path

HEADROOM_VARIABLE = "ADMISSION_TESTBED_HEADROOM"
M_MMAP_THRESHOLD = -3  # from malloc.h
MMAP_THRESHOLD_BYTES = 1 << 20

_heap_plugs: list[ctypes.c_void_p] = []


def configured_headroom_bytes() -> int | None:
    if not (text := os.environ.get(HEADROOM_VARIABLE)):
        return None
    # Not at the top: every vLLM process imports this module, testbed or not.
    from admission.policy.sizes import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise ValueError(f"{HEADROOM_VARIABLE}: {error}") from None


def return_freed_tensors_to_os() -> None:
    """Fix glibc's mmap threshold, which otherwise rises until freed tensors stay."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)


def status_bytes(name: str, pid: int | str = "self") -> int:
    with open(f"/proc/{pid}/status") as status:
        line = next(line for line in status if line.startswith(f"{name}:"))
    return int(line.split()[1]) << 10


def data_bytes(pid: int | str = "self") -> int:
    """What counts against RLIMIT_DATA."""
    return status_bytes("VmData", pid)


def peak_bytes_of(work: Callable[[], object]) -> int:
    """How far this process's memory rises while the work runs."""
    Path("/proc/self/clear_refs").write_text("5")  # lowers VmHWM to VmRSS
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before


def _plug_heap() -> None:
    """Occupy the heap's large holes, where tensors would fit without counting."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    while _heap_plugs:
        libc.free(_heap_plugs.pop())
    libc.malloc_trim(0)
    before = data_bytes()
    while data_bytes() <= before:
        _heap_plugs.append(ctypes.c_void_p(libc.malloc(MMAP_THRESHOLD_BYTES)))


def limit_growth(num_bytes: int | None) -> None:
    """Let this process grow by `num_bytes` from now on, or freely if None."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    if num_bytes is not None:
        _plug_heap()
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes() + num_bytes, hard))

"""A stand-in for a full device: RLIMIT_DATA, which the kernel enforces."""

import ctypes
import os
import resource

HEADROOM_VARIABLE = "ADMISSION_TESTBED_HEADROOM"
M_MMAP_THRESHOLD = -3  # from malloc.h
MMAP_THRESHOLD_BYTES = 1 << 20

_heap_plugs: list[ctypes.c_void_p] = []


def configured_headroom_bytes() -> int | None:
    if not (text := os.environ.get(HEADROOM_VARIABLE)):
        return None
    # Not at the top: every vLLM process imports this module, testbed or not.
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        message = f"{HEADROOM_VARIABLE}={text!r} is not a size such as 200MiB"
        raise ValueError(message) from None


def return_freed_tensors_to_os() -> None:
    """Fix glibc's mmap threshold, which otherwise rises until freed tensors stay."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)


def data_bytes() -> int:
    """What counts against RLIMIT_DATA."""
    with open("/proc/self/status") as status:
        line = next(line for line in status if line.startswith("VmData"))
    return int(line.split()[1]) << 10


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

"""A stand-in for a full device: RLIMIT_DATA, which the kernel enforces."""

import ctypes
import os
import resource

HEADROOM_VARIABLE = "ADMISSION_TESTBED_HEADROOM"
M_MMAP_THRESHOLD = -3  # from malloc.h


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
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)


def data_bytes() -> int:
    """What counts against RLIMIT_DATA."""
    with open("/proc/self/status") as status:
        line = next(line for line in status if line.startswith("VmData"))
    return int(line.split()[1]) << 10


def limit_growth(num_bytes: int | None) -> None:
    """Let this process grow by `num_bytes` from now on, or freely if None."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    if num_bytes is not None:
        ctypes.CDLL(None).malloc_trim(0)
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes() + num_bytes, hard))

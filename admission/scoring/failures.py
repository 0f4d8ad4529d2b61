"""Failed allocations: telling them from other errors, and having them in time."""

import mmap

import torch

# Only the CUDA allocator has an exception type of its own.
_MESSAGES = (
    "DefaultCPUAllocator",
    "std::bad_alloc",
    # oneDNN, when it has no memory to generate a kernel in, or no scratch to run it.
    "could not create a primitive",
    "could not execute a primitive",
    "could not create a memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDA error: out of memory",
)
# oneDNN's words for an operation that it does not support.
_UNSUPPORTED = "could not create a primitive descriptor"


def is_allocation_failure(exc: BaseException) -> bool:
    if isinstance(exc, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(exc, RuntimeError) or _UNSUPPORTED in str(exc):
        return False
    return any(message in str(exc) for message in _MESSAGES)


def hold(num_bytes: int, device: torch.device) -> object:
    """Take memory until the result is dropped."""
    if device.type != "cpu":
        return torch.empty(num_bytes, dtype=torch.uint8, device=device)
    # Not through malloc, whose spare memory is no use to code that maps its own.
    try:
        return mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{num_bytes} bytes are not free") from error


def check_room(num_bytes: int, device: torch.device) -> None:
    """Fail now if `num_bytes` are not free, ahead of code that cannot fail cleanly."""
    if num_bytes:
        hold(num_bytes, device)

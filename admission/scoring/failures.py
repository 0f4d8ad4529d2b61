"""Tells a failed allocation, which a smaller chunk may cure, from any other error."""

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

"""Failed allocations: telling them from other errors, and having them in time."""

import mmap
import re

import torch

# Only torch's CUDA allocator has an exception type of its own.
_ALLOCATION_FAILED = re.compile(
    "|".join(
        [
            # CUDA's own words, as torch, Triton and FlashInfer pass them on.
            "out of memory",
            "CUBLAS_STATUS_ALLOC_FAILED",
            # vLLM's kernels allocate through torch's stable ABI, which drops the cause.
            r"(aten::(new_)?(empty|zeros)|aoti_torch_empty).*API call failed",
            "DefaultCPUAllocator",
            "std::bad_alloc",
            # oneDNN, with no memory to generate a kernel in or no scratch to run it.
            # "A primitive descriptor" means an operation that it does not support.
            "could not (create|execute) a (memory|primitive(?! descriptor))",
        ]
    )
)


def is_allocation_failure(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(
        _ALLOCATION_FAILED.search(str(error))
    )


def check_room(num_bytes: int, device: torch.device) -> None:
    """Fail now if `num_bytes` are not free, ahead of code that cannot fail cleanly."""
    if not num_bytes:
        return
    if device.type != "cpu":
        torch.empty(num_bytes, dtype=torch.uint8, device=device)
        return
    # Not through malloc, whose spare memory is no use to code that maps its own.
    try:
        mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE).close()
    except OSError as error:
        raise MemoryError(f"{num_bytes} bytes are not free") from error

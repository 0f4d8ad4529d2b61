"""The phantom's card as this process's own allocator sees it, cut down to size."""

import ctypes
import gc

import torch

from tests import phantom

MIB = 1 << 20
DEVICE = torch.device("cuda", 0)


def empty(num_bytes):
    return torch.empty(num_bytes, dtype=torch.uint8, device=DEVICE)


class Card:
    def __init__(self, free_mib):
        self._driver, self._taken = ctypes.CDLL(phantom.LIBRARY), []
        self._clear()
        self._reserved_before = torch.cuda.memory_reserved()
        self.allocate_outside_torch(self.free - free_mib * MIB)

    @property
    def free(self):
        return torch.cuda.mem_get_info()[0]

    @property
    def reserved(self):
        return torch.cuda.memory_reserved() - self._reserved_before

    def neighbour_takes_all(self):
        self.allocate_outside_torch(self.free)

    def allocate_outside_torch(self, size):
        address = ctypes.c_void_p()
        if self._driver.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)):
            self._driver.cudaGetLastError()
            raise RuntimeError("Triton Error [CUDA]: out of memory")
        self._taken.append(address)

    def neighbour_leaves(self):
        while self._taken:
            self._driver.cudaFree(self._taken.pop())

    def close(self):
        self.neighbour_leaves()
        torch.cuda.set_per_process_memory_fraction(1.0)
        self._clear()

    def _clear(self):
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

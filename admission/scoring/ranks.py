"""Tensor-parallel ranks, and how they fail together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from admission.scoring.failures import is_allocation_failure

_BROKEN, _OUT_OF_MEMORY, _DONE = range(3)


class Ranks(Protocol):
    @property
    def size(self) -> int: ...

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks. It may overwrite `tensor`."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, concatenated on dimension 0."""

    def least(self, value: int) -> int:
        """The minimum over ranks, exchanged without touching the device."""


class OneRank:
    size = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor

    def least(self, value: int) -> int:
        return value


ONE_RANK = OneRank()


@contextmanager
def together(ranks: Ranks) -> Iterator[None]:
    """Raise on every rank if the block raised on any, so that none waits for it."""
    if ranks.size == 1:
        yield
        return
    try:
        yield
    except Exception as error:
        ranks.least(_OUT_OF_MEMORY if is_allocation_failure(error) else _BROKEN)
        raise
    worst = ranks.least(_DONE)
    if worst == _OUT_OF_MEMORY:
        raise MemoryError("another tensor-parallel rank ran out of memory in scoring")
    if worst == _BROKEN:
        raise RuntimeError("scoring failed on another tensor-parallel rank")


def check_room(num_bytes: int, device: torch.device) -> None:
    """Fail now if the next collective could not allocate: inside it is too late."""
    torch.empty(num_bytes, dtype=torch.uint8, device=device)

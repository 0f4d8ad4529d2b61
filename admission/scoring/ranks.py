"""Tensor-parallel ranks, and how they fail together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from torch import Tensor

from admission.scoring.failures import is_allocation_failure

_BROKEN, _OUT_OF_MEMORY, _WELL = range(3)


class Ranks(Protocol):
    @property
    def size(self) -> int: ...

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks. It may overwrite `tensor`."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, concatenated on dimension 0."""

    def least(self, value: int) -> int:
        """The minimum over ranks, exchanged without touching the device."""

    def least_of(self, values: Sequence[int]) -> list[int]:
        """The same for several values at once."""


class OneRank:
    size = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor

    def least(self, value: int) -> int:
        return value

    def least_of(self, values: Sequence[int]) -> list[int]:
        return list(values)


ONE_RANK = OneRank()


class PeerError(RuntimeError):
    """Scoring failed on another rank."""


class PeerMemoryError(PeerError, MemoryError):
    """Another rank ran out of memory."""


@contextmanager
def together(ranks: Ranks) -> Iterator[None]:
    """Raise on every rank if the block raises on any.

    A rank that fails says so once. The others hear it at the end of the block, or
    sooner at `confirm`, which must come before each collective on the device.
    """
    try:
        yield
    except PeerError:
        raise
    except Exception as error:
        ranks.least(_OUT_OF_MEMORY if is_allocation_failure(error) else _BROKEN)
        raise
    confirm(ranks)


def confirm(ranks: Ranks) -> None:
    worst = ranks.least(_WELL)
    if worst == _OUT_OF_MEMORY:
        raise PeerMemoryError("another tensor-parallel rank ran out of memory")
    if worst == _BROKEN:
        raise PeerError("scoring failed on another tensor-parallel rank")

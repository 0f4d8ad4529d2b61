"""vLLM's tensor-parallel group, as the scorer and the stage use it."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.distributed import get_tp_group

logger = logging.getLogger("vllm.admission")


class TensorParallelRanks:
    def __init__(self) -> None:
        self.size: int = get_tp_group().world_size
        self.is_first: bool = get_tp_group().rank_in_group == 0

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return get_tp_group().all_reduce(tensor)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return get_tp_group().all_gather(tensor, dim=0)

    def least(self, value: int) -> int:
        return int(value) if self.size == 1 else -self.most(-value)[0]

    def least_of(self, values: Sequence[int]) -> list[int]:
        return [-value for value in self.most(*(-value for value in values))]

    def most(self, *values: int) -> list[int]:
        """The maximum of each value, on the CPU group: the device is not waited for."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        torch.distributed.all_reduce(
            tensor, torch.distributed.ReduceOp.MAX, get_tp_group().cpu_group
        )
        return tensor.tolist()


def run_or_exit(work: Callable[..., Any], *args: Any) -> Any:
    """For work whose failure the other ranks cannot be told of.

    vLLM would only log an exception on most ranks, and the rest would then wait
    for ever or go on with other tokens. A worker's exit ends the engine cleanly.
    """
    try:
        return work(*args)
    except Exception as error:
        logger.exception("vllm-admission: this rank has failed, and cannot tell others")
        raise SystemExit(1) from error

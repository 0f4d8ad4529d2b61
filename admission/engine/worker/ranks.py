"""vLLM's tensor-parallel group, as the scorer and the stage use it."""

import torch
from vllm.distributed import get_tp_group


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

    def most(self, *values: int) -> list[int]:
        """The maximum of each value, on the CPU group: the device is not waited for."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        torch.distributed.all_reduce(
            tensor, torch.distributed.ReduceOp.MAX, get_tp_group().cpu_group
        )
        return tensor.tolist()

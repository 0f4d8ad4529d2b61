"""The two sources of logits: a weight that we multiply, or the model's own function."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from admission.cost.reductions import matmul_code_bytes
from admission.cost.tiling import GPU_ALIGNMENT, HeadShape
from admission.scoring.failures import check_room


def shape_here(
    vocab_size: int,
    hidden_size: int,
    dtype: torch.dtype,
    device: torch.device,
    tp_size: int,
) -> HeadShape:
    """A head's shape, with what its cost depends on of this machine's CPU."""
    is_cpu_bfloat16 = device.type == "cpu" and dtype == torch.bfloat16
    return HeadShape(
        vocab_size,
        hidden_size,
        dtype.itemsize,
        tp_size,
        device.type,
        threads=torch.get_num_threads(),
        emulates_bfloat16=is_cpu_bfloat16
        and torch.cpu._is_avx512_supported()
        and not torch.cpu._is_avx512_bf16_supported(),
    )


@dataclass(frozen=True, eq=False)
class Head:
    """A matmul, a bias, a soft cap and a scale: one rank's shard, without padding."""

    weight: Tensor  # [shard size, hidden size]
    vocab_size: int  # of all shards together
    vocab_start: int = 0
    bias: Tensor | None = None  # contiguous, of the weight's type
    scale: float = 1.0
    soft_cap: float | None = None
    widens: bool = False  # float32 logits from a 16-bit weight, which needs a GPU

    @property
    def dtype(self) -> torch.dtype:
        """Of a logit."""
        return torch.float32 if self.widens else self.weight.dtype

    @property
    def token_ids(self) -> range:
        return range(self.vocab_start, self.vocab_start + self.weight.shape[0])

    @property
    def has_cap_or_scale(self) -> bool:
        return self.soft_cap is not None or self.scale != 1.0

    def shape(self, tp_size: int = 1) -> HeadShape:
        sizes = self.vocab_size, self.weight.shape[1]
        return shape_here(*sizes, self.dtype, self.weight.device, tp_size)

    def write_logits(self, hidden: Tensor, start: int, out: Tensor) -> None:
        """Fill `out` from column `start` of the shard on, before the cap and scale."""
        check_room(matmul_code_bytes(out.device.type, out.element_size()), out.device)
        width = out.shape[1]
        # cuBLAS takes seven times as long on 50,257 columns as on 50,256, so the
        # last few of an odd vocabulary go alone.
        even = width - width % GPU_ALIGNMENT
        if even in (0, width):
            self._multiply(hidden, slice(start, start + width), out)
        else:
            self._multiply(hidden, slice(start, start + even), out[:, :even])
            self._multiply(hidden, slice(start + even, start + width), out[:, even:])

    def cap_and_scale(self, logits: Tensor) -> None:
        """In place and step by step, so that each rounds as it does in vLLM."""
        if self.soft_cap is not None:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        if self.scale != 1.0:
            logits.mul_(self.scale)

    def _multiply(self, hidden: Tensor, columns: slice, out: Tensor) -> None:
        weight = self.weight[columns].T
        if self.widens:
            torch.mm(hidden, weight, out_dtype=torch.float32, out=out)
            if self.bias is not None:
                out.add_(self.bias[columns])
        elif self.bias is None:
            torch.mm(hidden, weight, out=out)
        else:
            torch.addmm(self.bias[columns], hidden, weight, out=out)


@dataclass(frozen=True, eq=False)
class ModelHead:
    """Any other head. Its function gives every rank whole rows of finished logits."""

    compute_logits: Callable[[Tensor], Tensor]
    vocab_size: int
    dtype: torch.dtype  # of its logits, as far as that is known beforehand

    has_cap_or_scale = False

    @property
    def token_ids(self) -> range:
        return range(self.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.compute_logits(hidden)
        if logits.shape[1] != self.vocab_size:
            raise ValueError(
                f"the model gave {logits.shape[1]} logits a row, not {self.vocab_size}"
            )
        return logits

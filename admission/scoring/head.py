"""A language-model head that is a matmul, a bias, a soft cap and a scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from admission.cost.scoring import matmul_code_bytes
from admission.scoring.failures import check_room


@dataclass(frozen=True, eq=False)
class Head:
    """One rank's shard, without padding. Its tensors are read afresh in each call."""

    weight: Tensor  # [shard size, hidden size]
    vocab_size: int  # of all shards together
    vocab_start: int = 0
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    def write_logits(self, hidden: Tensor, start: int, out: Tensor) -> None:
        """Fill `out` with the shard's logits from column `start` on."""
        columns = slice(start, start + out.shape[1])
        check_room(matmul_code_bytes(out.device.type, out.element_size()), out.device)
        if self.bias is None:
            torch.mm(hidden, self.weight[columns].T, out=out)
        else:
            torch.addmm(self.bias[columns], hidden, self.weight[columns].T, out=out)
        self._cap_and_scale(out)

    def target_logits(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        """Each row's logit for its target, or zero if another shard holds it."""
        if len(self.weight) == 0:
            return hidden.new_zeros(len(rows))
        columns, inside = locate(targets, self.vocab_start, len(self.weight))
        products = self.weight.index_select(0, columns).float()
        logits = products.mul_(hidden.index_select(0, rows)).sum(dim=1)
        if self.bias is not None:
            logits += self.bias[columns]
        # Round where the matmul does, or the target would win or lose every tie.
        logits = logits.to(self.weight.dtype)
        self._cap_and_scale(logits)
        return logits.where(inside, 0)

    def _cap_and_scale(self, logits: Tensor) -> None:
        if self.soft_cap is not None:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        if self.scale != 1.0:
            logits.mul_(self.scale)


def locate(token_ids: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Each id's column among `width` from `start`, and whether it is there at all.

    An id that is elsewhere gets a valid column too: picking out the others would
    make the host wait for the device.
    """
    columns = token_ids.long() - start
    inside = (columns >= 0).logical_and_(columns < width)
    return columns.clamp_(0, width - 1), inside

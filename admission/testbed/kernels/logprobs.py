"""Stock's log-softmax and ranks. Benchmarks compare with these, so speed counts."""

import numpy as np
import torch
from torch import Tensor

from admission.testbed.kernels.stand_in import Array, replaces

MAX_TILE_ROWS = 4
INFINITY_BITS = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


@replaces("sample.logprob._topk_log_softmax_kernel")
def log_softmax(output: Tensor, logits: Tensor, topk_ids: Tensor) -> None:
    # Torch gives each thread whole rows.
    tile_rows = min(torch.get_num_threads(), MAX_TILE_ROWS)
    buffer = torch.empty(tile_rows, logits.shape[1], dtype=torch.float32)
    for start in range(0, len(logits), tile_rows):
        rows = slice(start, start + tile_rows)
        tile = logits[rows]
        scores = buffer[: len(tile)]
        if tile.dtype != torch.float32:
            tile = scores.copy_(tile)
        torch.log_softmax(tile, 1, out=scores)
        torch.gather(scores, 1, topk_ids[rows], out=output[rows])


def count_at_least(row: Tensor, token_id: int) -> int:
    """NumPy counts several times faster than torch."""
    if row.dtype == torch.float32:
        values = row.numpy()
        return int(np.count_nonzero(values >= values[token_id]))
    # It has no bfloat16, so compare bit patterns: positive floats rise with
    # theirs and negative ones fall. NaNs and zero's two signs break that order.
    target, bits = float(row[token_id]), row.view(torch.int16).numpy()
    if not abs(target) > 0 or bits.max() > INFINITY_BITS[row.dtype]:
        return int(torch.count_nonzero(row >= target))
    if target > 0:
        return int(np.count_nonzero(bits >= bits[token_id]))
    bits = bits.view(np.uint16)
    return int(np.count_nonzero(bits <= bits[token_id]))


@replaces("sample.logprob._ranks_kernel")
def ranks(
    output: Array, logits: Tensor, token_ids: Tensor, vocab_size: int, block_size: int
) -> None:
    for i, token_id in enumerate(token_ids.tolist()):
        output[i] = count_at_least(logits[i], token_id)
    # The kernel pads its last block with -inf, and counts that too.
    is_masked = logits[torch.arange(len(logits)), token_ids] == -torch.inf
    output[is_masked.numpy()] += -vocab_size % block_size

"""Joins what each rank found in its shard of the vocabulary."""

import torch
from torch import Tensor

from admission.cost.scoring import HeadShape, exchange_row_bytes, tile_bytes
from admission.scoring.failures import check_room
from admission.scoring.ranks import Ranks, confirm
from admission.scoring.scorer import Task


def merge_shards(task: Task, shape: HeadShape, ranks: Ranks) -> None:
    """Turn the task's results for one shard into those for all, in place."""
    width = task.logits.shape[1] if task.top_ids is None else task.top_k
    # As many rows at a time as fit in the memory that the scan has given back.
    step = max(
        1, tile_bytes(shape, task.chunk_rows) // exchange_row_bytes(shape, width)
    )
    for rows in task.chunks(step):
        _exchange(task, rows, ranks)


def _exchange(task: Task, rows: slice, ranks: Ranks) -> None:
    peak, total, rank = (part[rows, None] for part in task.sums)
    if task.top_ids is None:
        parts = [peak, total, task.logits[rows]]
    else:
        parts = [peak, total, task.logits[rows, 1:], task.top_ids[rows], rank]
    # Floats travel as their bits, so that one collective carries everything.
    sent = torch.cat([part.view(torch.int32) for part in parts], dim=1)
    # A backend may gather into a buffer of its own first.
    check_room(2 * ranks.size * sent.nbytes, sent.device)
    confirm(ranks)
    received = ranks.all_gather(sent).view(ranks.size, *sent.shape)
    pieces = received.split([part.shape[1] for part in parts], dim=2)
    peaks, totals, logits = (piece.view(torch.float32) for piece in pieces[:3])
    peak.copy_(peaks.amax(dim=0))
    total.copy_((totals * (peaks - peak).exp()).sum(dim=0))
    if task.top_ids is None:
        task.logits[rows] = logits.sum(dim=0)
    else:
        task.logits[rows, 1:], task.top_ids[rows] = _best(logits, pieces[3])
        rank.copy_(pieces[4].sum(dim=0))


def _best(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The top k of [ranks, rows, k] candidates, where an id of -1 is an empty place."""
    top_k = logits.shape[2]
    logits, ids = (part.transpose(0, 1).flatten(1) for part in (logits, ids))
    # A real token at -inf must still beat an empty place.
    keys = logits.clamp_min(torch.finfo(logits.dtype).min)
    places = keys.masked_fill_(ids < 0, -torch.inf).topk(top_k).indices
    return logits.gather(1, places), ids.gather(1, places)

"""Joins what each rank found in its shard of the vocabulary."""

import torch
from torch import Tensor

from admission.cost.reductions import exchange_row_bytes
from admission.cost.tiling import HeadShape, Tile
from admission.scoring.failures import check_room
from admission.scoring.query import Findings, Query
from admission.scoring.ranks import Ranks, confirm
from admission.scoring.torch_kernel import lowered


def merge_shards(
    findings: Findings, query: Query, shape: HeadShape, tile: Tile, ranks: Ranks
) -> None:
    """Turn one shard's findings into those of the whole vocabulary, in place."""
    num_given = 0 if query.given_ids is None else query.given_ids.shape[1]
    # As many rows at a time as fit in the memory that the tile has given back.
    row_bytes = exchange_row_bytes(shape, query.top_k, num_given)
    step = max(1, tile.size * shape.itemsize // row_bytes)
    rates = query.rates()
    for rows in query.chunks(step):
        _merge(findings, rows, rates, ranks)


def _merge(findings: Findings, rows: slice, rates: Tensor, ranks: Ranks) -> None:
    logits, top_ids = findings.logits[rows], findings.token_ids[rows, 1:]
    given = (
        logits[:, :0] if findings.given_logits is None else findings.given_logits[rows]
    )
    own = [
        findings.sums[rows],
        logits,
        top_ids,
        given,
        findings.ranks[rows, None].int(),
    ]
    all_sums, all_logits, all_ids, all_given, all_ranks = _gather(own, ranks)

    peaks, totals, moments = all_sums.unbind(dim=2)
    peak = peaks.amax(dim=0)
    totals, moments = lowered(totals, moments, (peaks - peak) * rates[rows])
    findings.sums[rows] = torch.stack((peak, totals.sum(dim=0), moments.sum(dim=0)), 1)
    findings.ranks[rows, None] = all_ranks.sum(dim=0)
    # A rank that lacks one of these logits has -inf in its place.
    logits[:, 0] = all_logits[:, :, 0].amax(dim=0)
    if given.shape[1]:
        given.copy_(all_given.amax(dim=0))
    if top_ids.shape[1]:
        logits[:, 1:], top_ids[:] = _best(all_logits[:, :, 1:], all_ids)


def _gather(parts: list[Tensor], ranks: Ranks) -> list[Tensor]:
    """Each [rows, n] part of 32-bit numbers, from all ranks, as [ranks, rows, n]."""
    # Floats travel as their bits, so that one collective carries everything.
    sent = torch.cat([part.view(torch.int32) for part in parts], dim=1)
    # A backend may gather into a buffer of its own first.
    check_room(2 * ranks.size * sent.nbytes, sent.device)
    confirm(ranks)
    received = ranks.all_gather(sent).view(ranks.size, *sent.shape)
    pieces = received.split([part.shape[1] for part in parts], dim=2)
    return [piece.view(part.dtype) for piece, part in zip(pieces, parts, strict=True)]


def _best(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The top k of [ranks, rows, k] candidates, where an id of -1 is an empty place."""
    top_k = logits.shape[2]
    logits, ids = (part.transpose(0, 1).flatten(1) for part in (logits, ids))
    # A real token at -inf must still beat an empty place.
    keys = logits.clamp_min(torch.finfo(logits.dtype).min)
    places = keys.masked_fill_(ids < 0, -torch.inf).topk(top_k).indices
    return logits.gather(1, places), ids.gather(1, places)

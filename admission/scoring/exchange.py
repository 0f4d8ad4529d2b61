"""Joins what each rank found in its shard of the vocabulary."""

import torch
from torch import Tensor

from admission.scoring.query import Findings
from admission.scoring.ranks import Ranks
from admission.scoring.torch_kernel import lowered


def gather(findings: Findings, rows: slice, ranks: Ranks) -> list[Tensor]:
    """All ranks' findings for these rows, as [ranks, rows, n] parts for `merge`."""
    logits, given = findings.logits[rows], findings.given_logits
    parts = [
        findings.sums[rows],
        logits,
        findings.token_ids[rows, 1:],
        logits[:, :0] if given is None else given[rows],
        findings.ranks[rows, None].int(),
    ]
    # Floats travel as their bits, so that one collective carries everything.
    sent = torch.cat([part.view(torch.int32) for part in parts], dim=1)
    received = ranks.all_gather(sent).view(ranks.size, *sent.shape)
    pieces = received.split([part.shape[1] for part in parts], dim=2)
    return [piece.view(part.dtype) for piece, part in zip(pieces, parts, strict=True)]


def merge(findings: Findings, rows: slice, rates: Tensor, parts: list[Tensor]) -> None:
    """Turn one shard's findings into those of the whole vocabulary, in place."""
    all_sums, all_logits, all_ids, all_given, all_ranks = parts
    logits, top_ids = findings.logits[rows], findings.token_ids[rows, 1:]
    peaks, totals, moments = all_sums.unbind(dim=2)
    peak = peaks.amax(dim=0)
    totals, moments = lowered(totals, moments, (peaks - peak) * rates)
    findings.sums[rows] = torch.stack((peak, totals.sum(dim=0), moments.sum(dim=0)), 1)
    findings.ranks[rows, None] = all_ranks.sum(dim=0)
    # A rank that lacks one of these logits has -inf in its place.
    logits[:, 0] = all_logits[:, :, 0].amax(dim=0)
    if findings.given_logits is not None and all_given.shape[2]:
        findings.given_logits[rows] = all_given.amax(dim=0)
    if top_ids.shape[1]:
        logits[:, 1:], top_ids[:] = _best(all_logits[:, :, 1:], all_ids)


def _best(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The top k of [ranks, rows, k] candidates, where an id of -1 is an empty place."""
    top_k = logits.shape[2]
    logits, ids = (part.transpose(0, 1).flatten(1) for part in (logits, ids))
    # A real token at -inf must still beat an empty place.
    keys = logits.clamp_min(torch.finfo(logits.dtype).min)
    places = keys.masked_fill_(ids < 0, -torch.inf).topk(top_k).indices
    return logits.gather(1, places), ids.gather(1, places)

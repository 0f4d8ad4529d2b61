"""The top k of whole rows."""

import torch
from torch import Tensor

from admission.cost.tiling import group_size
from admission.scoring.query import Findings


def top_k_of(values: Tensor, top_k: int, in_order: bool) -> tuple[Tensor, Tensor]:
    """`torch.topk`, searching only the k groups of columns with the largest maxima."""
    rows, width = values.shape
    size = group_size(values.device.type, width, top_k)
    if size == 1:
        return values.topk(top_k, sorted=in_order)
    # A group's columns lie far apart, so that its maximum needs no shuffles.
    groups = width // size
    grouped = values[:, : size * groups].unflatten(1, (size, groups))
    best = top_k_of(grouped.amax(dim=1), top_k, in_order=False)[1]
    members = grouped.gather(2, best[:, None].expand(rows, size, top_k)).flatten(1)
    candidates = torch.cat((members, values[:, size * groups :]), dim=1)
    del members
    top, places = candidates.topk(top_k, sorted=in_order)
    # Past the groups' members, a place is one of the columns that were left over.
    member = places.div(top_k, rounding_mode="floor").clamp_max_(size)
    places.sub_(member, alpha=top_k)
    group = best.gather(1, places.clamp_max(top_k - 1))
    return top, group.where(member < size, places).add_(member, alpha=groups)


def write_top(findings: Findings, rows: slice, logits: Tensor, ids: Tensor) -> None:
    """Record a shard's best logits. One smaller than k leaves places for the others."""
    end = 1 + logits.shape[1]
    findings.logits[rows, 1:end] = logits
    findings.token_ids[rows, 1:end] = ids
    if end < findings.logits.shape[1]:
        findings.logits[rows, end:] = -torch.inf
        findings.token_ids[rows, end:] = -1


def select_top(findings: Findings, rows: slice, logits: Tensor, first_id: int) -> None:
    """Record the top k of `logits`, which span this rank's whole shard."""
    if top_k := min(findings.logits.shape[1] - 1, logits.shape[1]):
        top, places = top_k_of(logits, top_k, in_order=True)
        write_top(findings, rows, top, places.add_(first_id) if first_id else places)

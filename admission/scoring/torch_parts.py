"""The steps of a torch scan that keep no state: looking ids up, and the last one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from admission.cost.reductions import GIVEN_IDS_AT_ONCE
from admission.scoring.head import Head
from admission.scoring.query import COLDEST, HOTTEST, LOG2_E, Findings, Query


def find_targets(head: Head, hidden: Tensor, query: Query, step: int) -> Tensor:
    """Each target's logit by a dot product, or 0 if it is in another shard."""
    logits = torch.zeros_like(query.targets, dtype=head.dtype)
    for rows in query.chunks(step) if head.token_ids else ():
        columns, inside = locate(query.targets[rows], head.token_ids)
        products = head.weight.index_select(0, columns).float()
        sums = products.mul_(query.hidden_rows(hidden, rows)).sum(dim=1)
        if head.bias is not None:
            sums += head.bias[columns]
        # Rounded as the matmul's are, or the target would win or lose every tie.
        logits[rows] = sums.where(inside, 0)
    return logits


def pick(tile: Tensor, token_ids: range, ids: Tensor, logits: Tensor) -> None:
    """Copy into `logits` those of the [rows, m] `ids` that are in this tile."""
    for some_ids, part in _in_parts(ids, logits):
        columns, inside = locate(some_ids, token_ids)
        part.copy_(tile.gather(1, columns).where(inside, part))


def finish_rows(findings: Findings, query: Query, vocab_size: int) -> None:
    """Turn each row's findings into its scores, in place."""
    peak, total, moment = findings.sums[:, :, None].unbind(dim=1)
    log_total = total.log()

    def to_scores(logits: Tensor) -> Tensor:
        if not query.raw_logits:
            logits.sub_(peak)
        if query.temperatures is not None:
            logits.div_(query.temperatures.clamp(COLDEST, HOTTEST)[:, None])
        return logits if query.raw_logits else logits.sub_(log_total)

    is_unknown = query.targets.clamp(0, vocab_size - 1) != query.targets
    to_scores(findings.logits)[:, 0].masked_fill_(is_unknown, -torch.inf)
    findings.ranks.masked_fill_(is_unknown, vocab_size + 1)
    findings.token_ids[:, 0] = query.targets
    if findings.given_logits is not None and query.given_ids is not None:
        scores = to_scores(findings.given_logits)
        for ids, part in _in_parts(query.given_ids, scores):
            part.masked_fill_((ids < 0) | (ids >= vocab_size), -torch.inf)
    if findings.entropy is not None:
        findings.entropy[:, None] = log_total - moment / (total * LOG2_E)


def locate(ids: Tensor, among: range) -> tuple[Tensor, Tensor]:
    """Each id's column in `among`, and whether it is there at all.

    An id that is elsewhere gets a valid column too: picking out the others would
    make the host wait for the device.
    """
    places = ids - among.start
    columns = places.clamp(0, len(among) - 1)
    return columns, columns == places


def _in_parts(ids: Tensor, logits: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A few columns of both at a time, so that temporaries do not grow with them."""
    step = max(1, GIVEN_IDS_AT_ONCE // len(ids))
    return zip(ids.split(step, dim=1), logits.split(step, dim=1), strict=True)

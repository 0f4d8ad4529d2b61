"""Scoring when each tensor-parallel rank has a shard of the vocabulary.

However many calls there are, the ranks confer on the host only once. Until then a
rank that is short of memory retries alone, and misses no collective on the device.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from admission.cost.reductions import exchange_row_bytes
from admission.cost.tiling import tile_for
from admission.scoring.exchange import gather, merge
from admission.scoring.failures import check_room
from admission.scoring.head import Head
from admission.scoring.query import Findings, Query, Scores
from admission.scoring.scan import Scan, ScanInputs
from admission.scoring.scorer import Scorer, scan_tiles


class Call(NamedTuple):
    num_rows: int  # at least 1
    chunk_rows: int
    # Gives the hidden states and the query. It may allocate, and so may be retried.
    prepare: Callable[[], tuple[Tensor, Query]]


class Attempts(Protocol):
    """Each gives the work's result, or None if there was no memory for it."""

    def attempt[T](self, work: Callable[[], T]) -> T | None: ...

    def attempt_ever_smaller[T](
        self, work: Callable[[int], T], chunk_rows: int
    ) -> T | None: ...


@torch.no_grad()
def score_shards(
    scorer: Scorer, calls: Sequence[Call], attempts: Attempts
) -> list[Scores | None]:
    """Each call's scores, or None if some rank had no memory for it.

    Only a failure after the last collective gives None on that rank alone. If this
    raises, the other ranks cannot be told.
    """
    shards = [_Shard(scorer, call, attempts) for call in calls]
    for shard in shards:
        shard.scan()
    own_rows = [shard.exchange_rows() for shard in shards]
    return [
        shard.join(rows) if rows else None
        for shard, rows in zip(shards, scorer.ranks.least_of(own_rows), strict=True)
    ]


class _Shard:
    """One call on one rank."""

    def __init__(self, scorer: Scorer, call: Call, attempts: Attempts) -> None:
        assert isinstance(scorer.head, Head)
        self._scorer, self._head, self._call = scorer, scorer.head, call
        self._attempts = attempts
        self._scan: Scan | None = None

    def scan(self) -> None:
        """Reduce this rank's logits, if it has the memory."""
        head, call = self._head, self._call
        retry = partial(self._attempts.attempt_ever_smaller, chunk_rows=call.chunk_rows)
        own = retry(self._own_target_logits)
        nothing = partial(head.weight.new_zeros, call.num_rows, dtype=head.dtype)
        targets = self._scorer.ranks.all_reduce(nothing() if own is None else own)
        if own is not None:
            self._scan = retry(partial(self._scan_tiles, targets))

    def exchange_rows(self) -> int:
        """How many rows this rank can exchange at once; 0 if it has none to send."""
        retry = self._attempts.attempt_ever_smaller
        return (self._scan and retry(self._check_room, self._call.chunk_rows)) or 0

    def join(self, exchange_rows: int) -> Scores | None:
        """Turn this shard's findings into the scores of the whole vocabulary."""
        attempt, findings, is_whole = self._attempts.attempt, self._findings, True
        for rows in self._query.chunks(exchange_rows):
            parts = gather(findings, rows, self._scorer.ranks)
            is_whole &= bool(attempt(partial(self._merge, rows, parts)))
            del parts
        return attempt(self._finish) if is_whole else None

    def _own_target_logits(self, chunk_rows: int) -> Tensor:
        self._hidden, self._query = self._call.prepare()
        self._findings = Findings(self._query)
        scan = self._scorer.reduction.scan(self._inputs(chunk_rows))
        return scan.target_logits(self._head, self._hidden)

    def _scan_tiles(self, targets: Tensor, chunk_rows: int) -> Scan:
        inputs = self._inputs(chunk_rows)
        scan = self._scorer.reduction.scan(inputs)
        # It may cap them in place, and this may run again.
        own = targets.clone() if self._head.has_cap_or_scale else targets
        scan_tiles(inputs, scan, self._hidden, own)
        return scan

    def _check_room(self, chunk_rows: int) -> int:
        """Rows are exchanged in the memory that the tile has given back."""
        _, shape, tile, query, _ = self._inputs(chunk_rows)
        num_given = 0 if query.given_ids is None else query.given_ids.shape[1]
        # Twice, since a backend may gather into a buffer of its own first.
        row_bytes = 2 * exchange_row_bytes(shape, query.top_k, num_given)
        rows = min(max(1, tile.size * shape.itemsize // row_bytes), len(query.targets))
        check_room(rows * row_bytes, self._hidden.device)
        return rows

    def _merge(self, rows: slice, parts: list[Tensor]) -> bool:
        merge(self._findings, rows, self._query.rates()[rows], parts)
        return True

    def _finish(self) -> Scores:
        assert self._scan is not None
        self._scan.finish()
        return self._findings.as_scores()

    def _inputs(self, chunk_rows: int) -> ScanInputs:
        shape, query = self._scorer.shape, self._query
        tile = tile_for(shape, self._call.num_rows, chunk_rows, query.top_k)
        return ScanInputs(self._head, shape, tile, query, self._findings)

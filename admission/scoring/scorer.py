"""The scorer: it makes logits a tile at a time, and has each reduced at once."""

import torch
from torch import Tensor

from admission.cost.reductions import matmul_code_bytes
from admission.cost.scoring import logits_bytes
from admission.cost.tiling import HeadShape, Tile, tile_for
from admission.scoring.exchange import merge_shards
from admission.scoring.failures import check_room
from admission.scoring.head import Head, ModelHead
from admission.scoring.query import Findings, Query, Scores
from admission.scoring.ranks import ONE_RANK, Ranks, confirm, together
from admission.scoring.scan import Reduction, Scan, ScanInputs
from admission.scoring.torch_scan import TorchReduction


class Scorer:
    """Scores rows of hidden states, at most `chunk_rows` at a time.

    Every rank makes the same calls. If memory runs out on any, the call raises an
    allocation failure on all, and can be made again with a smaller chunk.
    """

    def __init__(
        self,
        head: Head | ModelHead,
        shape: HeadShape,
        ranks: Ranks = ONE_RANK,
        reduction: Reduction | None = None,
    ) -> None:
        self.head, self.shape, self.ranks = head, shape, ranks
        self.reduction = reduction or _reduction_for(head, shape)

    def warm_up(self) -> None:
        """Compile, for the current device, all that any later call can need."""
        device = torch.empty(0, device=self.shape.device).device
        self.reduction.warm_up(self.head, device)

    @torch.no_grad()
    def score(self, hidden: Tensor, query: Query, chunk_rows: int) -> Scores:
        # The chunk sets the number of collectives, so it must be the same everywhere.
        chunk_rows = self.ranks.least(chunk_rows)
        if chunk_rows < 1:
            raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}")
        with together(self.ranks):
            findings = Findings(query)
            if num_rows := len(query.targets):
                tile = tile_for(self.shape, num_rows, chunk_rows, query.top_k)
                self._fill(findings, hidden, query, tile)
        return findings.as_scores()

    def _fill(
        self, findings: Findings, hidden: Tensor, query: Query, tile: Tile
    ) -> None:
        head, chunks = self.head, query.chunks(tile.rows)
        scan = self.reduction.scan(ScanInputs(head, self.shape, tile, query, findings))
        if isinstance(head, ModelHead):
            for rows in chunks:
                self._check_room_for_logits(tile.rows, hidden.device)
                scan.add_whole_rows(head.logits(scan.hidden_rows(hidden, rows)), rows)
        else:
            if not scan.sees_whole_rows:
                findings.logits[:, 0] = self._target_logits(head, scan, hidden)
            for rows in chunks:
                _scan_chunk(head, scan, scan.hidden_rows(hidden, rows), rows)
            scan.release()
            if not head.token_ids:
                findings.set_to_nothing()
            if self.ranks.size > 1:
                merge_shards(findings, query, self.shape, tile, self.ranks)
        scan.finish()

    def _target_logits(self, head: Head, scan: Scan, hidden: Tensor) -> Tensor:
        """A rank can be counted tile by tile only if its logit is known before."""
        logits = scan.target_logits(head, hidden)
        if self.ranks.size > 1:
            check_room(logits.nbytes, logits.device)
            confirm(self.ranks)
            logits = self.ranks.all_reduce(logits)
        if scan.needs_finished_logits:
            head.cap_and_scale(logits)
        return logits

    def _check_room_for_logits(self, num_rows: int, device: torch.device) -> None:
        """Neither the model's gather nor a CPU's matmul survives a lack of memory."""
        shape = self.shape
        code_bytes = matmul_code_bytes(shape.device, shape.itemsize)
        if code_bytes or self.ranks.size > 1:
            check_room(logits_bytes(shape, num_rows) + code_bytes, device)
            confirm(self.ranks)


def _scan_chunk(head: Head, scan: Scan, states: Tensor, rows: slice) -> None:
    for start, tile in scan.tiles(states.shape[0]):
        head.write_logits(states, start, tile)
        if scan.needs_finished_logits:
            head.cap_and_scale(tile)
        scan.add(tile, rows, start)


def _reduction_for(head: Head | ModelHead, shape: HeadShape) -> Reduction:
    if not shape.uses_triton:
        return TorchReduction()
    # Not at the top: a CPU needs no Triton.
    from admission.scoring.triton_scan import TritonReduction

    return TritonReduction(head.dtype, head.has_cap_or_scale)

"""The scorer: it makes logits a tile at a time, and has each reduced at once."""

import torch
from torch import Tensor

from admission.cost.reductions import matmul_code_bytes
from admission.cost.scoring import logits_bytes
from admission.cost.tiling import HeadShape, Tile, tile_for
from admission.scoring.failures import check_room
from admission.scoring.head import Head, ModelHead
from admission.scoring.query import Findings, Query, Scores
from admission.scoring.ranks import ONE_RANK, Ranks, confirm, together
from admission.scoring.scan import Reduction, Scan, ScanInputs
from admission.scoring.torch_scan import TorchReduction


class Scorer:
    """Scores rows of hidden states, at most `chunk_rows` at a time.

    With the model's own head, every rank makes the same calls. If memory runs out on
    any, the call raises an allocation failure on all, and can be made again with a
    smaller chunk. A head that is sharded over ranks goes through `score_shards`.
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

    @property
    def is_sharded(self) -> bool:
        return self.shape.tiled and self.ranks.size > 1

    def warm_up(self) -> None:
        """Compile a CPU's kernel. A GPU's are compiled as `self_check` tries them."""
        if self.shape.device == "cpu" and isinstance(self.reduction, TorchReduction):
            self.reduction.compile(self.head.dtype)

    @torch.no_grad()
    def score(self, hidden: Tensor, query: Query, chunk_rows: int) -> Scores:
        assert not self.is_sharded
        # The chunk sets the number of collectives, so it must be the same everywhere.
        chunk_rows = self.ranks.least(chunk_rows)
        if chunk_rows < 1:
            raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}")
        with together(self.ranks):
            findings = Findings(query)
            if num_rows := len(query.targets):
                tile = tile_for(self.shape, num_rows, chunk_rows, query.top_k)
                self.fill(findings, hidden, query, tile)
        return findings.as_scores()

    def fill(
        self, findings: Findings, hidden: Tensor, query: Query, tile: Tile
    ) -> None:
        head = self.head
        inputs = ScanInputs(head, self.shape, tile, query, findings)
        scan = self.reduction.scan(inputs)
        if isinstance(head, ModelHead):
            for rows in query.chunks(tile.rows):
                self._check_room_for_logits(tile.rows, hidden.device)
                scan.add_whole_rows(head.logits(scan.hidden_rows(hidden, rows)), rows)
        else:
            targets = None if scan.sees_whole_rows else scan.target_logits(head, hidden)
            scan_tiles(inputs, scan, hidden, targets)
        scan.finish()

    def _check_room_for_logits(self, num_rows: int, device: torch.device) -> None:
        """Neither the model's gather nor a CPU's matmul survives a lack of memory."""
        shape = self.shape
        code_bytes = matmul_code_bytes(shape.device, shape.itemsize)
        if code_bytes or self.ranks.size > 1:
            check_room(logits_bytes(shape, num_rows) + code_bytes, device)
            confirm(self.ranks)


def scan_tiles(
    inputs: ScanInputs, scan: Scan, hidden: Tensor, target_logits: Tensor | None
) -> None:
    """A rank can be counted tile by tile only if the target's logit is known before."""
    head, _, tile, query, findings = inputs
    assert isinstance(head, Head)
    if target_logits is not None:
        if scan.needs_finished_logits:
            head.cap_and_scale(target_logits)
        findings.logits[:, 0] = target_logits
    for rows in query.chunks(tile.rows):
        _scan_chunk(head, scan, scan.hidden_rows(hidden, rows), rows)
    scan.release()
    if not head.token_ids:
        findings.set_to_nothing()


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

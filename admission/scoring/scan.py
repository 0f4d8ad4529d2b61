"""What the scorer asks of a reduction, whether it is torch's or Triton's."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from admission.cost.tiling import HeadShape, Tile
from admission.scoring.head import Head, ModelHead
from admission.scoring.query import Findings, Query


class ScanInputs(NamedTuple):
    head: Head | ModelHead
    shape: HeadShape
    tile: Tile
    query: Query
    findings: Findings


class Scan(Protocol):
    """One call's pass over the logits, which fills in its `Findings`."""

    # Whether tiles must come to `add` with the head's soft cap and scale applied.
    needs_finished_logits: bool
    # Whether one tile spans the vocabulary, so that the target's logit is read there.
    sees_whole_rows: bool

    def target_logits(self, head: Head, hidden: Tensor) -> Tensor:
        """Each row's target logit before the cap, or 0 if this shard lacks it."""

    def hidden_rows(self, hidden: Tensor, rows: slice) -> Tensor:
        """The matmul's input for a chunk. It may have spare rows at its end."""

    def tiles(self, num_rows: int) -> Iterator[tuple[int, Tensor]]:
        """Each tile's first column in the shard, and where to write its logits."""

    def add(self, tile: Tensor, rows: slice, start: int) -> None:
        """Reduce one of `tiles`."""

    def add_whole_rows(self, logits: Tensor, rows: slice) -> None:
        """Reduce logits that belong to the model, and leave them as they are."""

    def release(self) -> None:
        """Free the tile."""

    def finish(self) -> None:
        """Turn the findings' logits into scores."""


class Reduction(Protocol):
    """The compiled code that scans run: torch's on a CPU, Triton's on a GPU."""

    def scan(self, inputs: ScanInputs) -> Scan: ...

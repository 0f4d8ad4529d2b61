"""The scorer for a GPU on which our kernels could not be built, or were wrong."""

from torch import Tensor
from vllm.v1.worker.gpu.sample.prompt_logprob import (
    compute_prompt_logprobs_with_chunking,
)

from admission.cost.tiling import Tile
from admission.scoring import ModelHead, Query, Scorer
from admission.scoring.query import Findings


class StockScorer(Scorer):
    """vLLM's own function, a chunk at a time. What that cannot do is left to torch."""

    head: ModelHead

    def fill(
        self, findings: Findings, hidden: Tensor, query: Query, tile: Tile
    ) -> None:
        if (
            query.entropy
            or query.temperatures is not None
            or query.given_ids is not None
        ):
            super().fill(findings, hidden, query, tile)
            return
        mode = "raw_logits" if query.raw_logits else "raw_logprobs"
        for rows in query.chunks(tile.rows):
            self._check_room_for_logits(tile.rows, hidden.device)
            states, targets = query.hidden_rows(hidden, rows), query.targets[rows]
            findings.token_ids[rows], findings.logits[rows], findings.ranks[rows] = (
                compute_prompt_logprobs_with_chunking(
                    targets, states, self.head.logits, query.top_k, mode
                )
            )

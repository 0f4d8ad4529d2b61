"""Chooses, at each scoring step, between our tiled matmul and the model's own head."""

import logging
from dataclasses import replace
from typing import Any

import torch
from vllm import envs

from admission.engine.worker.head_watch import HeadWatch
from admission.engine.worker.projection import agrees, probe_input, reaches_head, trace
from admission.engine.worker.stock_scorer import StockScorer
from admission.policy import Policy
from admission.scoring import Head, ModelHead, Ranks, Scorer, is_allocation_failure
from admission.scoring.head import shape_here
from admission.scoring.self_check import check_all

logger = logging.getLogger("vllm.admission")


class ScorerSource:
    """Build it on every rank together."""

    def __init__(self, runner: Any, ranks: Ranks, policy: Policy) -> None:
        self._ranks = ranks
        hidden = probe_input(runner)
        logits, self._projection = trace(runner.model, hidden)
        # They leave as words of four bytes.
        can_send = reaches_head(runner.model, hidden) and hidden[0].nbytes % 4 == 0
        self.hidden_bytes, self.hidden_dtype = hidden[0].nbytes * can_send, hidden.dtype
        self._through_model = _model_scorer(runner, ranks, hidden, logits)
        self._tiled_shape = replace(self._through_model.shape, tiled=True)
        self._watch: HeadWatch | None = None

        may_tile = policy.scoring.head == "auto" and not envs.VLLM_BATCH_INVARIANT
        projection = self._projection
        if may_tile and projection and projection.is_matmul(ranks.size):
            self._watch = HeadWatch(runner, projection.processor, projection.lm_head)
        head = self._plain_head()
        if head and logits is not None and not agrees(head, hidden, logits):
            logger.warning("vllm-admission: the head is not the matmul that it seems")
            head = None
        if not ranks.least(head is not None) or head is None:
            self._watch = None
        else:
            # One set of kernels serves both ways, so that a patch compiles nothing.
            self._through_model.reduction = Scorer(head, self._tiled_shape).reduction

        scorer = self.scorer(tiled=self.may_tile())
        if policy.mode == "enforce" and not ranks.least(_works(scorer, runner.device)):
            shape = replace(self._through_model.shape, lacks_kernels=True)
            scorer = StockScorer(self._through_model.head, shape, ranks)
            self._through_model, self._watch = scorer, None
        self.shape = scorer.shape  # at start-up

    def may_tile(self) -> bool:
        """Whether the head is still a plain matmul, on this rank."""
        return self._plain_head() is not None

    def scorer(self, tiled: bool) -> Scorer:
        """`tiled` must be the same on all ranks, or their collectives would differ."""
        head = self._projection.head() if tiled and self._projection else None
        if head is None:
            return self._through_model
        # Not kept, or it would keep alive a weight that a trainer has replaced.
        return Scorer(
            head, self._tiled_shape, self._ranks, self._through_model.reduction
        )

    def close(self) -> None:
        """Let go of the model."""
        self._watch = self._projection = None

    def _plain_head(self) -> Head | None:
        if self._projection and self._watch and self._watch.is_unchanged():
            return self._projection.head()
        return None


def _model_scorer(
    runner: Any, ranks: Ranks, hidden: torch.Tensor, logits: torch.Tensor | None
) -> Scorer:
    config = runner.model_config
    head = ModelHead(
        lambda rows: runner.model.compute_logits(rows),
        config.get_vocab_size() if logits is None else logits.shape[1],
        config.head_dtype if logits is None else logits.dtype,
    )
    sizes = head.vocab_size, hidden.shape[1]
    shape = shape_here(*sizes, head.dtype, runner.device, ranks.size)
    return Scorer(head, replace(shape, tiled=False), ranks)


def _works(scorer: Scorer, device: torch.device) -> bool:
    try:
        scorer.warm_up()
        if scorer.shape.uses_triton:
            check_all(scorer, device)
    except Exception as error:
        if is_allocation_failure(error):
            raise
        logger.warning(
            "vllm-admission: scoring with vLLM's own kernels, as ours do not work "
            "here: %r",
            error,
        )
        return False
    return True

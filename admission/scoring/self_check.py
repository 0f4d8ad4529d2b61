"""Tries the GPU's kernels on made-up rows, so that no card can get wrong scores."""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from admission.cost.tiling import BAND, KERNEL_SLOTS, Tile
from admission.scoring.head import Head, ModelHead
from admission.scoring.query import Findings, Query, Scores
from admission.scoring.scorer import Scorer

_ROWS, _HIDDEN_SIZE = 2, 16
# Two tiles, the second with a few columns past its last whole run.
_VOCAB_SIZE = BAND + 1035
# Of a logprob. The logits themselves are exact, unless they are capped.
_TOLERANCE = 1e-3


class WrongScoresError(RuntimeError):
    """A kernel disagrees with plain torch."""


def check_all(scorer: Scorer, device: torch.device) -> None:
    """Compile, load and check each variant that a call to this scorer can reach."""
    trial, head = Trial(scorer, device), scorer.head
    for top_k, entropy in product(KERNEL_SLOTS, (False, True)):
        trial.check(top_k, entropy)
    # A patch may hand over the model's own logits, in their type or in float32.
    for dtype, top_k in product({head.dtype, torch.float32}, KERNEL_SLOTS[:2]):
        trial.check(top_k, entropy=True, model_dtype=dtype)


class Trial:
    """A small head of the same kind as a real one, and its logits by plain torch.

    Its numbers are quarters, so that a logit is exact in any order of summation.
    """

    def __init__(self, scorer: Scorer, device: torch.device) -> None:
        like = scorer.head
        self._shape = replace(
            scorer.shape, vocab_size=_VOCAB_SIZE, hidden_size=_HIDDEN_SIZE, tp_size=1
        )
        generator = torch.Generator().manual_seed(0)
        hidden, weight = (
            torch.randint(-2, 3, (rows, _HIDDEN_SIZE), generator=generator) / 2
            for rows in (_ROWS, _VOCAB_SIZE)
        )
        bias = weight[:, 0].roll(1) if getattr(like, "bias", None) is not None else None
        dtype = like.weight.dtype if isinstance(like, Head) else like.dtype
        self._reduction, self._hidden = scorer.reduction, hidden.to(device, dtype)
        self._head = Head(weight.to(device, dtype), _VOCAB_SIZE)
        if isinstance(like, Head):
            self._head = replace(
                like,
                weight=self._head.weight,
                vocab_size=_VOCAB_SIZE,
                vocab_start=0,
                bias=None if bias is None else bias.to(device, dtype),
            )
        logits = torch.nn.functional.linear(hidden, weight, bias).to(like.dtype)
        self._head.cap_and_scale(logits)
        self._logits = logits.to(device)
        # A device's tanh may round the other way, and each later step once more.
        last_place = torch.finfo(like.dtype).eps * logits.abs().max().item()
        self._slack = 2 * last_place * self._head.has_cap_or_scale
        # One target in each tile.
        self._targets = torch.tensor([7, _VOCAB_SIZE - 2], device=device)
        self._temperatures = torch.tensor([1.0, 2.0], device=device)

    @torch.no_grad()
    def check(
        self, top_k: int, entropy: bool, model_dtype: torch.dtype | None = None
    ) -> None:
        """Raise unless the kernels agree. `model_dtype` is for whole rows of logits."""
        given_ids = self._targets.expand(_ROWS, -1)
        query = Query(self._targets, top_k, given_ids, self._temperatures, entropy)
        head: Head | ModelHead = self._head
        tile = Tile(_ROWS, BAND)
        if model_dtype:
            logits = self._logits.to(model_dtype)
            head = ModelHead(lambda _: logits, _VOCAB_SIZE, self._head.dtype)
            tile = Tile(_ROWS, _VOCAB_SIZE)
        shape = replace(self._shape, tiled=not model_dtype)
        findings = Findings(query)
        Scorer(head, shape, reduction=self._reduction).fill(
            findings, self._hidden, query, tile
        )
        if not self._agrees(findings.as_scores(), query):
            raise WrongScoresError(
                f"the kernel for {model_dtype or head.dtype}, k={top_k} and "
                f"entropy={entropy} disagrees with plain torch on this device"
            )

    def _agrees(self, scores: Scores, query: Query) -> bool:
        logits = self._logits.float()
        truth = (logits / self._temperatures[:, None]).log_softmax(1)
        token_ids = scores.token_ids.long().clamp(0, _VOCAB_SIZE - 1)
        pairs: list[tuple[Tensor | None, Tensor]] = [
            (scores.token_ids[:, 0], query.targets),
            (scores.logprobs, truth.gather(1, token_ids)),
            (scores.logprobs[:, 1:], truth.topk(query.top_k).values),
            (scores.given_logprobs, truth[:, query.targets]),
            (scores.entropy, -(truth.exp() * truth).sum(1)),
        ]
        tolerance = _TOLERANCE + 2 * self._slack
        checks = [(a - b).abs() <= tolerance for a, b in pairs if a is not None]
        target = logits.gather(1, query.targets[:, None])
        checks += [
            scores.ranks >= (logits >= target + self._slack).sum(1),
            scores.ranks <= (logits >= target - self._slack).sum(1),
            token_ids[:, 1:].sort().values.diff() > 0,  # no token twice
        ]
        return bool(torch.cat([check.flatten() for check in checks]).all())

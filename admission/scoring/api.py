"""The scorer for callers who have hidden states and a weight, and no engine."""

import torch
from torch import Tensor

from admission.cost.scoring import fastest_chunk, full_speed_rows, scoring_bytes
from admission.scoring.head import Head
from admission.scoring.scorer import Scores
from admission.scoring.tiled import TiledScorer

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def score(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    top_k: int = 0,
    workspace_bytes: int | None = None,
) -> Scores:
    """Score `targets` under `log_softmax(hidden @ weight.T)`, without building it.

    `hidden` is [rows, hidden size], `weight` is [vocabulary, hidden size] and
    `targets` is [rows]. A `top_k` of -1 is the whole vocabulary. A target outside
    the vocabulary, such as -100, gets -inf and rank vocabulary + 1.
    `workspace_bytes` caps the memory used beside the results. The first call for
    each type and device compiles a kernel.
    """
    _check_tensors(hidden, weight, targets)
    vocab_size, rows = len(weight), len(hidden)
    if type(top_k) is not int or not -1 <= top_k <= vocab_size:
        raise ValueError(
            f"top_k must be an integer from 0 to the vocabulary size ({vocab_size}), "
            f"or -1 for all of it, not {top_k!r}"
        )
    top_k = vocab_size if top_k == -1 else top_k
    scorer = TiledScorer(Head(weight, vocab_size))
    if workspace_bytes is None:
        chunk_rows = full_speed_rows(scorer.shape, top_k)
    elif not isinstance(workspace_bytes, int | float):
        raise TypeError(f"workspace_bytes must be a number, not {workspace_bytes!r}")
    elif not (chunk_rows := fastest_chunk(scorer.shape, rows, top_k, workspace_bytes)):
        raise ValueError(
            f"workspace_bytes is {workspace_bytes}, but {rows} rows at top_k={top_k} "
            f"need at least {scoring_bytes(scorer.shape, rows, 1, top_k)}"
        )
    scorer.warm_up()
    every_row = torch.arange(rows, device=hidden.device)
    return scorer.score(hidden, every_row, targets, top_k, chunk_rows)


def _check_tensors(hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    for name, tensor, dimensions in (
        ("hidden", hidden, 2),
        ("weight", weight, 2),
        ("targets", targets, 1),
    ):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() != dimensions:
            raise ValueError(
                f"{name} must be {dimensions}-dimensional, not {list(tensor.shape)}"
            )
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, hidden on {hidden.device}")
    if weight.numel() == 0 or weight.shape[1] != hidden.shape[1]:
        raise ValueError(
            f"weight must be [vocabulary, {hidden.shape[1]}] and not empty, "
            f"not {list(weight.shape)}"
        )
    if len(targets) != len(hidden):
        raise ValueError(f"there are {len(targets)} targets for {len(hidden)} rows")
    if hidden.dtype != weight.dtype or hidden.dtype not in _FLOATS:
        raise TypeError(
            "hidden and weight must both be bfloat16, float16 or float32, "
            f"not {hidden.dtype} and {weight.dtype}"
        )
    if targets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"targets must be int32 or int64, not {targets.dtype}")

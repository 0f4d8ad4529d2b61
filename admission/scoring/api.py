"""The scorer for callers who have hidden states and a weight, and no engine."""

import logging
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from admission.cost.scoring import full_speed_rows, scoring_bytes
from admission.cost.step import largest_chunk
from admission.cost.tiling import HeadShape, kernel_slots
from admission.scoring import arguments
from admission.scoring.head import Head
from admission.scoring.query import Query, Scores
from admission.scoring.scorer import Scorer
from admission.scoring.self_check import Trial

logger = logging.getLogger(__name__)

# torch keeps a cuBLAS workspace for each pair of a thread and a stream.
_streams_with_workspace: set[tuple[int, torch.cuda.Stream]] = set()


def score(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    top_k: int = 0,
    workspace_bytes: int | None = None,
    *,
    given_ids: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
) -> Scores:
    """Score `targets` under `log_softmax(hidden @ weight.T / temperature)`.

    `hidden` is [rows, hidden size], `weight` is [vocabulary, hidden size] and
    `targets` is [rows]. A `top_k` of -1 is the whole vocabulary. `given_ids` are more
    ids to score: [m] for all rows, or [rows, m]. `temperature` is one number or
    [rows]. An id outside the vocabulary, such as -100, gets -inf, and as a target
    the rank vocabulary + 1. `workspace_bytes` caps the memory used beside the results.

    The result unpacks as `token_ids, logprobs, ranks`, and has `given_logprobs` and
    `entropy` as attributes. The first call of each kind compiles a kernel, and on a
    GPU checks it.
    """
    arguments.check_tensors(hidden, weight, targets)
    query = Query(
        targets.long().contiguous(),
        arguments.top_k_within(top_k, len(weight)),
        arguments.given_ids_for_rows(given_ids, targets),
        arguments.temperatures_for_rows(temperature, targets),
        arguments.checked_entropy(entropy),
    )
    head = Head(weight, len(weight))
    shape = head.shape()
    # Triton launches on the current device, wherever its arguments are.
    with torch.cuda.device(hidden.device) if hidden.is_cuda else nullcontext():
        if hidden.is_cuda:
            stream = threading.get_ident(), torch.cuda.current_stream()
            shape = replace(
                shape, is_first_matmul=stream not in _streams_with_workspace
            )
            _streams_with_workspace.add(stream)
        variant = hidden.dtype, kernel_slots(query.top_k), query.entropy
        if not hidden.is_cpu and not _kernel_works(hidden.device, *variant):
            shape = replace(shape, lacks_kernels=True)
        scorer = Scorer(head, shape)
        chunk_rows = _chunk_within(workspace_bytes, shape, len(hidden), query.top_k)
        scorer.warm_up()
        return scorer.score(hidden, query, chunk_rows)


def _chunk_within(limit: int | None, shape: HeadShape, rows: int, top_k: int) -> int:
    if limit is None:
        return full_speed_rows(shape, top_k)
    if not isinstance(limit, int | float):
        raise TypeError(f"workspace_bytes must be a number, not {limit!r}")
    cost = partial(scoring_bytes, shape, rows, top_k=top_k)
    fastest = full_speed_rows(shape, top_k)
    chunk_rows = largest_chunk(fastest, cost, limit)
    # Small chunks are slow, so a size halfway to the next power of two is worth trying.
    chunk_rows = largest_chunk(min(chunk_rows * 3 // 2, fastest), cost, limit)
    if cost(chunk_rows) <= limit:
        return chunk_rows
    if shape.is_first_matmul:
        # The caller's own matmuls have most likely made cuBLAS's workspace already.
        return _chunk_within(limit, replace(shape, is_first_matmul=False), rows, top_k)
    raise ValueError(
        f"workspace_bytes is {limit}, but {rows} rows at top_k={top_k} "
        f"need at least {cost(1)}"
    )


@cache
def _kernel_works(
    device: torch.device, dtype: torch.dtype, slots: int, entropy: bool
) -> bool:
    head = Head(torch.empty(1, 1, dtype=dtype, device=device), 1)
    try:
        Trial(Scorer(head, head.shape()), device).check(slots, entropy)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logger.warning("vllm-admission: scoring is slower without Triton: %r", error)
        return False
    return True

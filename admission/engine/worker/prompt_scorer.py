"""Stands in for vLLM's `PromptLogprobsWorker`, and scores the rows in a plan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch

from admission.controller.plan import Job, Span
from admission.cost.scoring import full_speed_rows
from admission.cost.step import Output
from admission.engine.messages import column_key
from admission.engine.worker.stage import SamplingStage
from admission.scoring import Scorer
from admission.scoring.ranks import together

SEAMS = (
    *(
        f"vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker.{name}"
        for name in (
            "add_request",
            "remove_request",
            "compute_prompt_logprobs",
            "compute_prompt_token_id_logprobs",
        )
    ),
    *(
        f"vllm.v1.worker.gpu.input_batch:InputBatch.{name}"
        for name in (
            "num_computed_prefill_tokens_np",
            "query_start_loc_np",
        )
    ),
)

# Warm-up sizes the KV cache. Wider requests are split, so need no room kept for them.
WARM_UP_TOP_K = 20


class PromptScorer:
    """Holds no results: each step's rows leave with that step's output.

    A request that is missing from the output could not be given memory.
    """

    def __init__(
        self, runner: Any, stage: SamplingStage, current_scorer: Callable[[], Scorer]
    ) -> None:
        self._runner = runner
        self._stage = stage
        self._current_scorer = current_scorer
        self._params: dict[str, SamplingParams] = {}

    def add_request(self, req_id: str, req_idx: int, params: SamplingParams) -> None:
        self._params[req_id] = params

    def remove_request(self, req_id: str) -> None:
        self._params.pop(req_id, None)

    def compute_prompt_logprobs(
        self, logits_fn: Any, hidden: torch.Tensor, batch: InputBatch, *_: Any
    ) -> dict[str, LogprobsTensors]:
        return {}  # all scores leave through the method below, a job at a time

    def compute_prompt_token_id_logprobs(
        self, logits_fn: Any, hidden: torch.Tensor, batch: InputBatch, *_: Any
    ) -> dict[Any, torch.Tensor]:
        stage = self._stage
        if stage.is_warming_up:
            jobs = self._warm_up_jobs(batch)
        elif stage.plan is None or stage.is_hopeless:
            return {}
        else:
            jobs = stage.plan.jobs

        tensors = {}
        for index, job in enumerate(jobs):
            with stage.stopwatch.running():
                work = partial(self._score, job, hidden, batch)
                columns = stage.attempt_ever_smaller(work, job.chunk_rows)
            if columns is not None:
                for name, column in zip(job.output.columns, columns, strict=True):
                    tensors[column_key(index, name)] = column
        return tensors

    def _score(
        self, job: Job, hidden: torch.Tensor, batch: InputBatch, chunk_rows: int
    ) -> tuple[torch.Tensor, ...]:
        to_device = partial(async_tensor_h2d, device=hidden.device, dtype=torch.int64)
        with together(self._stage.ranks):
            rows, targets = to_device(
                np.stack([_locate(job.spans, batch), job.targets])
            )
            given_ids = None if job.given_ids is None else to_device(job.given_ids)
        scorer = self._current_scorer()
        scores = scorer.score(hidden, rows, targets, job.output.top_k, chunk_rows)
        if given_ids is None:
            return scores
        return *scores, scorer.score_ids(hidden, rows, given_ids, chunk_rows)

    def _warm_up_jobs(self, batch: InputBatch) -> tuple[Job, ...]:
        spans = tuple(
            Span(req_id, int(start), int(start + tokens - 1))
            for req_id, start, tokens in zip(
                batch.req_ids,
                batch.num_computed_prefill_tokens_np,
                batch.num_scheduled_tokens,
                strict=True,
            )
            if tokens > 1 and self._params[req_id].prompt_logprobs is not None
        )
        head = self._stage.shapes.head
        top_k = min(WARM_UP_TOP_K, head.vocab_size)
        targets = np.zeros(sum(end - start for _, start, end in spans), np.int32)
        job = Job(Output(top_k), spans, full_speed_rows(head, top_k), targets)
        return (job,) if spans else ()


def _locate(spans: tuple[Span, ...], batch: InputBatch) -> np.ndarray:
    """Each row's place in the step."""
    index_of = {req_id: i for i, req_id in enumerate(batch.req_ids)}
    lengths = [span.end - span.start for span in spans]
    reqs = np.repeat([index_of[span.req_id] for span in spans], lengths)
    positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
    offsets = positions - batch.num_computed_prefill_tokens_np[reqs]
    return batch.query_start_loc_np[reqs] + offsets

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
            "idx_mapping_np",
            "num_computed_prefill_tokens_np",
            "query_start_loc_np",
        )
    ),
    "vllm.v1.worker.gpu.states:RequestState.all_token_ids",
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
        scores = self._run_jobs(hidden, batch, by_id=False)
        return {req_id: LogprobsTensors(*columns) for req_id, columns in scores.items()}

    def compute_prompt_token_id_logprobs(
        self, logits_fn: Any, hidden: torch.Tensor, batch: InputBatch, *_: Any
    ) -> dict[str, torch.Tensor]:
        scores = self._run_jobs(hidden, batch, by_id=True)
        return {req_id: logprobs for req_id, (logprobs,) in scores.items()}

    def _run_jobs(
        self, hidden: torch.Tensor, batch: InputBatch, by_id: bool
    ) -> dict[str, tuple[torch.Tensor, ...]]:
        stage = self._stage
        if stage.is_warming_up:
            jobs = self._warm_up_jobs(batch)
        elif stage.plan is None or stage.is_hopeless:
            return {}
        else:
            jobs = stage.plan.jobs

        scores: dict[str, tuple[torch.Tensor, ...]] = {}
        for job in (job for job in jobs if job.output.by_id == by_id):
            with stage.stopwatch.running():
                work = partial(self._score, job, hidden, batch)
                columns = stage.attempt_ever_smaller(work, job.chunk_rows)
            if columns is not None:
                lengths = [span.end - span.start for span in job.spans]
                parts = zip(*(column.split(lengths) for column in columns), strict=True)
                scores.update(
                    zip((span.req_id for span in job.spans), parts, strict=True)
                )
        return scores

    def _score(
        self, job: Job, hidden: torch.Tensor, batch: InputBatch, chunk_rows: int
    ) -> tuple[torch.Tensor, ...]:
        to_device = partial(async_tensor_h2d, device=hidden.device, dtype=torch.int64)
        with together(self._stage.ranks):
            rows, slots, positions = to_device(_locate(job.spans, batch))
            if job.output.by_id:
                asked = to_device(np.concatenate([*map(self._named_ids, job.spans)]))
            else:
                asked = self._runner.req_states.all_token_ids.gpu[slots, positions + 1]
        scorer = self._current_scorer()
        if job.output.by_id:
            return (scorer.score_ids(hidden, rows, asked, chunk_rows),)
        return scorer.score(hidden, rows, asked, job.output.top_k, chunk_rows)

    def _named_ids(self, span: Span) -> np.ndarray:
        params = self._params[span.req_id]
        first_row = params.prompt_logprob_start or 0
        return params.prompt_logprob_token_ids[
            span.start - first_row : span.end - first_row
        ]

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
        return (
            (Job(Output(top_k), spans, full_speed_rows(head, top_k)),) if spans else ()
        )


def _locate(spans: tuple[Span, ...], batch: InputBatch) -> np.ndarray:
    """For each row: its place in the step, its request's slot and its position."""
    index_of = {req_id: i for i, req_id in enumerate(batch.req_ids)}
    lengths = [span.end - span.start for span in spans]
    reqs = np.repeat([index_of[span.req_id] for span in spans], lengths)
    positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
    offsets = positions - batch.num_computed_prefill_tokens_np[reqs]
    rows = batch.query_start_loc_np[reqs] + offsets
    return np.stack([rows, batch.idx_mapping_np[reqs], positions])

"""Stands in for vLLM's `PromptLogprobsWorker`, and scores the rows in a plan."""

from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch

from admission.controller.plan import Job, Span, rows_in
from admission.cost.scoring import full_speed_rows, scoring_bytes
from admission.cost.step import Output, largest_chunk
from admission.engine import messages
from admission.engine.worker.head import ScorerSource
from admission.engine.worker.memory import results_to_host
from admission.engine.worker.ranks import run_or_exit
from admission.engine.worker.stage import SamplingStage
from admission.scoring import Query, Scorer, Scores
from admission.scoring.ranks import together
from admission.scoring.shards import Call, score_shards

# vLLM sizes the KV cache by what warm-up leaves free. A request with a wider k can
# be split over steps, so no room is kept for it.
WARM_UP_TOP_K = 20
# A patched head may hold a float32 copy of its logits beside the 16-bit ones.
PATCHED_HEAD_COPIES = 3


class PromptScorer:
    """Holds no results: each step's rows leave with that step's output."""

    def __init__(self, stage: SamplingStage, scorers: ScorerSource) -> None:
        self._stage = stage
        self._scorers = scorers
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
    ) -> dict[type, messages.StepResult]:
        """The last call of the sampling stage."""
        stage = self._stage
        if stage.is_warming_up:
            jobs = self._warm_up_jobs(batch)
        else:
            jobs = stage.plan.jobs if stage.plan and not stage.must_skip else ()
        if not jobs:
            return messages.pack(stage.finish())

        with stage.stopwatch.running():
            results = self._score(jobs, hidden, batch)
        columns = [
            scores and stage.attempt(partial(self._columns, job, scores, hidden, batch))
            for job, scores in zip(jobs, results, strict=True)
        ]
        stage.lost_jobs = {i for i, found in enumerate(columns) if found is None}
        report = stage.finish()
        kept = [
            results_to_host(found) if found and index not in stage.lost_jobs else {}
            for index, found in enumerate(columns)
        ]
        return messages.pack(report, kept)

    def _score(
        self, jobs: tuple[Job, ...], hidden: torch.Tensor, batch: InputBatch
    ) -> list[Scores | None]:
        stage = self._stage
        scorer = self._scorers.scorer(stage.is_tiled)
        calls = [
            Call(
                job.rows,
                self._chunk_rows(scorer, job),
                partial(_prepare, job, hidden, batch),
            )
            for job in jobs
        ]
        if scorer.is_sharded:
            score = partial(score_shards, scorer, calls, stage)
            return score() if stage.is_warming_up else run_or_exit(score)
        return [
            stage.attempt_ever_smaller(partial(_score, scorer, call), call.chunk_rows)
            for call in calls
        ]

    def _columns(
        self, job: Job, scores: Scores, hidden: torch.Tensor, batch: InputBatch
    ) -> dict[str, torch.Tensor]:
        columns = {name: getattr(scores, name) for name in job.output.columns}
        if job.output.hidden_bytes:
            each, width = job.output.num_targets, self._stage.shapes.head.hidden_size
            rows = [
                hidden[rows.start : rows.stop, None, :width].expand(-1, each, -1)
                for rows in _positions_in_step(job.spans, batch)
            ]
            states = torch.cat(rows).flatten(0, 1).to(self._scorers.hidden_dtype)
            columns["hidden_states"] = states.view(torch.float32)
        return columns

    def _chunk_rows(self, scorer: Scorer, job: Job) -> int:
        """The job's chunk, or another if it was planned for a head since patched."""
        stage, shape = self._stage, scorer.shape
        if shape.tiled == stage.shapes.head.tiled:
            return job.chunk_rows
        rows, top_k = job.rows, job.output.top_k
        room: float = scoring_bytes(stage.shapes.head, rows, job.chunk_rows, top_k)
        # Unless the worker had to shrink the plan, the rest of the budget is free too.
        if (plan := stage.plan) is not None and plan is stage.sent_plan:
            results = plan.load.result_bytes * stage.shapes.steps_in_flight
            room = max(room, plan.budget_bytes - results)

        def cost(chunk_rows: int) -> int:
            return PATCHED_HEAD_COPIES * scoring_bytes(shape, rows, chunk_rows, top_k)

        preferred = min(full_speed_rows(shape, top_k), job.chunk_rows)
        chunk_rows = largest_chunk(preferred, cost, room)
        stage.raise_estimate(cost(chunk_rows))
        return chunk_rows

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
        targets = np.zeros(rows_in(spans, Output(top_k)), np.int32)
        job = Job(Output(top_k), spans, full_speed_rows(head, top_k), targets)
        return (job,) if spans else ()


def _score(scorer: Scorer, call: Call, chunk_rows: int) -> Scores:
    with together(scorer.ranks):
        hidden, query = call.prepare()
    return scorer.score(hidden, query, chunk_rows)


def _prepare(
    job: Job, hidden: torch.Tensor, batch: InputBatch
) -> tuple[torch.Tensor, Query]:
    positions = _positions_in_step(job.spans, batch)
    if len(positions) == job.output.num_targets == 1:
        hidden, positions = hidden[positions[0].start : positions[0].stop], []
    return hidden, _upload(job, positions, hidden.device)


def _positions_in_step(spans: tuple[Span, ...], batch: InputBatch) -> list[range]:
    """Where each span's rows are among the step's hidden states."""
    offsets = batch.query_start_loc_np[: len(batch.req_ids)]
    offsets = offsets - batch.num_computed_prefill_tokens_np
    offset_of = dict(zip(batch.req_ids, offsets.tolist(), strict=True))
    return [
        range(offset_of[req_id] + start, offset_of[req_id] + end)
        for req_id, start, end in spans
    ]


def _upload(job: Job, positions: list[range], device: torch.device) -> Query:
    """The job's arrays on the device. They go as one, since each copy is a launch."""
    assert job.targets is not None
    output, rows = job.output, len(job.targets)
    parts = {"targets": job.targets}
    if positions:
        each = [np.arange(r.start, r.stop) for r in positions]
        parts["positions"] = np.concatenate(each).repeat(output.num_targets)
    if job.given_ids is not None:
        parts["given_ids"] = job.given_ids.ravel()
    if job.temperatures is not None:
        # Two float32 travel in each int64.
        pairs = np.resize(job.temperatures.astype(np.float32), rows + rows % 2)
        parts["temperatures"] = pairs.view(np.int64)
    packed = np.concatenate(list(parts.values()), dtype=np.int64)
    sizes = [len(part) for part in parts.values()]
    pieces = async_tensor_h2d(packed, device=device).split_with_sizes(sizes)
    sent = dict(zip(parts, pieces, strict=True))
    given_ids, temperatures = sent.get("given_ids"), sent.get("temperatures")
    return Query(
        sent["targets"],
        output.top_k,
        None if given_ids is None else given_ids.view(rows, output.num_given),
        None if temperatures is None else temperatures.view(torch.float32)[:rows],
        output.entropy,
        output.raw_logits,
        sent.get("positions"),
    )

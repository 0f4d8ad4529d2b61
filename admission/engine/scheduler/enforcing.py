"""Enforce mode: sends each step's plan, joins the rows that return, redoes the rest."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from admission import headroom
from admission.controller import refusals
from admission.controller.claims import Claim
from admission.controller.plan import Job, StepPlan
from admission.cost.host import engine_host_bytes
from admission.engine.messages import column_key, request_error, send_plan
from admission.engine.scheduler.capping import CappingScheduler
from admission.reuse.cache import Columns
from admission.reuse.sheet import ScoreSheet


class Part(NamedTuple):
    """A sheet's share of a step. It outlives an abort: others may await its rows."""

    request: Request
    sheet: ScoreSheet
    attempt: int
    rows: range
    # The step yields the first new token, and the scores must leave with it.
    is_last: bool


class Step(NamedTuple):
    parts: tuple[Part, ...] = ()
    is_floor: bool = False
    jobs: tuple[Job, ...] = ()


class EnforcingScheduler(CappingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sheets: dict[str, ScoreSheet] = {}
        self._host_bytes = headroom.free_host_bytes()
        # By the id of their output, which is pickled and so cannot carry them.
        self._steps_in_flight: dict[int, Step] = {}

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self.controller.is_plain(self._most_sample_rows()):
            output = super().schedule(*args, **kwargs)
            if output.num_scheduled_tokens and self._reading_is_due():
                self._send(output, self._plain_plan(output), ())
            return output

        with self._capped():
            output = super().schedule(*args, **kwargs)
        self._fail_refused()
        if output.num_scheduled_tokens:
            claims = self._scheduled_claims(output)
            plan, parts = self.controller.plan(claims), self._parts(claims)
            if self._reading_is_due() or parts or self.controller.is_tight(plan.load):
                self._send(output, plan, parts)
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        step = self._steps_in_flight.pop(id(scheduler_output), Step())
        report = self._read_report(model_runner_output)
        self._scored = _take_columns(step.jobs, model_runner_output)
        for part in step.parts:
            self._collect(part, model_runner_output, step.is_floor)
        if report and report.sampling_failed:
            self._drop_tokens(model_runner_output, step.is_floor)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._note_first_tokens(scheduler_output)
        return outputs

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        is_ready = super()._handle_blocked_waiting_request(request)
        return is_ready and request.request_id not in self.grammar_compile_error_reqs

    def _track(self, request: Request) -> None:
        super()._track(request)
        req_id = request.request_id
        if rows := self._rows_to_score.get(req_id):
            top_k = self.controller.tickets[req_id].demand.top_k
            # The host gate refuses sooner, but not every front end has one.
            if (needed := engine_host_bytes(len(rows), top_k)) > self._host_bytes:
                refusal = refusals.result_too_large(needed, self._host_bytes)
                self.controller.refuse(req_id, refusal)
            # With no profile, the worker has vLLM's scorer, which joins its own rows.
            if self._settings.profile:
                self._sheets[req_id] = ScoreSheet(rows.start, rows.stop, top_k)
        self._fail_refused()

    def _end_scoring(self, req_id: str) -> None:
        super()._end_scoring(req_id)
        self._sheets.pop(req_id, None)

    def _unscored_rows(self, req_id: str) -> range | None:
        if sheet := self._sheets.get(req_id):
            return range(sheet.planned, sheet.end_row)
        return super()._unscored_rows(req_id)

    def _parts(self, claims: list[Claim]) -> tuple[Part, ...]:
        parts = []
        for claim in claims:
            if claim.is_prefill and (sheet := self._sheets.get(claim.req_id)):
                request = self.requests[claim.req_id]
                rows = range(sheet.planned, sheet.planned + claim.scoring_rows)
                sheet.planned = rows.stop
                is_last = request.num_computed_tokens >= request.num_prompt_tokens
                parts.append(Part(request, sheet, sheet.attempt, rows, is_last))
        return tuple(parts)

    def _send(
        self, output: SchedulerOutput, plan: StepPlan, parts: tuple[Part, ...]
    ) -> None:
        jobs = tuple(map(self._with_inputs, plan.jobs))
        send_plan(output, replace(plan, jobs=jobs))
        self._steps_in_flight[id(output)] = Step(parts, plan.is_floor, plan.jobs)
        self._note_reading()

    def _with_inputs(self, job: Job) -> Job:
        targets, given_ids = [], []
        for req_id, start, end in job.spans:
            request = self.requests[req_id]
            targets += request.all_token_ids[start + 1 : end + 1]
            if job.output.num_given:
                params = request.sampling_params
                first = params.prompt_logprob_start or 0
                given_ids.append(
                    params.prompt_logprob_token_ids[start - first : end - first]
                )
        return replace(
            job,
            targets=np.array(targets, np.int32),
            given_ids=np.concatenate(given_ids, dtype=np.int32) if given_ids else None,
        )

    def _collect(self, part: Part, output: ModelRunnerOutput, is_floor: bool) -> None:
        request, sheet, attempt, rows, is_last = part
        columns = self._scored.get(request.request_id)
        if attempt != sheet.attempt:
            return
        reused_rows = sheet.catch_up(rows.start)
        self.tally.count("scored_rows", "cache", amount=reused_rows)
        if sheet.filled < rows.start:  # a sibling's rows never came
            sheet.rewind(sheet.filled)
            self._redo(request)
        elif rows and columns is None:
            sheet.rewind(sheet.filled)
            self._redo_after_failure(request, sheet.filled, is_floor)
        else:
            if columns is not None:
                sheet.append(columns)
                self.tally.count("scored_rows", "computed", amount=len(rows))
            if is_last:
                _put_columns(request, sheet.columns, output)

    def _drop_tokens(self, output: ModelRunnerOutput, is_floor: bool) -> None:
        for req_id, tokens in zip(
            output.req_ids, output.sampled_token_ids, strict=True
        ):
            if tokens and (request := self.requests.get(req_id)):
                self._redo_after_failure(request, request.num_tokens, is_floor)

    def _redo_after_failure(
        self, request: Request, position: int, is_floor: bool
    ) -> None:
        # A step that was already in flight when the last one failed does not count.
        is_dropped = request.num_stale_output_tokens and request.drop_stale_output
        if not request.is_finished() and not is_dropped:
            self.controller.note_failure(request.request_id, position, is_floor)
            self._fail_refused()
        self._redo(request)

    def _redo(self, request: Request) -> None:
        """Preempt the request, and drop the tokens of its steps in flight."""
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        request.drop_stale_output = True

    def _fail_refused(self) -> None:
        # vLLM finishes these with their error once any step has returned.
        errors: dict[str, RequestError] = self.grammar_compile_error_reqs
        for req_id, refusal in self.controller.take_refusals().items():
            errors[req_id] = request_error(refusal)


def _take_columns(
    jobs: tuple[Job, ...], output: ModelRunnerOutput
) -> dict[str, Columns]:
    """Each request's rows, which vLLM must not find before they are whole."""
    tensors, found = output.prompt_token_id_logprobs_dict, {}
    for index, job in enumerate(jobs):
        keys = [column_key(index, name) for name in job.output.columns]
        if keys[0] in tensors:
            columns, row = [tensors.pop(key).numpy() for key in keys], 0
            for req_id, start, end in job.spans:
                found[req_id] = tuple(c[row : row + end - start] for c in columns)
                row += end - start
    return found


def _put_columns(request: Request, columns: Columns, output: ModelRunnerOutput) -> None:
    params, req_id = request.sampling_params, request.request_id
    tensors = [torch.from_numpy(column) for column in columns]
    if params.prompt_logprobs is not None:
        output.prompt_logprobs_dict[req_id] = LogprobsTensors(*tensors[:3])
    if params.prompt_logprob_token_ids is not None:
        output.prompt_token_id_logprobs_dict[req_id] = tensors[-1]

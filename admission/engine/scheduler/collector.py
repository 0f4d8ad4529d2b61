"""When a step returns: its rows are stored, joined and handed to vLLM."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from admission.controller.controller import Controller
from admission.controller.plan import StepPlan
from admission.engine import messages
from admission.engine.scheduler.recovery import Recovery
from admission.metrics.tally import Tally
from admission.reuse.lender import Lender
from admission.reuse.run import Columns, Run
from admission.reuse.sheet import ScoreSheet


class Step(NamedTuple):
    """What we keep of a step until its output returns."""

    scheduled: SchedulerOutput
    plan: StepPlan
    # The run of each scoring request. It outlives an abort, as others may await it.
    runs: dict[str, Run]
    # Those whose prompt ends here: their scores must leave with the first new token.
    finishing: list[str]
    # In observe mode, the estimate for vLLM's own sampling stage.
    stock_bytes: int = 0


class Collector:
    def __init__(
        self,
        requests: Mapping[str, Request],
        controller: Controller,
        lender: Lender,
        recovery: Recovery,
        tally: Tally,
    ) -> None:
        self._requests, self._controller, self._lender = requests, controller, lender
        self._recovery, self._tally = recovery, tally

    def collect(
        self, step: Step, result: messages.StepResult | None, output: ModelRunnerOutput
    ) -> None:
        """Store the step's rows, and put finished prompts' scores in its output."""
        with_nan = [
            req_id
            for index in range(len(step.plan.jobs))
            for req_id in self._store_rows(
                step, index, result.arrays(index) if result else {}
            )
        ]
        if with_nan:
            self._recovery.after_nan({i: step.runs[i] for i in with_nan})
        for req_id in step.finishing:
            if sheet := self._sheet_on(req_id, step.runs[req_id]):
                self._hand_over(self._requests[req_id], sheet, output)

    def end_finished(self, step: Step) -> None:
        """A request's scores leave with its first token. After that it only decodes."""
        for req_id in step.finishing:
            request = self._requests.get(req_id)
            sheet = self._controller.sheet_of(req_id)
            if request and sheet and request.num_output_tokens:
                self._lender.close(sheet)
                self._controller.end_scoring(req_id)
                request.prefix_cache_hit_limit = request.get_prefix_cache_hit_limit()

    def _store_rows(self, step: Step, index: int, columns: Columns) -> list[str]:
        """Gives the requests that got a NaN."""
        job, with_nan = step.plan.jobs[index], []
        has_nan = bool(columns) and _has_nan(columns)
        for (req_id, start, end), rows in job.span_rows():
            if (run := step.runs[req_id]).has_failed:
                continue
            if columns:
                own = {name: values[rows] for name, values in columns.items()}
                run.fill(own)
                self._tally.count("scored_rows", "computed", amount=end - start)
                with_nan += [req_id] * (has_nan and _has_nan(own))
                continue
            run.has_failed = True
            if self._sheet_on(req_id, run):
                request, is_floor = self._requests[req_id], step.plan.is_floor
                self._recovery.after_failure(request, run.filled, is_floor)
        return with_nan

    def _hand_over(
        self, request: Request, sheet: ScoreSheet, output: ModelRunnerOutput
    ) -> None:
        if sheet.drop_failed_rows(all_are_due=True):  # a lender's step failed
            self._recovery.redo(request)
            return
        columns = sheet.joined()
        if sheet.has_borrowed and _has_nan(columns):
            self._recovery.after_nan({request.request_id: sheet.run})
        else:
            messages.put_scores(output, request, columns)

    def _sheet_on(self, req_id: str, run: Run) -> ScoreSheet | None:
        """None if the request has ended, or been redone, since it began this run."""
        sheet = self._controller.sheet_of(req_id)
        return sheet if sheet and sheet.run is run else None


def _has_nan(columns: Columns) -> bool:
    # One NaN among a row's logits makes all its logprobs NaN.
    return bool(np.isnan(columns["logprobs"][:, 0].sum()))

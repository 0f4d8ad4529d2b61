"""Observe mode: vLLM schedules and scores as ever, and the controller only counts."""

import logging
import math
from collections import deque
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from admission.controller.claims import Claim
from admission.controller.plan import StepPlan, StepReport
from admission.cost.step import stock_step_bytes
from admission.engine.messages import send_plan
from admission.engine.scheduler.tracking import TrackingScheduler
from admission.policy.sizes import format_size

logger = logging.getLogger("vllm.admission")

WARNING_INTERVAL_SECONDS = 10.0


class ObservingScheduler(TrackingScheduler):
    """Decisions and chunks are what enforcing would choose. Peaks are vLLM's own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._warned_at = -math.inf
        self._stock_estimates: deque[int] = deque()

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        if not output.num_scheduled_tokens:
            return output
        if self.controller.is_plain(self._most_sample_rows()):
            if self._reading_is_due():
                self._watch(output, self._plain_plan(output))
            return output

        claims = self._scheduled_claims(output)
        self.controller.plan(self._would_grant(claims))
        self.controller.take_refusals()
        load = self.controller.load_of(claims)
        self.tally.count("scored_rows", "computed", amount=load.scoring_rows)
        if self._reading_is_due() or self.controller.is_tight(load):
            self._watch(output, StepPlan(load, load.sample_rows))
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        self._read_report(model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._note_first_tokens(scheduler_output)
        return outputs

    def _watch(self, output: SchedulerOutput, plan: StepPlan) -> None:
        shapes, tokens = self.controller.shapes, output.total_num_scheduled_tokens
        needed_bytes = stock_step_bytes(shapes, plan.load, tokens)
        self._warn_of_risk(needed_bytes)
        self._note_reading()
        if self._settings.profile:
            self._stock_estimates.append(needed_bytes)
            send_plan(output, plan)

    def _learn(self, report: StepReport) -> None:
        super()._learn(report._replace(estimated_bytes=self._stock_estimates.popleft()))

    def _would_grant(self, claims: list[Claim]) -> list[Claim]:
        self.controller.open_step(())
        granted = []
        for claim in claims:
            if (rows := self.controller.grant(claim)) is None:
                self.controller.end_wait(claim.req_id)  # it runs all the same
            else:
                granted.append(claim._replace(scoring_rows=rows))
        return granted

    def _warn_of_risk(self, needed: int) -> None:
        headroom = self.controller.budget.headroom_bytes
        if (
            needed > headroom
            and self._clock() - self._warned_at > WARNING_INTERVAL_SECONDS
        ):
            self._warned_at = self._clock()
            logger.warning(
                "vllm-admission: vLLM's sampling stage needs %s for the next step and "
                "%s is free, which may end the engine; mode: enforce would prevent it",
                format_size(needed),
                format_size(int(headroom)),
            )

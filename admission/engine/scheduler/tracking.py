"""What both modes do: follow the requests, plan the steps and read the reports."""

import logging
import time
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from admission.controller.budget import Budget
from admission.controller.claims import Claim, Demand, Ticket
from admission.controller.controller import Controller
from admission.controller.plan import StepPlan, StepReport
from admission.engine.messages import REPORT_KEY
from admission.engine.scheduler import demands
from admission.engine.settings import settings_of
from admission.engine.tags import take_tags
from admission.metrics.tally import Tally
from admission.policy.sizes import format_size

logger = logging.getLogger("vllm.admission")

# Plain steps carry no plan, except for one in this many, which reads the headroom.
READING_INTERVAL_STEPS = 32


class TrackingScheduler(VllmScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = settings_of(self.vllm_config)
        assert settings is not None
        self._settings = settings
        self._clock = time.monotonic
        parallel = self.parallel_config
        if (
            parallel.distributed_executor_backend == "external_launcher"
            and parallel.world_size > 1
        ):
            # Each rank has its own scheduler, and all must decide alike.
            self._clock = lambda: 0.0

        if profile := settings.profile:
            shapes = profile.shapes
            budget = Budget(profile.headroom_bytes, profile.reserve_bytes)
        else:
            shapes, budget = demands.shapes_from_config(self.vllm_config), Budget()
        self.tally = Tally()
        policy = settings.policy_source.policy
        self.controller = Controller(shapes, policy, budget, self.tally, self._clock)
        # The rows of each request whose scores have yet to be sent.
        self._rows_to_score: dict[str, range] = {}
        self._steps_until_reading = self._rows_at_reading = 0
        self._log_start_up()

    def tick(self) -> None:
        """Follow the policy file and refresh the gauges."""
        source = self._settings.policy_source
        if result := source.poll(self._clock()):
            self.tally.count("policy_reloads", result)
            self.controller.policy = source.policy
        self.controller.set_gauges()

    def note_headroom(self, headroom_bytes: int) -> None:
        self.controller.learn(StepReport(headroom_bytes))

    def weights_changed(self) -> None:
        """Nothing that was computed before now may be reused."""
        self._steps_until_reading = 0

    def add_request(self, request: Request) -> None:
        if not self.requests:
            self._wake()
        is_new = request.request_id not in self.requests
        super().add_request(request)
        if is_new:
            self._track(request)

    def _update_request_as_session(self, session: Request, update: Any) -> bool:
        if updated := super()._update_request_as_session(session, update):
            self._untrack(session.request_id)
            self._track(session)
        return updated

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._untrack(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _wake(self) -> None:
        """Anything may have happened while the engine was idle."""
        self._steps_until_reading = 0
        if self._settings.profile is None:
            self.tick()  # no engine core does it for us

    def _track(self, request: Request) -> None:
        vocab_size = self.controller.shapes.head.vocab_size
        if request.sampling_params:
            take_tags(request.sampling_params)
        demand = demands.demand_of(request.sampling_params, vocab_size)
        ticket = Ticket(demand, priority=request.priority, arrival=request.arrival_time)
        if demand.outputs and (rows := demands.rows_to_score(request)):
            self._rows_to_score[request.request_id] = rows
            ticket.min_rows = demands.min_step_rows(self, request)
        elif demand.outputs:
            ticket.demand = Demand(demand.sampling)
        self.controller.admit(request.request_id, ticket)

    def _untrack(self, req_id: str) -> None:
        self._end_scoring(req_id)
        if req_id in self.controller.tickets:
            self.controller.forget(req_id)

    def _end_scoring(self, req_id: str) -> None:
        if self._rows_to_score.pop(req_id, None):
            self.controller.end_scoring(req_id)

    def _most_sample_rows(self) -> int:
        return min(len(self.requests), self.max_num_running_reqs) * (
            1 + self.num_spec_tokens
        )

    def _reading_is_due(self) -> bool:
        self._steps_until_reading -= 1
        # A step like the last ones finds its memory in the allocator's cache.
        has_grown = len(self.running) > 2 * self._rows_at_reading
        return self._steps_until_reading < 0 or has_grown

    def _note_reading(self) -> None:
        self._steps_until_reading = READING_INTERVAL_STEPS
        self._rows_at_reading = len(self.running)

    def _plain_plan(self, output: SchedulerOutput) -> StepPlan:
        drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        return self.controller.plain_plan(len(output.num_scheduled_tokens) + drafts)

    def _unscored_rows(self, req_id: str) -> range | None:
        return self._rows_to_score.get(req_id)

    def _claim(self, request: Request, position: int, num_tokens: int) -> Claim:
        """What `num_tokens` from `position` on would ask of the sampling stage."""
        end, first_row, scoring_rows = position + num_tokens, 0, 0
        if rows := self._unscored_rows(request.request_id):
            first_row = max(rows.start, position)
            scoring_rows = max(min(rows.stop, end) - first_row, 0)
        drafts = max(end - request.num_tokens - request.num_output_placeholders, 0)
        is_prefill = position < request.num_prompt_tokens
        is_new = request.status == RequestStatus.WAITING
        return Claim(
            request.request_id, scoring_rows, first_row, 1 + drafts, is_prefill, is_new
        )

    def _scheduled_claims(self, output: SchedulerOutput) -> list[Claim]:
        claims = []
        for req_id, num_tokens in output.num_scheduled_tokens.items():
            request = self.requests[req_id]
            claim = self._claim(
                request, request.num_computed_tokens - num_tokens, num_tokens
            )
            drafts = output.scheduled_spec_decode_tokens.get(req_id)
            claims.append(
                claim._replace(sample_rows=1 + len(drafts)) if drafts else claim
            )
        return claims

    def _read_report(self, output: ModelRunnerOutput) -> StepReport | None:
        """Takes the report out of the output, where vLLM must not find it."""
        if REPORT_KEY not in output.prompt_token_id_logprobs_dict:
            return None
        report = StepReport(
            *output.prompt_token_id_logprobs_dict.pop(REPORT_KEY).tolist()
        )
        self._learn(report)
        return report

    def _learn(self, report: StepReport) -> None:
        self.controller.learn(report)
        if report.estimated_bytes:
            self.tally.observe("step_estimated_bytes", report.estimated_bytes)
            self.tally.observe("step_measured_bytes", report.measured_bytes)
        if report.scoring_microseconds:
            self.tally.count(
                "scoring_seconds", amount=report.scoring_microseconds / 1e6
            )

    def _note_first_tokens(self, output: SchedulerOutput) -> None:
        """A request's scores have left with its first token."""
        for req_id in output.num_scheduled_tokens if self._rows_to_score else ():
            if (
                req_id in self._rows_to_score
                and self.requests[req_id].num_output_tokens
            ):
                self._end_scoring(req_id)

    def _log_start_up(self) -> None:
        controller = self.controller
        if self._settings.profile is None:
            logger.warning(
                "vllm-admission: no worker has reported, because the config did not "
                "come from EngineArgs; only memory.budget bounds a step"
            )
            return
        logger.info(
            "vllm-admission: %s mode, %s of headroom, %s a step, chunks of %d rows "
            "through %s, async scheduling %s",
            controller.policy.mode,
            format_size(int(controller.budget.headroom_bytes)),
            format_size(int(controller.budget_bytes)),
            controller.usual_chunk_rows(),
            "the tiled scorer" if controller.shapes.head.tiled else "compute_logits",
            "on" if self.scheduler_config.async_scheduling else "off",
        )

"""`admission.Scheduler`: vLLM's scheduler, under a memory budget and with reuse."""

import logging
import time
from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from admission import headroom
from admission.controller import refusals
from admission.controller.plan import StepReport
from admission.controller.record import Claim
from admission.cost.host import engine_host_bytes
from admission.cost.step import stock_step_bytes
from admission.engine import messages, parameters, versions
from admission.engine.scheduler import startup, translate
from admission.engine.scheduler.collector import Collector, Step
from admission.engine.scheduler.cutter import Cutter
from admission.engine.scheduler.parking import Parking
from admission.engine.scheduler.recovery import Recovery
from admission.engine.scheduler.scoring_requests import ScoringRequests
from admission.engine.scheduler.timekeeper import Timekeeper
from admission.metrics.tally import Tally
from admission.metrics.traffic_log import TrafficLog
from admission.reuse.run import Run

logger = logging.getLogger("vllm.admission")

TICK_SECONDS = 1.0
# A step stops looking once it has passed over this many waiting requests, so that
# its time does not grow with the queue. Fewer, while that time delays others' tokens.
MAX_PASSED_OVER, MAX_PASSED_OVER_IF_PACED = 256, 32


class Scheduler(VllmScheduler):
    """Keeps each step's sampling stage within the memory that is really free.

    vLLM still chooses what runs. Where its choice would not fit, a step gets
    smaller chunks; failing that, a prompt is split or decodes take turns; failing
    that, a request is deferred while others pass it. The oldest request is never
    deferred for long. Only a request that could not be served alone, or has
    waited past `queue.max_wait`, is refused.

    A scoring request resumes where it parts from a prompt that is already scored.

    If the policy asks for it, prefill is also cut to a target for the gap between
    decoding requests' tokens, and callers take turns.

    Observe mode makes and counts the same decisions, and applies none.
    """

    waiting: RequestQueue
    max_num_active_reqs: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(startup.on_top_of_base(cls, *args, **kwargs))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._parking = Parking()
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self._settings = settings = startup.settings_for(config)
        self._enforces = settings.policy_source.policy.mode == "enforce"
        # If not, vLLM's scorer computes and joins every row, and nothing is borrowed.
        self._has_our_scorer = self._enforces and settings.profile is not None
        self._limits = limits = startup.limits_of(self)
        self._scoring_rules = startup.scoring_rules_of(self)
        self.tally = tally = Tally()
        self.controller = controller = startup.build_controller(config, settings, tally)
        self._sheet_of = controller.sheet_of
        self._kv = kv = startup.build_kv_blocks(self)
        self.lender = lender = startup.build_lender(config, settings, kv.ledger)
        self._scoring = ScoringRequests(limits, lender, kv, tally, not self._enforces)
        # By the id of their output, which is pickled and so cannot carry them.
        self._steps_in_flight: dict[int, Step] = {}
        self._recovery = Recovery(
            self.requests,
            controller,
            lender,
            kv,
            self._preempt_and_drop,
            lambda: (step.scheduled for step in self._steps_in_flight.values()),
        )
        self._collector = Collector(
            self.requests, controller, lender, self._recovery, tally
        )
        self._time = Timekeeper(limits, controller, tally)
        self.waiting = self._time.follow_policy(self.waiting)
        self._identity = startup.identity(settings)
        self._ticked_at = time.monotonic()
        self._traffic = TrafficLog(tally, envs.VLLM_LOG_STATS_INTERVAL, self._ticked_at)
        tally.set("policy_last_reload_successful", True)
        self._host_bytes = headroom.free_host_bytes()
        self._vllm_clip = getattr(super(), versions.CLIP_CUT)
        self._vllm_plan_items = getattr(super(), versions.PLAN_ENCODER_INPUTS)

        # The rest holds only while a step is being scheduled.
        self._is_plain = True
        self._cutter: Cutter | None = None  # None if no limit can bind
        self._passes_left = 0

    # Requests come and go.

    def add_request(self, request: Request) -> None:
        if not self.requests:  # the policy may have changed while the engine was idle
            self._tick_if_due()
        if request.request_id not in self.requests:
            self._track(request)
        super().add_request(request)

    def _update_request_as_session(self, session: Request, update: Any) -> bool:
        if updated := super()._update_request_as_session(session, update):
            self._untrack(session)
            self._track(session)
        return updated

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        if self._enforces and self._limits.has_priorities:
            self._kv.evict_unwritten(request)
        super()._preempt_request(request, *args, **kwargs)
        if sheet := self._sheet_of(request.request_id):
            self.lender.stop(sheet)
            if not self._has_our_scorer:
                sheet.start_over()

    def _preempt_and_drop(self, request: Request) -> None:
        self.running.remove(request)
        self._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if self._time.turns is not None:
            self._time.turns.forget(request)
        self._untrack(request)
        has_scored = self._enforces and request.prefix_cache_hit_limit is not None
        held = self._kv.unhashed_blocks(request) if has_scored else ()
        result = super()._free_request(request, *args, **kwargs)
        self._kv.evict_last(held)
        return result

    def _track(self, request: Request) -> None:
        trust, now = self.lender.trust, self.current_step
        record = translate.record_for(
            request, self._scoring_rules, self._limits, trust, now
        )
        self.controller.track(request.request_id, record)
        # A Python front end refuses these sooner. The Rust one does not.
        params, length = request.sampling_params, request.num_prompt_tokens
        if (
            self._enforces
            and params
            and (fault := parameters.first_fault(params, length, self.vllm_config))
        ):
            message = fault.args[0].removeprefix(messages.ERROR_PREFIX)
            refusal = refusals.Refusal("parameter", message, retryable=False)
            self.controller.refuse(request.request_id, refusal)
        if sheet := record.sheet:
            self.lender.note_arrival(sheet)
            # The host gate refuses sooner, but not every front end has one.
            rows = sheet.prompt.end_row - sheet.prompt.first_row
            output = sheet.prompt.output
            if (needed := engine_host_bytes(rows, output)) > self._host_bytes:
                refusal = refusals.result_too_large(needed, self._host_bytes)
                self.controller.refuse(request.request_id, refusal)
            if output.hidden_bytes not in (0, self.controller.shapes.hidden_bytes):
                self.controller.refuse(request.request_id, refusals.NO_HIDDEN_STATES)
        self._fail_refused()

    def _untrack(self, request: Request) -> None:
        if record := self.controller.records.get(request.request_id):
            if record.sheet:
                self.lender.close(record.sheet)
                self._parking.forget(request.request_id)
            self.controller.forget(request.request_id)

    def get_request_counts(self) -> tuple[int, int]:
        num_running, num_waiting = super().get_request_counts()
        return num_running, num_waiting + len(self._parking)

    def set_pause_state(self, pause_state: PauseState) -> None:
        super().set_pause_state(pause_state)
        if pause_state != PauseState.PAUSED_NEW:
            self._parking.end_pause()
            return
        sheets = {r: s for r in self.waiting if (s := self._sheet_of(r.request_id))}
        # vLLM's scan stops at a request whose borrowed state is still being computed.
        is_stopped = any(s.loan and s.loan.position for s in sheets.values())
        behind, most = sheets if is_stopped else (), self._limits.max_requests
        for request in self._parking.drain(
            behind, most, self.waiting, self.kv_holding_waiting
        ):
            if sheet := self._sheet_of(request.request_id):
                sheet.may_wait = False
        for request in self.waiting:  # or memory is kept for one that cannot run
            self.controller.end_wait(request.request_id)

    # A step is scheduled.

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        controller, limits = self.controller, self._limits
        pacer, turns = self._time.pacer, self._time.turns
        num_reqs = min(len(self.requests), limits.max_requests)
        sample_rows = num_reqs * (1 + limits.num_drafts)
        is_plain = controller.is_plain(sample_rows)
        if is_plain and pacer is None and turns is None:
            return super().schedule(*args, **kwargs)

        now = self.current_step + 1
        self._parking.open_step(self._scoring.open_step(now), self.waiting)
        is_short = not (is_plain or controller.has_room(sample_rows, limits.max_tokens))
        self._open_step(now, is_short)
        self._is_plain, max_num_active_reqs = is_plain, self.max_num_active_reqs
        try:
            output = super().schedule(*args, **kwargs)  # calls the hooks below
        finally:
            self.max_num_active_reqs = max_num_active_reqs
            self._is_plain, self._cutter = True, None
        self._parking.close_step(
            output.num_scheduled_tokens, self.waiting, self.kv_holding_waiting
        )
        if pacer is not None:
            pacer.close_step(output)
        if turns is not None:
            is_full = len(self.running) >= max_num_active_reqs
            is_full |= versions.ran_out_of_kv(self)
            turns.close_step(output, self.requests, now, is_full)
        if output.num_scheduled_tokens and not is_plain:
            self._plan_step(output, is_short)
        self._scoring.close_step(is_idle=not self.running)
        self._fail_refused()
        return output

    def _open_step(self, now: int, is_short_of_memory: bool) -> None:
        """Find which limits may bind in this step."""
        pacer, turns, running = self._time.pacer, self._time.turns, self.running
        must_give_way = turns is not None and turns.open_step(running, now)
        is_paced = pacer is not None and pacer.open_step(running)
        if is_short_of_memory:
            due = [r for r in running if not self._needs_no_more_steps(r)]
            claims = translate.running_claims(due, self.controller, self._limits, now)
            self.controller.open_step(claims, has_turns=turns is not None)
        self._passes_left = MAX_PASSED_OVER_IF_PACED if is_paced else MAX_PASSED_OVER
        if is_paced or is_short_of_memory or must_give_way:
            self._cutter = Cutter(
                self._limits,
                self._enforces,
                pacer if is_paced else None,
                self.controller if is_short_of_memory else None,
                turns if must_give_way else None,
            )

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Whether a waiting request may be tried. If so, find what it can borrow."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        if self._enforces and request.request_id in self.grammar_compile_error_reqs:
            return False  # it has been refused
        if self._is_plain or (sheet := self._sheet_of(request.request_id)) is None:
            return True
        if request.num_stale_output_tokens and not request.drop_stale_output:
            return True  # vLLM holds it back until its last step has returned

        if not self._scoring.must_hold_back():
            if self._scoring.may_start(sheet, len(self.requests)):
                return True
            if not self._parking.is_draining(request):
                self._parking.park(request)
        self.controller.end_wait(request.request_id)  # it no longer waits for memory
        self._pass_over()
        return False

    def _get_local_prefix_cache_hit(self, request: Request, *args: Any) -> Any:
        sheet = None if self._is_plain else self._sheet_of(request.request_id)
        if sheet is None or not self._has_our_scorer:
            return super()._get_local_prefix_cache_hit(request, *args)
        return self._kv.longest_hit(
            request, sheet, self.lender.stale_until(sheet), *args
        )

    # vLLM rounds a cut down three times: to Mamba blocks, to multimodal items, and
    # to its own alignment. Our cut goes before each, so that it breaks none of them.

    def _mamba_block_aligned_split(
        self, request: Request, num_tokens: int, *hits: int, **named_hits: int
    ) -> int:
        position = request.num_computed_tokens + sum([*hits, *named_hits.values()])
        if self._cutter:
            # A 0 here would end the scan of the queue, while the last hook skips one.
            num_tokens = self._cutter.cut(request, position, num_tokens) or num_tokens
        sheet = self._sheet_of(request.request_id) if self._has_our_scorer else None
        to_fork = sheet.tokens_to_fork(position, num_tokens) if sheet else 0
        split = super()._mamba_block_aligned_split
        return split(request, to_fork or num_tokens, *hits, **named_hits) or to_fork

    def _plan_encoder_inputs(
        self, request: Request, position: int, num_tokens: int, *args: Any, **kw: Any
    ) -> Any:
        if self._cutter:
            num_tokens = self._cutter.cut(request, position, num_tokens)
        return self._vllm_plan_items(request, position, num_tokens, *args, **kw)

    def _clip_prefill_chunk_end(
        self, request: Request, position: int, num_tokens: int
    ) -> int:
        if cutter := self._cutter:
            num_tokens = cutter.cut(request, position, num_tokens)
        num_tokens = self._vllm_clip(request, position, num_tokens)
        if cutter and not cutter.charge(request, position, num_tokens):
            self._end_scan()
        if cutter and cutter.is_deferred:
            self._pass_over()
            # It is first in turn, so nobody passes it. A pause has no turns.
            if self._time.turns is not None and not self._parking.is_draining(request):
                self._end_scan()
        sheet = None if self._is_plain else self._sheet_of(request.request_id)
        if sheet and num_tokens:
            self._scoring.note_cut(request, sheet, position, position + num_tokens)
        return num_tokens

    if versions.IS_0_35:  # which has other names for them
        _try_schedule_encoder_inputs = _plan_encoder_inputs
        _reserve_prefill_lookahead = _clip_prefill_chunk_end

    def _pass_over(self) -> None:
        self._passes_left -= 1
        if self._passes_left <= 0:
            self._end_scan()

    def _end_scan(self) -> None:
        """vLLM takes no more requests from the queue in this step."""
        self.max_num_active_reqs = 0

    def _plan_step(self, output: SchedulerOutput, is_short_of_memory: bool) -> None:
        """Tell the workers how to sample and score what vLLM has scheduled."""
        claims: list[Claim] = []
        runs: dict[str, Run] = {}
        finishing: list[str] = []
        for req_id, num_tokens in output.num_scheduled_tokens.items():
            request, sheet = self.requests[req_id], self._sheet_of(req_id)
            end = request.num_computed_tokens
            start = end - num_tokens
            claim = translate.claim_of(request, sheet, start, num_tokens)
            if drafts := output.scheduled_spec_decode_tokens.get(req_id):
                claim = claim._replace(sample_rows=1 + len(drafts))
            claims.append(claim)
            if sheet and claim.is_prefill:
                runs[req_id] = self._scoring.advance(request, sheet, start, end)
                sheet.add_own_rows(runs[req_id], claim.scoring_rows)
                if end >= request.num_prompt_tokens:
                    finishing.append(req_id)

        stock_bytes = 0
        if self._enforces:
            plan = self.controller.plan(claims)
            jobs = tuple(translate.with_inputs(job, runs) for job in plan.jobs)
            plan = replace(plan, jobs=jobs)
        else:
            plan = self.controller.observe(claims, is_short_of_memory)
            tokens = output.total_num_scheduled_tokens
            stock_bytes = stock_step_bytes(self.controller.shapes, plan.load, tokens)
            self.controller.warn_if_at_risk(stock_bytes)
        if self._settings.profile and self.controller.is_tight(plan.load):
            messages.send_plan(output, plan)
        step = Step(output, plan, runs, finishing, stock_bytes)
        self._steps_in_flight[id(output)] = step

    # A step returns.

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        output = model_runner_output
        step = self._steps_in_flight.get(id(scheduler_output))
        result = messages.take_result(output)
        report = result and result.report
        if report:
            if step and step.stock_bytes and report.estimated_bytes:
                report = report._replace(estimated_bytes=step.stock_bytes)
            self.controller.learn(report)
        if output.kv_connector_output and output.kv_connector_output.invalid_block_ids:
            self._recovery.after_lost_kv(self.current_step)
        if step:
            self._collect(step, result, output)
        if report and report.sampling_failed:
            self._recovery.drop_tokens(output, bool(step and step.plan.is_floor))
        if step or report:
            self._fail_refused()

        outputs = super().update_from_output(scheduler_output, output)
        if step:
            self._collector.end_finished(step)
        self._time.finish_step(scheduler_output)
        self._tick_if_due()
        return outputs

    def _collect(
        self, step: Step, result: messages.StepResult | None, output: ModelRunnerOutput
    ) -> None:
        # Steps return in order, so any before this one never will.
        steps = list(self._steps_in_flight.values())
        lost = steps[: next(i for i, other in enumerate(steps) if other is step)]
        if not self._has_our_scorer:
            rows = step.plan.load.scoring_rows
            self.tally.count("scored_rows", "computed", amount=rows)
        else:
            if lost_runs := [run for other in lost for run in other.runs.values()]:
                self._recovery.after_lost_kv(self.current_step, lost_runs)
            self._collector.collect(step, result, output)
        for done in (*lost, step):
            del self._steps_in_flight[id(done.scheduled)]

    def _fail_refused(self) -> None:
        # vLLM finishes these with their error once any step has returned.
        for req_id, refusal in self.controller.take_refusals().items():
            if self._enforces:
                error = messages.request_error(refusal)
                self.grammar_compile_error_reqs[req_id] = error

    # What the engine core tells us between steps.

    def _tick_if_due(self) -> None:
        if time.monotonic() - self._ticked_at >= TICK_SECONDS:
            self.tick()

    def tick(self) -> None:
        """Follow the policy file, refresh the gauges, and log the traffic."""
        self._ticked_at = time.monotonic()
        source, lender = self._settings.policy_source, self.lender
        if result := source.poll(self.controller.clock()):
            self.tally.count("policy_reloads", result)
            self.tally.set("policy_last_reload_successful", result == "ok")
            self.controller.policy = source.policy
        cache = self.controller.policy.cache
        if cache.fixed_model and not lender.trust.is_sealed:
            self.model_changed()  # the promise says nothing of the past
        lender.trust.is_promised = cache.fixed_model
        lender.resize(cache.size)
        self.waiting = self._time.follow_policy(self.waiting)

        is_sealed = "true" if lender.trust.is_sealed else "false"
        self.tally.set("info", 1, (*self._identity, is_sealed))
        self.tally.set("cache_bytes", lender.tree.used_bytes)
        self._time.set_gauges(self.running)
        self.controller.set_gauges()
        if self.collect_stats and (line := self._traffic.line(self._ticked_at)):
            engine = self.parallel_config.data_parallel_index
            logger.info("Engine %03d: vllm-admission: %s", engine, line)

    def note_headroom(self, headroom_bytes: int) -> None:
        self.controller.learn(StepReport(headroom_bytes))

    def model_changed(self) -> None:
        """Nothing that was scored before now may be borrowed."""
        self.lender.forget(self.current_step)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        self.model_changed()
        return super().reset_prefix_cache(*args, **kwargs)

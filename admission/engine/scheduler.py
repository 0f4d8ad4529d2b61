"""`admission.Scheduler`: vLLM's scheduler, under a memory budget and with reuse."""

from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from admission import headroom
from admission.controller import refusals
from admission.controller.plan import StepReport
from admission.controller.record import Claim
from admission.cost.host import engine_host_bytes
from admission.cost.step import stock_step_bytes
from admission.engine import messages, recovery, startup, translate, versions
from admission.engine.kv_blocks import KVBlocks
from admission.engine.scoring_requests import ScoringRequests, Step
from admission.engine.sharing import Sharing
from admission.metrics.reporter import Reporter
from admission.metrics.tally import Tally
from admission.reuse.run import Run

# A step stops looking once it has passed over this many waiting requests, so
# that its time does not grow with the queue.
MAX_PASSED_OVER = 256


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

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(startup.on_top_of_base(cls, *args, **kwargs))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = settings = startup.settings_for(self.vllm_config)
        self._enforces = settings.policy_source.policy.mode == "enforce"
        self.tally = Tally()
        self.controller = startup.build_controller(self, settings)
        self._sheet_of = self.controller.sheet_of
        self._kv = KVBlocks(self)
        self.lender = startup.build_lender(self, settings, self._kv.ledger)
        has_our_scorer = self._enforces and settings.profile is not None
        self._scoring = ScoringRequests(self, self.lender, self._kv, has_our_scorer)
        self._identity = startup.identity(settings)
        self.reporter = Reporter(
            self.tally,
            self.tick,
            self.parallel_config.data_parallel_index,
            envs.VLLM_LOG_STATS_INTERVAL if self.collect_stats else None,
        )
        self._sharing = Sharing(self, self._enforces)
        self._host_bytes = headroom.free_host_bytes()
        # By the id of their output, which is pickled and so cannot carry them.
        self._steps_in_flight: dict[int, Step] = {}
        self._vllm_clip = getattr(super(), versions.CLIP_CHUNK)
        self._vllm_plan_items = getattr(super(), versions.PLAN_ENCODER_INPUTS)

        # The rest holds only while a step is being scheduled.
        self._is_plain, self._is_short_of_memory = True, False
        # Whether a chunk may be cut, for memory, for time or for another's turn.
        self._is_capped = False
        self._passed_over = 0

    # Requests come and go.

    def add_request(self, request: Request) -> None:
        if request.request_id not in self.requests:
            self._track(request)
        super().add_request(request)

    def _update_request_as_session(self, session: Request, update: Any) -> bool:
        if updated := super()._update_request_as_session(session, update):
            self._untrack(session)
            self._track(session)
        return updated

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self._scoring.note_preempted(request)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._sharing.forget(request)
        self._untrack(request)
        has_scored = self._enforces and request.prefix_cache_hit_limit is not None
        held = self._kv.unhashed_blocks(request) if has_scored else ()
        result = super()._free_request(request, *args, **kwargs)
        self._kv.evict_last(held)
        return result

    def _track(self, request: Request) -> None:
        record = translate.record_for(request, self, self.lender)
        self.controller.admit(request.request_id, record)
        if sheet := record.sheet:
            # The host gate refuses sooner, but not every front end has one.
            rows = sheet.prompt.end_row - sheet.prompt.first_row
            needed = engine_host_bytes(rows, record.demand.top_k)
            if needed > self._host_bytes:
                refusal = refusals.result_too_large(needed, self._host_bytes)
                self.controller.refuse(request.request_id, refusal)
        self._fail_refused()

    def _untrack(self, request: Request) -> None:
        if request.request_id in self.controller.records:
            self.controller.forget(request.request_id)

    # A step is scheduled.

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        num_reqs = min(len(self.requests), self.max_num_running_reqs)
        sample_rows = num_reqs * (1 + self.num_spec_tokens)
        is_plain, sharing = self.controller.is_plain(sample_rows), self._sharing
        if is_plain and not sharing.is_on:
            return super().schedule(*args, **kwargs)

        self._is_plain, self._passed_over = is_plain, 0
        most_tokens = self.max_num_scheduled_tokens
        self._is_short_of_memory = not (
            is_plain or self.controller.has_room(sample_rows, most_tokens)
        )
        self._is_capped = sharing.open_step() or self._is_short_of_memory
        if self._is_short_of_memory:
            claims = translate.running_claims(self, self.controller.records)
            self.controller.open_step(claims, sharing.has_turns)
        max_num_active_reqs: int = self.max_num_active_reqs
        try:
            output = super().schedule(*args, **kwargs)  # calls the hooks below
            sharing.close_step(output)
            if output.num_scheduled_tokens and not is_plain:
                self._plan_step(output)
        finally:
            self.max_num_active_reqs: int = max_num_active_reqs
            self._is_plain, self._is_capped = True, False
            self._scoring.close_step()
        self._fail_refused()
        return output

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

        if not self._scoring.waits_for_sibling(sheet):
            return True
        self.controller.end_wait(request.request_id)  # it no longer waits for memory
        self._pass_over()
        return False

    def _get_local_prefix_cache_hit(self, request: Request, *args: Any) -> Any:
        sheet = None if self._is_plain else self._sheet_of(request.request_id)
        if sheet is None or not self._scoring.has_our_scorer:
            return super()._get_local_prefix_cache_hit(request, *args)
        return self._kv.longest_hit(request, sheet, self.lender.too_old(sheet), *args)

    # vLLM rounds a chunk down three times: to Mamba blocks, to multimodal items, and
    # to its own alignment. Our cap goes before each, so that it breaks none of them.

    def _mamba_block_aligned_split(
        self, request: Request, num_tokens: int, *hits: int, **named_hits: int
    ) -> int:
        if self._is_capped:
            position = request.num_computed_tokens + sum([*hits, *named_hits.values()])
            # A 0 here would end the scan of the queue, while the last hook skips one.
            num_tokens = self._cap(request, position, num_tokens) or num_tokens
        return super()._mamba_block_aligned_split(
            request, num_tokens, *hits, **named_hits
        )

    def _plan_encoder_inputs(
        self, request: Request, position: int, num_tokens: int, *args: Any, **kw: Any
    ) -> Any:
        if self._is_capped:
            num_tokens = self._cap(request, position, num_tokens)
        return self._vllm_plan_items(request, position, num_tokens, *args, **kw)

    def _clip_prefill_chunk_end(
        self, request: Request, position: int, num_tokens: int
    ) -> int:
        if self._is_capped:
            capped = self._cap(request, position, num_tokens)
            num_tokens = self._vllm_clip(request, position, capped)
            if not self._sharing.settle(request, position, num_tokens):
                self._end_scan()
        else:
            num_tokens = self._vllm_clip(request, position, num_tokens)
        if not self._is_plain and num_tokens:
            self._scoring.note_chunk(request, position, position + num_tokens)
        return num_tokens

    if versions.IS_0_35:  # which has other names for them
        _try_schedule_encoder_inputs = _plan_encoder_inputs
        _reserve_prefill_lookahead = _clip_prefill_chunk_end

    def _cap(self, request: Request, position: int, num_tokens: int) -> int:
        """How many of these tokens there is time, memory and a turn for."""
        num_tokens = self._sharing.cap_to_time(request, position, num_tokens)
        num_tokens = self._cap_to_memory(request, position, num_tokens)
        kept = self._sharing.cap_to_turn(request, position, num_tokens)
        if kept < num_tokens and self._is_short_of_memory:  # hand the rows back
            sheet = self._sheet_of(request.request_id)
            self.controller.grant(translate.claim_of(request, sheet, position, kept))
        return kept

    def _cap_to_memory(self, request: Request, position: int, num_tokens: int) -> int:
        if num_tokens <= 0 or not self._is_short_of_memory:
            return num_tokens
        sheet = self._sheet_of(request.request_id)
        claim = translate.claim_of(request, sheet, position, num_tokens)
        rows = self.controller.grant(claim)
        if rows == claim.scoring_rows or not self._enforces:
            return num_tokens
        if rows is not None:
            return claim.first_row + rows - position
        if request.status != RequestStatus.RUNNING:
            self._pass_over()
            if self._sharing.has_turns:  # it is first in turn, so nobody passes it
                self._end_scan()
        return 0

    def _pass_over(self) -> None:
        self._passed_over += 1
        if self._passed_over >= MAX_PASSED_OVER:
            self._end_scan()

    def _end_scan(self) -> None:
        """vLLM takes no more requests from the queue in this step."""
        self.max_num_active_reqs = 0

    def _plan_step(self, output: SchedulerOutput) -> None:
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
            plan = self.controller.observe(claims, self._is_short_of_memory)
            tokens = output.total_num_scheduled_tokens
            stock_bytes = stock_step_bytes(self.controller.shapes, plan.load, tokens)
            self.controller.warn_if_at_risk(stock_bytes)
        if self._settings.profile and self.controller.is_tight(plan.load):
            messages.send_plan(output, plan)
        self._steps_in_flight[id(output)] = Step(plan, runs, finishing, stock_bytes)

    # A step returns.

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        output = model_runner_output
        self._sharing.finish_step(scheduler_output)
        step = self._steps_in_flight.pop(id(scheduler_output), None)
        report = messages.take_report(output)
        if report:
            if step and step.stock_bytes and report.estimated_bytes:
                report = report._replace(estimated_bytes=step.stock_bytes)
            self.controller.learn(report)
        if output.kv_connector_output and output.kv_connector_output.invalid_block_ids:
            recovery.distrust_borrowed_kv(self)
        if step:
            self._scoring.collect(step, output)
        if report and report.sampling_failed:
            recovery.drop_tokens(self, output, bool(step and step.plan.is_floor))
        if step or report:
            self._fail_refused()

        outputs = super().update_from_output(scheduler_output, output)
        if step:
            self._scoring.end_finished(step)
        self.reporter.after_step(was_plain=step is None, is_last=not self.requests)
        return outputs

    def _fail_refused(self) -> None:
        # vLLM finishes these with their error once any step has returned.
        for req_id, refusal in self.controller.take_refusals().items():
            if self._enforces:
                error = messages.request_error(refusal)
                self.grammar_compile_error_reqs[req_id] = error

    # What the engine core tells us between steps.

    def tick(self) -> None:
        """Follow the policy file and refresh the gauges."""
        source = self._settings.policy_source
        if result := source.poll(self.controller.clock()):
            self.tally.count("policy_reloads", result)
            self.controller.policy = source.policy
        self.lender.resize(self.controller.policy.cache.size)
        self.tally.set("cache_bytes", self.lender.tree.used_bytes)
        is_sealed = "true" if self.lender.is_sealed else "false"
        self.tally.set("info", 1, (*self._identity, is_sealed))
        self._sharing.tick()
        self.controller.set_gauges()

    def note_headroom(self, headroom_bytes: int) -> None:
        self.controller.learn(StepReport(headroom_bytes))

    def model_changed(self) -> None:
        """Nothing that was scored before now may be borrowed."""
        self.lender.forget(self.current_step)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        self.model_changed()
        return super().reset_prefix_cache(*args, **kwargs)

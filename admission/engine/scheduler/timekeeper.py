"""The policy's two keys about time: a gap between tokens, and turns between callers."""

from collections.abc import Sequence

from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue, TalliedRequestQueue
from vllm.v1.request import Request

from admission.controller.controller import Controller
from admission.engine.scheduler.fair_queue import FairQueue, stock_queue
from admission.engine.scheduler.limits import Limits
from admission.engine.scheduler.pacer import Pacer
from admission.metrics.tally import Tally

logger = init_logger("vllm.admission")


class Timekeeper:
    """Has a `Pacer` and a `FairQueue` for as long as the policy asks for them."""

    def __init__(self, limits: Limits, controller: Controller, tally: Tally) -> None:
        self._limits, self._controller, self._tally = limits, controller, tally
        self._enforces = controller.policy.mode == "enforce"
        self.pacer: Pacer | None = None
        self.turns: FairQueue | None = None

    def follow_policy(self, waiting: RequestQueue) -> RequestQueue:
        """Gives the waiting queue that the scheduler is to use from now on."""
        controller, limits = self._controller, self._limits
        target = controller.policy.latency.max_token_gap
        if target and not controller.clock():
            logger.warning_once(
                "vllm-admission: ignoring latency.max_token_gap, since the ranks of "
                "external_launcher must all decide alike and so cannot read a clock"
            )
            target = None
        if target is None:
            self.pacer = None
        elif self.pacer is None:
            self.pacer = Pacer(limits, controller.records, target, self._enforces)
        else:
            self.pacer.budget.target_seconds = target

        has_turns = self._enforces and controller.policy.queue.order == "fair"
        if has_turns == (self.turns is not None):
            return waiting
        self.turns = FairQueue(limits, controller.records) if has_turns else None
        queue = stock_queue(limits) if self.turns is None else self.turns
        for request in sorted(waiting, key=lambda request: request.arrival_time):
            queue.add_request(request)
        if not isinstance(waiting, TalliedRequestQueue):
            return queue
        waiting._queue = queue  # it counts for the stats
        return waiting

    def set_gauges(self, running: Sequence[Request]) -> None:
        pacer, set_gauge = self.pacer, self._tally.set
        budget = pacer.budget if pacer else None
        set_gauge("step_token_limit", pacer.token_limit(running) if pacer else 0)
        set_gauge("token_gap_target_seconds", budget.target_seconds if budget else 0)
        set_gauge("token_gap_out_of_reach", bool(budget and budget.is_out_of_reach))

    def finish_step(self, output: SchedulerOutput) -> None:
        """Call it last, so that the gap includes the time to hand rows over."""
        if self.pacer and output.num_scheduled_tokens:
            now = self._controller.clock()
            if gap_seconds := self.pacer.budget.finish(id(output), now):
                self._tally.observe("token_gap_seconds", gap_seconds)

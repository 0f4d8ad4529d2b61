"""How steps are shared between chat and prompts, and among callers."""

from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from admission.engine.fair_queue import FairQueue
from admission.engine.pacer import Pacer

logger = init_logger("vllm.admission")


class Sharing:
    """Has a `Pacer` and a `FairQueue` for as long as the policy asks for them."""

    def __init__(self, scheduler: Any, enforces: bool) -> None:
        self._scheduler = scheduler
        self._enforces = enforces
        self._pacer: Pacer | None = None
        self._queue: FairQueue | None = None
        self.is_on = self.has_turns = False
        self._follow_policy()

    def tick(self) -> None:
        """Follow the policy and refresh the gauges."""
        self._follow_policy()
        pacer, tally = self._pacer, self._scheduler.tally
        budget = pacer.budget if pacer else None
        tally.set("step_token_limit", pacer.token_limit() if pacer else 0)
        tally.set("token_gap_target_seconds", budget.target_seconds if budget else 0)
        tally.set(
            "token_gap_out_of_reach", int(bool(budget and budget.is_out_of_reach))
        )

    def open_step(self) -> bool:
        """Whether any chunk of this step may have to be cut."""
        must_give_way = self._queue is not None and self._queue.open_step()
        return (self._pacer is not None and self._pacer.open_step()) or must_give_way

    def cap_to_time(self, request: Request, position: int, num_tokens: int) -> int:
        if self._pacer is None:
            return num_tokens
        return self._pacer.cap(request, position, num_tokens)

    def cap_to_turn(self, request: Request, position: int, num_tokens: int) -> int:
        if self._queue is None:
            return num_tokens
        return self._queue.cap(request, position, num_tokens)

    def settle(self, request: Request, position: int, num_tokens: int) -> bool:
        """The chunk's final size. False if no more of the queue can join this step."""
        if self._pacer and not self._pacer.settle(request, position, num_tokens):
            return False
        return self._queue is None or not self._queue.is_out_of_turn(request)

    def close_step(self, output: SchedulerOutput) -> None:
        if self._pacer is not None:
            self._pacer.close_step(output)
        if self._queue is not None:
            self._queue.close_step(output)

    def finish_step(self, output: SchedulerOutput) -> None:
        if self._pacer is not None:
            self._pacer.finish(output)

    def forget(self, request: Request) -> None:
        if self._queue is not None:
            self._queue.forget(request)

    def _follow_policy(self) -> None:
        scheduler, policy = self._scheduler, self._scheduler.controller.policy
        target = policy.latency.max_token_gap
        if target and not scheduler.controller.clock():
            logger.warning_once(
                "vllm-admission: ignoring latency.max_token_gap, since the ranks of "
                "external_launcher must all decide alike and so cannot read a clock"
            )
            target = None
        if target is None:
            self._pacer = None
        elif self._pacer is None:
            self._pacer = Pacer(scheduler, target, self._enforces)
        else:
            self._pacer.budget.target_seconds = target

        self.has_turns = self._enforces and policy.queue.order == "fair"
        if self.has_turns and self._queue is None:
            self._queue = FairQueue(scheduler)
        elif self._queue is not None and not self.has_turns:
            self._queue.uninstall()
            self._queue = None
        self.is_on = self.has_turns or target is not None

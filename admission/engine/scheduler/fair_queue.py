"""`queue.order: fair`: vLLM's waiting queue, in the order of callers' turns."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Mapping

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import (
    RequestQueue,
    SchedulingPolicy,
    create_request_queue,
)
from vllm.v1.request import Request, RequestStatus

from admission.controller.record import Record
from admission.engine.scheduler.limits import Limits
from admission.latency.turns import Place, Turns

# Room that is left for a prompt may go unused, as when the KV cache is full. Then
# none is left for some steps: twice as many each time, up to this many.
MAX_PAUSE_STEPS = 16
_FIRST = (-math.inf, 0.0)


class FairQueue(RequestQueue):
    """Takes the place of the scheduler's waiting queue.

    vLLM serves running requests before it looks at the queue, so order alone would
    leave a short prompt behind a long one that has begun. A running prompt
    therefore leaves room in the step for those in the queue whose turn is earlier.
    """

    def __init__(self, limits: Limits, records: Mapping[str, Record]) -> None:
        self._limits, self._records = limits, records
        self._turns: Turns[Request] = Turns()
        self._pause_steps = self._paused_until = self._last_prefill_tokens = 0
        # Of the step that is being scheduled: running prompts' places, the prompts
        # in the queue that pass some of them, and what those that gave way kept.
        self._places: dict[Request, Place] = {}
        self._passing: dict[Request, tuple[Place, int]] = {}
        self._kept: dict[Request, int] = {}

    # vLLM's interface.

    def add_request(self, request: Request) -> None:
        self._turns.forget(request)
        caller = self._caller(request)
        before = self._turns.last_prompt(*caller)
        shared_blocks = _shared_blocks(request, before) if before else 0
        shared_tokens = shared_blocks * self._limits.hash_block_size
        self._turns.add(request, *caller, request.num_tokens, shared_tokens)

    def peek_request(self) -> Request:
        return self._turns.peek()

    def pop_request(self) -> Request:
        self._turns.take(request := self._turns.peek())
        return request

    def prepend_request(self, request: Request) -> None:
        if request not in self._turns:  # preempted in decoding: it has had its wait
            self._turns.add(request, *self._caller(request), num_tokens=0)
        self._turns.take(request)
        self._turns.put_back(request)

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.prepend_request(request)

    def remove_request(self, request: Request) -> None:
        self._turns.take(request)

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._turns.take(request)

    def __bool__(self) -> bool:
        return bool(self._turns)

    def __len__(self) -> int:
        return len(self._turns)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._turns)

    # A step is `open_step`, `tokens_for` each cut, then `close_step`.

    def open_step(self, running: list[Request], now: int) -> bool:
        """Put the running requests in order. True if one may have to give way."""
        turns = self._turns
        self._places = turns.places([r for r in running if r in turns])
        self._passing, self._kept = {}, {}
        if self._places:
            running.sort(key=lambda request: self._places.get(request, _FIRST))
            if now > self._paused_until:
                self._passing = turns.ahead_of(
                    max(self._places.values()),
                    most_prompts=self._limits.max_requests - len(running),
                    most_tokens=self._limits.max_tokens,
                )
        return bool(self._passing)

    def tokens_for(self, request: Request, position: int, num_tokens: int) -> int:
        """Of all the tokens that the step has room for, those that a request keeps."""
        if self.is_out_of_turn(request):
            return 0
        own_place = self._places.get(request, _FIRST)
        passing = [n for place, n in self._passing.values() if place < own_place]
        if passing and request not in self._kept:
            # A cut that was cut shows how much room there is. Otherwise the last
            # step does, which was full if it left a prompt unfinished.
            is_cut = position + num_tokens < request.num_tokens
            room = num_tokens if is_cut else max(num_tokens, self._last_prefill_tokens)
            if room - sum(passing) < num_tokens:
                self._kept[request] = max(room - sum(passing), 0)
        return min(num_tokens, self._kept.get(request, num_tokens))

    def is_out_of_turn(self, request: Request) -> bool:
        """Whether a waiting request would take room that was left for another."""
        is_waiting = request.status != RequestStatus.RUNNING
        return is_waiting and bool(self._kept) and request not in self._passing

    def close_step(
        self,
        output: SchedulerOutput,
        requests: Mapping[str, Request],
        now: int,
        is_full: bool,
    ) -> None:
        """`is_full`: no more requests could run, for want of places or KV blocks."""
        scheduled = output.num_scheduled_tokens
        if is_full and self._turns:
            unused_tokens = self._limits.max_tokens - output.total_num_scheduled_tokens
            self._turns.unused_tokens += unused_tokens
        self._last_prefill_tokens = 0
        for req_id, num_tokens in scheduled.items():
            if (request := requests[req_id]) in self._turns:
                tokens_left = max(request.num_tokens - request.num_computed_tokens, 0)
                self._turns.serve(request, num_tokens, tokens_left)
                self._last_prefill_tokens += num_tokens
        if any(request.request_id in scheduled for request in self._passing):
            self._pause_steps = 0
        elif self._kept:
            self._pause_steps = min(2 * self._pause_steps or 1, MAX_PAUSE_STEPS)
            self._paused_until = now + self._pause_steps
        self._places, self._passing, self._kept = {}, {}, {}

    def forget(self, request: Request) -> None:
        self._turns.forget(request)
        self._turns.charge(*self._caller(request), request.num_output_tokens)

    def _caller(self, request: Request) -> tuple[Hashable, int]:
        priority = request.priority if self._limits.has_priorities else 0
        return self._records[request.request_id].caller, priority


def stock_queue(limits: Limits) -> RequestQueue:
    policy = (
        SchedulingPolicy.PRIORITY if limits.has_priorities else SchedulingPolicy.FCFS
    )
    return create_request_queue(policy)


def _shared_blocks(request: Request, other: Request) -> int:
    # Each hash covers the blocks before it, so once they differ they stay different.
    ours, theirs = request.block_hashes, other.block_hashes
    blocks = range(min(len(ours), len(theirs)))
    return bisect_left(blocks, True, key=lambda index: ours[index] != theirs[index])

"""Requests that wait for a sibling. They leave vLLM's queue until they are woken."""

from collections.abc import Iterable

from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import Request


class Parking:
    def __init__(self) -> None:
        self._parked: dict[str, Request] = {}
        # vLLM has skipped these in this step, and will put them back in its queue.
        self._leaving: dict[str, Request] = {}
        # These are back in the queue, and not started yet.
        self._woken: dict[str, Request] = {}
        # These must finish before a pause is complete.
        self._draining: dict[str, Request] = {}

    def __len__(self) -> int:
        return len(self._parked)

    def park(self, request: Request) -> None:
        self._leaving[request.request_id] = request

    def is_draining(self, request: Request) -> bool:
        return request.request_id in self._draining

    def open_step(self, woken_ids: Iterable[str], waiting: RequestQueue) -> None:
        """Those that were woken go first, as all before them have had their turn."""
        woken = [self._parked.pop(i) for i in woken_ids if i in self._parked]
        woken.sort(key=lambda request: request.arrival_time)
        for request in reversed(woken):
            self._woken[request.request_id] = request
            waiting.prepend_request(request)

    def close_step(
        self, scheduled_ids: Iterable[str], waiting: RequestQueue, holding: RequestQueue
    ) -> None:
        for req_id in scheduled_ids if self._woken or self._draining else ():
            self.forget(req_id)
        others = []
        while self._leaving:  # they are at the front, so this is soon over
            request = waiting.pop_request()
            if self._leaving.pop(request.request_id, None):
                self._woken.pop(request.request_id, None)
                self._parked[request.request_id] = request
            else:
                others.append(request)
        for request in reversed(others):
            waiting.prepend_request(request)
        if self._draining:
            self._hold(waiting, holding)

    def drain(
        self,
        others: Iterable[Request],
        most_requests: int,
        waiting: RequestQueue,
        holding: RequestQueue,
    ) -> list[Request]:
        """A pause lets running requests finish. In stock, these would be running.

        They go to the one queue that vLLM still serves, that of holders of KV blocks.
        """
        each = dict.fromkeys([*self._woken.values(), *self._parked.values(), *others])
        held_back = sorted(each, key=lambda request: request.arrival_time)
        for request in held_back[:most_requests]:
            self._draining[request.request_id] = request
        self._hold(waiting, holding)
        return held_back[:most_requests]

    def end_pause(self) -> None:
        self._draining.clear()

    def forget(self, req_id: str) -> None:
        """The request has been started, or has ended."""
        for requests in self._parked, self._woken, self._draining:
            requests.pop(req_id, None)

    def _hold(self, waiting: RequestQueue, holding: RequestQueue) -> None:
        there = set(holding)
        if missing := [r for r in self._draining.values() if r not in there]:
            waiting.remove_requests(missing)
        for request in missing:
            self._parked.pop(request.request_id, None)
            holding.add_request(request)

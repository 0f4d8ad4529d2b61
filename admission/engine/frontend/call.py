"""A call: the requests of one `generate`, `prompt_scores` or HTTP request.

They may share scores in the engine, and their results are in host memory together.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from admission.engine.frontend.gate.exchange import Exchange
from admission.engine.frontend.gate.pricing import Delivery
from admission.engine.frontend.gate.tickets import Gate, Ticket
from admission.engine.frontend.results.stand_ins import StandIns
from admission.engine.frontend.scores.slots import Slot


@dataclass(eq=False, slots=True)
class Call:
    """All that the front end's patches tell each other about one."""

    # A background response goes on after its HTTP request, and then has none.
    exchange: Exchange | None = None
    user: str | None = None
    # An `LLM` names a batch's requests itself, so all that it adds belong to the call.
    is_batch: bool = False
    ticket: Ticket | None = None
    # Set where the plugin writes this call's JSON itself.
    stand_ins: StandIns | None = None
    # By request id: its prompt's index, or for `prompt_scores` its slot.
    indexes: dict[str, int] = field(default_factory=dict)
    slots: dict[str, Slot] = field(default_factory=dict)
    _id: str | None = None

    @property
    def delivery(self) -> Delivery:
        route = self.exchange.route if self.exchange else None
        if self.stand_ins is None:
            return Delivery(route)
        return Delivery(route, True, self.stand_ins.for_generated)

    def add(self, request_id: str) -> None:
        """Count a request in, before it leaves."""
        self.indexes[request_id] = len(self.indexes)
        # The engine lets requests with one id borrow whatever was computed since
        # the first arrived. One that is made after others have left, as in a tool
        # loop, must not pass for their sibling.
        self._id = None

    def id_for(self, request_id: str) -> str:
        """The call's id, unless other code has made this request in its context."""
        if self.is_batch or request_id in self.indexes or request_id in self.slots:
            self._id = self._id or secrets.token_hex(16)
            return self._id
        return secrets.token_hex(16)

    def ticket_for(self, gate: Gate, priority: int = 0) -> Ticket:
        if self.ticket is None:
            has_priorities = gate.vllm_config.scheduler_config.policy == "priority"
            self.ticket = Ticket(gate, priority=priority if has_priorities else 0)
            if self.exchange:
                self.exchange.ticket = self.ticket
                self.ticket.disconnect = self.exchange.disconnect
        return self.ticket

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = current_call.set(self)
        try:
            yield
        finally:
            current_call.reset(token)

    def close(self) -> None:
        if self.exchange:  # they refer to each other, and to the request's body
            self.exchange.ticket = None
        self.exchange = self.stand_ins = None
        if self.ticket:
            self.ticket.close()


# The call of the HTTP request being answered, or whose requests are being added.
current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


def http_or_new_call() -> Call:
    """The middleware closes the first, and the caller the second."""
    call = current_call.get()
    return call if call and call.exchange else Call()

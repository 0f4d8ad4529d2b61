"""A call: the requests of one `generate`, `prompt_scores` or HTTP request.

They may share scores in the engine, and their results are in host memory together.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from vllm.outputs import RequestError

from admission.controller.refusals import Refusal
from admission.engine.frontend.body import Body
from admission.engine.frontend.state import FrontEnd
from admission.engine.messages import ERROR_PREFIX, request_error

_REVIEW_SECONDS = 0.1


@dataclass(eq=False)
class Call:
    front: FrontEnd
    http: bool = False
    user: str | None = None
    disconnect: Callable[[], None] = lambda: None
    # In the order of the call's prompts.
    request_ids: list[str] = field(default_factory=list)
    # Set where the plugin writes this call's logprobs itself.
    body: Body | None = None
    # Hashes of the multimodal items that the engine has yet to see.
    media: list[str] = field(default_factory=list)
    # The most that one request takes for a moment beyond what it keeps.
    passing_bytes: int = 0

    # What the host gate reads and writes.
    needed_bytes: int = 0
    priority: int = 0
    arrived_at: float = 0.0
    sending_since: float | None = None
    refusal: Refusal | None = None

    _id: str | None = None
    _entered: bool = False
    _closed: bool = False
    _wait_over: asyncio.Event | None = None

    @property
    def id(self) -> str:
        """Made when the first request leaves for the engine."""
        if self._id is None:
            self._id = secrets.token_hex(16)
        return self._id

    def add(self, request_id: str, size_bytes: int) -> None:
        """Count a request in, before it leaves."""
        self.request_ids.append(request_id)
        self.needed_bytes += size_bytes
        # The engine lets requests with one id borrow whatever was computed since
        # the first arrived. One that is made after others have left, as in a tool
        # loop, must not pass for their sibling.
        self._id = None

    def charge(self) -> RequestError | None:
        """Tell the gate what the call needs now. Only the first time may queue it."""
        gate, now = self.front.gate, time.monotonic()
        if self.front.offline:
            gate.check_alone(self, now)
        elif gate.holds(self):
            gate.grow(self, now)
        elif not self._entered and not self._closed:
            self._entered = True
            gate.enter(self, now)
            if self.refusal is None and not gate.holds(self):
                self._wait_over = asyncio.Event()
        return self._error

    def admit_offline(self) -> None:
        """Raise if the call's results cannot fit the machine."""
        error = self.charge()
        if self.refusal:
            self.front.export()
        if error:
            raise error.to_exception()

    async def admit(self) -> None:
        """Return once the call holds its bytes, or raise its refusal."""
        if not self.needed_bytes:
            return
        front = self.front
        front.follow_policy()
        if self.charge() or self._wait_over:
            front.forget_media(self.media)
            self.media = []
        front.export()
        if self._wait_over:
            if front.reviewer is None or front.reviewer.done():
                front.reviewer = asyncio.create_task(_review_waiters(front))
            await self._wait_over.wait()
        if self._error:
            raise self._error.to_exception()

    def wake(self) -> None:
        assert self._wait_over is not None
        self._wait_over.set()
        self._wait_over = None

    def close(self) -> None:
        self.body, self._closed = None, True
        if self._entered:
            self.front.gate.leave(self, time.monotonic())
            self.front.export()

    @property
    def _error(self) -> RequestError | None:
        if self.refusal is None or not self.front.enforcing:
            return None
        return request_error(self.refusal)


# The call whose request is being added to the engine.
current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


def nan_error(prompt_index: int) -> RequestError:
    """vLLM answers this with a 500."""
    return RequestError(
        "nan_scores",
        f"{ERROR_PREFIX}the model gave NaN scores for prompt {prompt_index}. The "
        "request is valid: check the weights, the adapter, and the dtype for overflow.",
    )


async def _review_waiters(front: FrontEnd) -> None:
    while front.gate.waiting:
        await asyncio.sleep(_REVIEW_SECONDS)
        front.follow_policy()
        front.gate.review(time.monotonic())
        front.export()

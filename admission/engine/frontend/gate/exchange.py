"""An HTTP response on its way out. It does not start until the gate has let it in."""

import asyncio
import time

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMError

from admission.engine.frontend.gate.pricing import RESPONSES
from admission.engine.frontend.gate.tickets import Ticket


class Exchange:
    """A stream begins with its 200, after which it is too late for a 400 or a 503."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        # A request that asks for no logprobs has none.
        self.ticket: Ticket | None = None
        # This route alone sends events before it says what it will generate.
        self.awaits_generate = scope["path"].endswith(RESPONSES)
        self._held: list[Message] = []
        self._is_refused = False
        self._deadline = asyncio.timeout(None)

    @property
    def route(self) -> str:
        return getattr(self.scope.get("route"), "path", "")

    async def run(self, app: ASGIApp, send: Send) -> None:
        """`send` is for the app, and leads to this exchange's."""
        try:
            async with self._deadline:
                await app(self.scope, self._receive, send)
            if self._held:  # its client has left, but other middleware expects a start
                await self._send(self._held[0])
        except TimeoutError:
            # The server closes a connection whose response is left unfinished.
            if not self._deadline.expired():
                raise
        except Exception as error:
            # Starlette wraps an error that it takes to be too late to answer.
            cause = error if isinstance(error, VLLMError) else error.__cause__
            if self._held and isinstance(cause, VLLMError):
                await self._refuse(cause)
            elif not self._is_refused:
                raise
            # vLLM counts a stream out of /load only if it runs to its end.
            state = self.scope["app"].state
            if getattr(state, "enable_server_load_tracking", False):
                state.server_load_metrics -= 1

    def disconnect(self) -> None:
        self._deadline.reschedule(0)

    async def send(self, message: Message) -> None:
        if self._is_refused:
            return  # the app's stream goes on to its end, which runs its clean-up
        if not (self._held or _starts_a_stream(message)):
            return await self._send_watched(message)
        self._held.append(message)
        is_last = "status" not in message and not message.get("more_body")
        if is_last or not self.awaits_generate:
            await self.release()

    async def release(self) -> None:
        """Send what has been held back, or the gate's refusal in its place."""
        try:
            if self._held and self.ticket:
                await self.ticket.wait()
        except VLLMError as error:
            await self._refuse(error)
        while self._held:
            await self._send_watched(self._held.pop(0))
        self.awaits_generate = False

    async def _refuse(self, error: VLLMError) -> None:
        self._held, self._is_refused = [], True
        answer = self.scope["app"].exception_handlers[VLLMError]
        response = await answer(Request(self.scope), error)
        await response(self.scope, self._receive, self._send)

    async def _send_watched(self, message: Message) -> None:
        """`send` does not return while the client's socket is full."""
        if (ticket := self.ticket) is None:
            return await self._send(message)
        ticket.sending_since = time.monotonic()
        try:
            await self._send(message)
        finally:
            ticket.sending_since = None


def _starts_a_stream(message: Message) -> bool:
    is_ok = message.get("status") == 200
    return is_ok and b"content-length" not in dict(message["headers"])

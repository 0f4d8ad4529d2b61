"""An HTTP request being answered. Its call lasts until the response has been sent."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from admission.engine.frontend.calls import Call
from admission.engine.frontend.state import FrontEnd

Send = Callable[[Any], Awaitable[None]]


@dataclass
class Exchange:
    scope: Mapping[str, Any]
    disconnect: Callable[[], None] = lambda: None
    user: str | None = None
    # A plain request has none, unless callers take turns.
    call: Call | None = None
    # A background response goes on after its HTTP request.
    over: bool = False


current_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


def live_exchange() -> Exchange | None:
    exchange = current_exchange.get()
    return None if exchange is None or exchange.over else exchange


def open_call(front: FrontEnd, exchange: Exchange | None, priority: int) -> Call:
    """The exchange's call, which it closes; or a new one, for the caller to close."""
    if exchange is not None and exchange.call is not None:
        return exchange.call
    call = Call(front)
    if front.vllm_config.scheduler_config.policy == "priority":
        call.priority = priority
    if exchange is not None:
        exchange.call = call
        call.http, call.user, call.disconnect = True, exchange.user, exchange.disconnect
    return call


class ExchangeMiddleware:
    """Opens an `Exchange` for each request, and notes if its client stops reading."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        deadline = asyncio.timeout(None)
        exchange = Exchange(scope, disconnect=lambda: deadline.reschedule(0))

        def send_watched(message: Any) -> Awaitable[None]:
            call = exchange.call
            return send(message) if call is None else _send(call, send, message)

        entered = current_exchange.set(exchange)
        try:
            async with deadline:
                await self.app(scope, receive, send_watched)
        except TimeoutError:
            # The server closes a connection whose response is left unfinished.
            if not deadline.expired():
                raise
        finally:
            current_exchange.reset(entered)
            exchange.over = True
            if exchange.call is not None:
                exchange.call.close()


async def _send(call: Call, send: Send, message: Any) -> None:
    """`send` does not return while the client's socket is full."""
    call.sending_since = time.monotonic()
    try:
        await send(message)
    finally:
        call.sending_since = None

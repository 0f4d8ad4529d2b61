"""ASGI middleware: a call lasts until its response has been sent."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from admission.engine.frontend.online import Exchange, current_exchange

Pieces = deque[bytes | memoryview]

_TURN_SECONDS = 0.002
# uvicorn buffers a whole message, but waits for the client before the next.
_MESSAGE_BYTES = 2**20


class CallMiddleware:
    """Holds a call's bytes while it is answered, and fills in its stand-ins."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        # One piece of writing a turn of the event loop, however many responses.
        self._turn = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        exchange = Exchange(scope)
        held: list[Message] = []

        async def send_or_hold(message: Message) -> None:
            call = exchange.call
            if call is None:
                await send(message)
            elif call.body is not None and call.body.writes:
                held.append(message)
                if message["type"] == "http.response.body" and not message.get(
                    "more_body"
                ):
                    dumped = b"".join(part.get("body", b"") for part in held[1:])
                    await self._send_written(held[0], call.body.fill(dumped), send)
            elif len(message.get("body", b"")) > _MESSAGE_BYTES:
                more_body = message.get("more_body", False)
                await _send_body(deque([message["body"]]), send, more_body)
            else:
                await send(message)

        entered = current_exchange.set(exchange)
        try:
            await self.app(scope, receive, send_or_hold)
        finally:
            current_exchange.reset(entered)
            exchange.over = True
            if exchange.call is not None:
                exchange.call.close()

    async def _send_written(
        self, start: Message, writing: Iterator[bytes], send: Send
    ) -> None:
        pieces: Pieces = deque()
        while True:
            async with self._turn:
                if not _write_for_a_while(writing, pieces):
                    break
                await asyncio.sleep(0)
        MutableHeaders(scope=start)["content-length"] = str(sum(map(len, pieces)))
        await send(start)
        await _send_body(pieces, send, more_body=False)


def _write_for_a_while(writing: Iterator[bytes], pieces: Pieces) -> bool:
    """Move some pieces over, and say whether more may follow."""
    deadline = time.monotonic() + _TURN_SECONDS
    for piece in writing:
        pieces.append(piece)
        if time.monotonic() > deadline:
            return True
    return False


async def _send_body(pieces: Pieces, send: Send, more_body: bool) -> None:
    """Send `pieces` in messages of about one size, letting go of each in turn."""
    while pieces:
        message = bytearray()
        while pieces and len(message) < _MESSAGE_BYTES:
            piece = memoryview(pieces.popleft())
            message += piece[:_MESSAGE_BYTES]
            if len(piece) > _MESSAGE_BYTES:
                pieces.appendleft(piece[_MESSAGE_BYTES:])
        more = more_body or bool(pieces)
        await send(
            {"type": "http.response.body", "body": bytes(message), "more_body": more}
        )
        if pieces:
            await asyncio.sleep(0)

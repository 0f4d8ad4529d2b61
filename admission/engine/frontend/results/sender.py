"""Fills in a response's stand-ins, and sends it in parts."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from admission.engine.frontend.results.stand_ins import StandIns

Pieces = deque[bytes | memoryview]

# Other requests wait no longer than this while a large response is written.
_TURN_SECONDS = 0.002
# uvicorn buffers a whole message, but waits for the client before the next.
_MESSAGE_BYTES = 2**20


class Sender:
    def __init__(self) -> None:
        # One turn of writing for each turn of the event loop, however many responses.
        self._turn = asyncio.Lock()

    async def send(
        self,
        message: Message,
        stand_ins: StandIns | None,
        held: list[Message],
        send: Send,
    ) -> None:
        """`held` is the response's own list, for what cannot be sent yet."""
        is_body = message["type"] == "http.response.body"
        text, more_body = message.get("body", b""), message.get("more_body", False)
        if stand_ins is None or not stand_ins.writes:
            if len(text) > _MESSAGE_BYTES:
                await _send_in_parts(deque([text]), send, more_body)
            else:
                await send(message)
        elif not stand_ins.streamed:
            # The headers have to wait, since they give the length.
            held.append(message)
            if is_body and not more_body:
                start, *rest = held
                dumped = b"".join(part.get("body", b"") for part in rest)
                pieces = await self._write(stand_ins.fill(dumped))
                length = sum(map(len, pieces))
                MutableHeaders(scope=start)["content-length"] = str(length)
                await send(start)
                await _send_in_parts(pieces, send, more_body=False)
        elif is_body:
            await _send_in_parts(
                await self._write(stand_ins.fill(text)), send, more_body
            )
        else:
            await send(message)

    async def _write(self, writing: Iterator[bytes]) -> Pieces:
        pieces: Pieces = deque()
        # Most are done in their first turn, and need not queue behind the others.
        unfinished = _write_for_a_turn(writing, pieces)
        while unfinished:
            async with self._turn:
                await asyncio.sleep(0)
                unfinished = _write_for_a_turn(writing, pieces)
        return pieces


def _write_for_a_turn(writing: Iterator[bytes], pieces: Pieces) -> bool:
    """Move some pieces over, and say whether more may follow."""
    deadline = time.monotonic() + _TURN_SECONDS
    for piece in writing:
        pieces.append(piece)
        if time.monotonic() > deadline:
            return True
    return False


async def _send_in_parts(pieces: Pieces, send: Send, more_body: bool) -> None:
    while pieces:
        part, room = [], _MESSAGE_BYTES
        while pieces and room:
            piece = pieces.popleft()
            if len(piece) > room:
                whole = memoryview(piece)
                piece = whole[:room]
                pieces.appendleft(whole[room:])
            part.append(piece)
            room -= len(piece)
        more = more_body or bool(pieces)
        await send(
            {"type": "http.response.body", "body": b"".join(part), "more_body": more}
        )
        if pieces:
            await asyncio.sleep(0)

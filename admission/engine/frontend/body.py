"""A response that vLLM builds around small stand-ins, and the plugin fills in."""

import functools
import re
import secrets
from collections.abc import Callable, Iterator

from vllm.logprobs import Logprob

from admission.engine.frontend import writer
from admission.engine.frontend.rows import Rows

Write = Callable[[], Iterator[bytes]]

# Never sent, so no client's text can pass for a stand-in.
_TAG = secrets.token_hex(16)
# The two kinds as vLLM dumps them: a prompt's logprobs, and a completion's.
_STAND_IN = re.compile(
    rb'\[\{"0":\{"logprob":0\.0,"rank":null,"decoded_token":"TAG(\d+)"\}\}\]'
    rb'|\{"text_offset":\[\],"token_logprobs":\[\],"tokens":\["TAG(\d+)"\],'
    rb'"top_logprobs":\[\]\}'.replace(b"TAG", _TAG.encode())
)


class Body:
    def __init__(self) -> None:
        self.writes: list[Write] = []

    def mark(self, write: Write) -> str:
        """The text for a stand-in, which `fill` replaces with what `write` gives."""
        self.writes.append(write)
        return f"{_TAG}{len(self.writes) - 1}"

    def fill(self, dumped: bytes) -> Iterator[bytes]:
        position = 0
        for found in _STAND_IN.finditer(dumped):
            yield _checked(dumped[position : found.start()])
            yield from self.writes[int(found[1] or found[2])]()
            position = found.end()
        yield _checked(dumped[position:])


class PromptStandIn(dict[int, Logprob]):
    """The one position that vLLM sees in place of a prompt's logprobs."""

    def __init__(self, body: Body, rows: Rows, unscored: int) -> None:
        write = functools.partial(writer.prompt_logprobs, rows, unscored)
        super().__init__({0: Logprob(0.0, None, body.mark(write))})
        self.body = body
        self.rows = rows
        self.unscored = unscored


def _checked(text: bytes) -> bytes:
    if _TAG.encode() in text:
        raise RuntimeError("vllm-admission: a response has an unknown layout")
    return text

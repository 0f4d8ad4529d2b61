"""A response that vLLM builds around small stand-ins, and the plugin fills in.

A stand-in is one of vLLM's own response objects that holds a mark in place of
logprobs. vLLM serialises it with the rest of the response. The middleware then
finds each mark, and replaces the JSON object around it with the real text.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from vllm.logprobs import Logprob
from vllm.sampling_params import RequestOutputKind, SamplingParams

from admission.engine.frontend import spelling, writer
from admission.engine.frontend.rows import Rows
from admission.engine.frontend.segments import Segment, SegmentTree

# Is given the stand-in's JSON, and gives the text that replaces it.
Write = Callable[[bytes], Iterable[bytes]]

COMPLETIONS = "/v1/completions"
INVOCATIONS = "/invocations"  # SageMaker's way to reach completions and chat
RESPONSES = "/v1/responses"
# Routes that do nothing with logprobs but send them as JSON.
WRITTEN_ROUTES = {
    COMPLETIONS,
    INVOCATIONS,
    RESPONSES,
    "/inference/v1/generate",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
}

# An event with fewer entries costs less in vLLM's objects than as a stand-in.
_LEAST_STREAMED_TOP_K = 8

# A mark is the tag and a serial number, all digits so that it can be an id or a
# text. The tag is never sent, so no client's text can pass for a mark.
_TAG = str(10**38 + secrets.randbelow(10**38))
_TAG_BYTES = _TAG.encode()
_SERIAL_DIGITS = 12
# What surrounds the `Logprob` of a `PromptStandIn`.
_PROMPT_OPENING, _PROMPT_CLOSING = b'[{"0":', b"}]"


class Body:
    """The stand-ins of one HTTP response, or of one stream of events."""

    def __init__(self, streamed: bool) -> None:
        self.streamed = streamed
        self.encode = spelling.encode_event if streamed else spelling.encode_whole
        self.writes: dict[int, Write] = {}
        self._single_use: set[int] = set()
        self._marks = 0
        self._prompts = SegmentTree()

    def mark(self, write: Write, repeats: bool = False) -> str:
        """The mark for a stand-in. `repeats` says that several events may hold it."""
        self._marks += 1
        self.writes[self._marks] = write
        if self.streamed and not repeats:
            self._single_use.add(self._marks)
        return f"{_TAG}{self._marks:0{_SERIAL_DIGITS}}"

    def add_prompt(self, rows: Rows) -> Segment:
        # A stream sends a prompt before it has the next, and keeps no text.
        return Segment(rows) if self.streamed else self._prompts.add(rows)

    def fill(self, dumped: bytes) -> Iterator[bytes]:
        """`dumped` in pieces, with each stand-in replaced."""
        done = 0
        while (tag := dumped.find(_TAG_BYTES, done)) >= 0:
            digits = tag + len(_TAG)
            serial = int(dumped[digits : digits + _SERIAL_DIGITS])
            start, end = dumped.rindex(b"{", done, tag), dumped.index(b"}", tag) + 1
            if dumped.endswith(_PROMPT_OPENING, done, start):
                start, end = start - len(_PROMPT_OPENING), end + len(_PROMPT_CLOSING)
            yield dumped[done:start]
            yield from self.writes[serial](dumped[start:end])
            if serial in self._single_use:
                self._single_use.remove(serial)
                del self.writes[serial]
            done = end
        yield dumped[done:]


def route_of(scope: Mapping[str, Any]) -> str | None:
    return getattr(scope.get("route"), "path", None)


def body_for(scope: Mapping[str, Any], params: SamplingParams) -> Body | None:
    """A `Body` if the plugin is to write the logprobs of this HTTP request."""
    route, kind = route_of(scope), params.output_kind
    if route not in WRITTEN_ROUTES or kind == RequestOutputKind.CUMULATIVE:
        return None
    streamed = kind == RequestOutputKind.DELTA
    narrow = 0 <= (params.num_logprobs or 0) < _LEAST_STREAMED_TOP_K
    if streamed and narrow and params.prompt_logprobs is None:
        return None
    if route == RESPONSES:
        serving = scope["app"].state.openai_serving_responses
        # A stored response is sent again by another route. Harmony has its own bytes.
        if serving.enable_store or serving.use_harmony:
            return None
    return Body(streamed)


class PromptStandIn(dict[int, Logprob]):
    """The one position that vLLM sees in place of a prompt's logprobs."""

    def __init__(self, body: Body, rows: Rows, unscored: int, flat: bool) -> None:
        self.body = body
        self.last_segment = last = body.add_prompt(rows)
        self.scored = len(rows)
        self.unscored = unscored
        if not body.streamed:  # no stream has a `prompt_logprobs` field
            empty = [b"{}" if flat else b"null"] * unscored
            mark = body.mark(lambda _: writer.prompt_logprobs(empty, last))
            self[0] = Logprob(0.0, None, mark)

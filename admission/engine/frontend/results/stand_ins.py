"""A response that vLLM builds around small stand-ins, and the plugin fills in.

A stand-in is one of vLLM's own response objects that holds a mark in place of
logprobs. vLLM serialises it with the rest of the response. The middleware then
finds each mark, and replaces the JSON object around it with the real text.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator

from vllm.logprobs import Logprob
from vllm.sampling_params import RequestOutputKind, SamplingParams

from admission.engine.frontend.gate.exchange import Exchange
from admission.engine.frontend.gate.pricing import COMPLETIONS, INVOCATIONS
from admission.engine.frontend.results import completion_json, json_text
from admission.engine.frontend.results.logprob_arrays import Rows
from admission.engine.frontend.results.shared_rows import Passage, PassageTree

# Gives the text that replaces a stand-in.
Write = Callable[[], Iterable[bytes]]

_CHAT, _COMPLETION = "openai_serving_chat", "openai_serving_completion"
_GENERATE = "/inference/v1/generate"
# Routes that do nothing with logprobs but send them as JSON, and what serves them.
WRITTEN_ROUTES = {
    COMPLETIONS: [_COMPLETION],
    INVOCATIONS: [_COMPLETION, _CHAT],
    "/v1/chat/completions": [_CHAT],
    "/v1/chat/completions/batch": ["openai_serving_chat_batch"],
    _GENERATE: ["serving_tokens"],
}
# The second decorates /invocations.
_STOCK_PACKAGES = "vllm.", "model_hosting_container_standards."

# An event with fewer entries costs less in vLLM's objects than as a stand-in.
_LEAST_STREAMED_TOP_K = 8

# A mark is the tag and a serial number. The tag is never sent, so no client's text
# can pass for a mark.
_TAG = secrets.token_hex(16)
_TAG_BYTES = _TAG.encode()
_SERIAL_DIGITS = 12
# What surrounds the `Logprob` of a `PromptStandIn`.
_PROMPT_OPENING, _PROMPT_CLOSING = b'[{"0":', b"}]"


class StandIns:
    """The stand-ins of one HTTP response, or of one stream of events."""

    def __init__(self, streamed: bool, for_generated: bool) -> None:
        self.streamed = streamed
        # If not, only the prompts' rows have stand-ins.
        self.for_generated = for_generated
        self.encode = json_text.encode_event if streamed else json_text.encode_whole
        self.writes: dict[int, Write] = {}
        self._marks = 0
        self._prompts = PassageTree()

    def mark(self, write: Write) -> str:
        self._marks += 1
        self.writes[self._marks] = write
        return f"{_TAG}{self._marks:0{_SERIAL_DIGITS}}"

    def add_prompt(self, rows: Rows) -> Passage:
        # A stream sends a prompt before it has the next, and keeps no text.
        return Passage(rows) if self.streamed else self._prompts.add(rows)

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
            yield from self.writes[serial]()
            if self.streamed:
                del self.writes[serial]
            done = end
        yield dumped[done:]


def stand_ins_for(exchange: Exchange, params: SamplingParams) -> StandIns | None:
    """None unless the plugin is to write the logprobs of this HTTP request."""
    route, kind = exchange.route, params.output_kind
    if route not in WRITTEN_ROUTES or kind == RequestOutputKind.CUMULATIVE:
        return None
    streamed, for_generated = kind == RequestOutputKind.DELTA, route != _GENERATE
    narrow = 0 <= (params.num_logprobs or 0) < _LEAST_STREAMED_TOP_K
    if params.prompt_logprobs is None and (not for_generated or (streamed and narrow)):
        return None
    # Other code on the route, such as an endpoint plugin's, may read the logprobs.
    endpoint, state = exchange.scope["route"].endpoint, exchange.scope["app"].state
    modules = [type(getattr(state, n, None)).__module__ for n in WRITTEN_ROUTES[route]]
    while endpoint:  # by its globals, since a wrapper copies the name of what it wraps
        modules.append(getattr(endpoint, "__globals__", {}).get("__name__", ""))
        endpoint = getattr(endpoint, "__wrapped__", None)
    is_stock = all(module.startswith(_STOCK_PACKAGES) for module in modules)
    return StandIns(streamed, for_generated) if is_stock else None


class PromptStandIn(dict[int, Logprob]):
    """The one position that vLLM sees in place of a prompt's logprobs."""

    def __init__(
        self, stand_ins: StandIns, rows: Rows, unscored: int, flat: bool
    ) -> None:
        self.stand_ins = stand_ins
        self.last_passage = last = stand_ins.add_prompt(rows)
        self.scored = len(rows)
        self.unscored = unscored
        if not stand_ins.streamed:  # no stream has a `prompt_logprobs` field
            empty = [b"{}" if flat else b"null"] * unscored
            mark = stand_ins.mark(lambda: completion_json.prompt_logprobs(empty, last))
            self[0] = Logprob(0.0, None, mark)

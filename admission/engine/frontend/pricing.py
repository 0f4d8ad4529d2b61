"""What a request's logprobs will take of host memory, from its parameters."""

from dataclasses import dataclass

from vllm.outputs import RequestError
from vllm.sampling_params import RequestOutputKind, SamplingParams

from admission.cost import host
from admission.engine.frontend.body import COMPLETIONS, INVOCATIONS, RESPONSES, route_of
from admission.engine.frontend.calls import Call
from admission.engine.frontend.exchange import current_exchange
from admission.engine.frontend.recompute import scores_prompt

_ECHOING_ROUTES = COMPLETIONS, INVOCATIONS


def wants_logprobs(params: SamplingParams) -> bool:
    return scores_prompt(params) or params.num_logprobs is not None


def request_bytes(call: Call, params: SamplingParams, prompt_len: int) -> int:
    """What the request is sure to take. A `Meter` charges the rest as it comes."""
    rows = max(prompt_len - 1 - (params.prompt_logprob_start or 0), 0)
    size = _sure_rows(call, params, prompt_len) * _generated_row_bytes(call, params)
    forms = []
    if params.prompt_logprobs is not None:
        forms.append((_prompt_form(call, params), _width(call, params.prompt_logprobs)))
    if (given_ids := params.prompt_logprob_token_ids) is not None:
        form = host.GIVEN_JSON if call.http else host.GIVEN
        forms.append((form, _num_given(given_ids)))
    size += sum(form.size(rows, width) for form, width in forms)
    passing_row_bytes = sum(form.passing_entry_bytes * width for form, width in forms)
    return params.n * size + _add_passing(call, rows, passing_row_bytes)


@dataclass
class Meter:
    """Charges a call for the rows that one request generates past those paid for."""

    call: Call
    row_bytes: int
    paid_rows: int

    @classmethod
    def start(cls, call: Call, params: SamplingParams, prompt_len: int) -> "Meter":
        row_bytes = _generated_row_bytes(call, params)
        return cls(call, row_bytes, _sure_rows(call, params, prompt_len))

    def add(self, rows: int) -> RequestError | None:
        unpaid_rows = rows - self.paid_rows
        self.paid_rows = max(-unpaid_rows, 0)
        if unpaid_rows <= 0 or not self.row_bytes:
            return None
        self.call.needed_bytes += unpaid_rows * self.row_bytes
        return self.call.charge()


def _add_passing(call: Call, rows: int, row_bytes: int) -> int:
    """How much more the call needs for a moment, now that it has these rows too.

    The engine's arrays last only until they are converted. What arrives together
    is one long prompt, or a step's worth of short ones.
    """
    step_rows = call.front.vllm_config.scheduler_config.max_num_batched_tokens
    before, own = call.passing_bytes, rows * row_bytes
    call.passing_bytes = max(before, own, min(before + own, step_rows * row_bytes))
    return call.passing_bytes - before


def _prompt_form(call: Call, params: SamplingParams) -> host.Form:
    if not call.http:
        flat = host.FLAT_DECODED if params.detokenize else host.FLAT
        return flat if params.flat_logprobs else host.OBJECTS
    if call.body is None:
        return host.PROMPT_DUMPED
    if call.body.streamed:
        return host.ECHO_EVENT
    may_echo = params.num_logprobs is not None and _route() in _ECHOING_ROUTES
    return host.ECHO_JSON if may_echo else host.PROMPT_JSON


def _generated_row_bytes(call: Call, params: SamplingParams) -> int:
    if params.num_logprobs is None:
        return 0
    width = _width(call, params.num_logprobs)
    return max(form.size(1, width) for form in _generated_forms(call, params))


def _generated_forms(call: Call, params: SamplingParams) -> list[host.Form]:
    """The forms that a request's generated rows take, one after the other."""
    streamed = params.output_kind == RequestOutputKind.DELTA
    decoded = params.detokenize and params._detokenize_logprobs
    if params.flat_logprobs:
        kept = host.SAMPLED_FLAT_DECODED if decoded else host.SAMPLED_FLAT
    else:
        kept = host.OBJECTS if call.body is None else host.PACKED
    if not call.http or (streamed and _route() != RESPONSES):
        return [kept]
    if params.flat_logprobs and not params._detokenize_logprobs:
        return [host.TOKENS_JSON]  # vLLM writes these from arrays itself
    if kept is not host.PACKED:
        return [host.RESPONSE_EVENTS_DUMPED if streamed else host.SAMPLED_DUMPED]
    if streamed:
        return [host.RESPONSE_EVENTS]
    text = host.COMPLETION_JSON if _route() == COMPLETIONS else host.CHAT_JSON
    return [host.STACKED, text]


def _route() -> str | None:
    exchange = current_exchange.get()
    return None if exchange is None else route_of(exchange.scope)


def _sure_rows(call: Call, params: SamplingParams, prompt_len: int) -> int:
    """How many tokens a request will generate at the least."""
    room = max(call.front.max_model_len - prompt_len, 1)
    most_rows = min(params.max_tokens or room, room)
    may_stop = not params.ignore_eos or params.stop or params.stop_token_ids
    return min(max(params.min_tokens, 1), most_rows) if may_stop else most_rows


def _width(call: Call, top_k: int) -> int:
    vocab_size = call.front.vocab_size
    return 1 + (vocab_size if top_k == -1 else min(top_k, vocab_size))


def _num_given(ids: object) -> int:
    """vLLM has yet to validate `ids`, and will pad rows to the longest."""
    if isinstance(ids, list):
        return max((len(row) for row in ids if isinstance(row, list)), default=0)
    return (getattr(ids, "shape", None) or (0,))[-1]

"""What a request's logprobs will take of host memory, from its parameters."""

from dataclasses import dataclass

from vllm.outputs import RequestError
from vllm.sampling_params import RequestOutputKind, SamplingParams

from admission.cost import host
from admission.engine.frontend.calls import Call
from admission.engine.frontend.recompute import scores_prompt


def wants_logprobs(params: SamplingParams) -> bool:
    return scores_prompt(params) or params.num_logprobs is not None


def request_bytes(call: Call, params: SamplingParams, prompt_len: int) -> int:
    """What the request is sure to take. A `Meter` charges the rest as it comes."""
    rows = max(prompt_len - 1 - (params.prompt_logprob_start or 0), 0)
    size = _sure_rows(call, params, prompt_len) * _generated_row_bytes(call, params)
    if params.prompt_logprobs is not None:
        width = _width(call, params.prompt_logprobs)
        size += _prompt_form(call, params).size(rows, width)
    if params.prompt_logprob_token_ids is not None:
        form = host.GIVEN_ENCODED if call.http else host.GIVEN
        size += form.size(rows, _num_given(params.prompt_logprob_token_ids))
    return params.n * size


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


def _kept_form(params: SamplingParams) -> host.Form:
    """How vLLM keeps rows that nothing turns into JSON."""
    if not params.flat_logprobs:
        return host.OBJECTS
    return host.FLAT_DECODED if params.detokenize else host.FLAT


def _prompt_form(call: Call, params: SamplingParams) -> host.Form:
    if not call.http:
        return _kept_form(params)
    return host.DUMPED if call.body is None or params.flat_logprobs else host.WRITTEN


def _generated_row_bytes(call: Call, params: SamplingParams) -> int:
    if params.num_logprobs is None:
        return 0
    streamed = params.output_kind == RequestOutputKind.DELTA
    if not call.http or (streamed and call.body is None):
        form = _kept_form(params)
    elif streamed:
        form = host.SAMPLED_STREAMED
    else:
        form = host.DUMPED if call.body is None else host.SAMPLED_WRITTEN
    return form.size(1, _width(call, params.num_logprobs))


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

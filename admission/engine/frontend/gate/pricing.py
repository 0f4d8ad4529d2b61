"""What a request's logprobs will take of host memory, from its parameters."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm.outputs import RequestError
from vllm.sampling_params import RequestOutputKind, SamplingParams

from admission.cost import host
from admission.engine.frontend.gate.tickets import Ticket

COMPLETIONS = "/v1/completions"
INVOCATIONS = "/invocations"  # SageMaker's way to reach completions and chat
RESPONSES = "/v1/responses"


class Delivery(NamedTuple):
    """How a call's logprobs leave: as Python's objects, or as a route's JSON."""

    route: str | None = None
    # Whether the plugin writes these rows' JSON, and not vLLM.
    writes_prompt: bool = False
    writes_generated: bool = False


def scores_prompt(params: SamplingParams) -> bool:
    return (
        params.prompt_logprobs is not None
        or params.prompt_logprob_token_ids is not None
    )


def wants_logprobs(params: SamplingParams) -> bool:
    return scores_prompt(params) or params.num_logprobs is not None


class Price(NamedTuple):
    """For one request of the call that has this ticket."""

    ticket: Ticket
    params: SamplingParams
    prompt_len: int
    delivery: Delivery = Delivery()

    def add_to_ticket(self) -> None:
        """What the request is sure to take. A `Meter` charges the rest as it comes."""
        params, ticket = self.params, self.ticket
        rows = max(self.prompt_len - 1 - (params.prompt_logprob_start or 0), 0)
        size = self._sure_rows() * self._generated_row_bytes()
        forms = []
        if params.prompt_logprobs is not None:
            forms.append((self._prompt_form(), self._width(params.prompt_logprobs)))
        if (given_ids := params.prompt_logprob_token_ids) is not None:
            form = host.GIVEN if self.delivery.route is None else host.GIVEN_JSON
            forms.append((form, _num_given(given_ids)))
        size += sum(form.size(rows, width) for form, width in forms)

        # The engine's arrays last only until they are converted. What arrives together
        # is one long prompt, or a step's worth of short ones.
        row_bytes = sum(form.passing_entry_bytes * width for form, width in forms)
        step_rows = ticket.gate.vllm_config.scheduler_config.max_num_batched_tokens
        before, own = ticket.passing_bytes, rows * row_bytes
        ticket.passing_bytes = max(
            before, own, min(before + own, step_rows * row_bytes)
        )
        ticket.needed_bytes += params.n * size + ticket.passing_bytes - before

    def meter(self, json_index: int | None) -> "Meter":
        row_bytes = self._generated_row_bytes()
        return Meter(self.ticket, row_bytes, self._sure_rows(), json_index)

    def _prompt_form(self) -> host.Form:
        params, route = self.params, self.delivery.route
        if route is None:
            flat = host.FLAT_DECODED if params.detokenize else host.FLAT
            return flat if params.flat_logprobs else host.OBJECTS
        if not self.delivery.writes_prompt:
            return host.PROMPT_DUMPED
        if params.output_kind == RequestOutputKind.DELTA:
            return host.ECHO_EVENT
        has_echo = route in (COMPLETIONS, INVOCATIONS)
        may_echo = has_echo and params.num_logprobs is not None
        return host.ECHO_JSON if may_echo else host.PROMPT_JSON

    def _generated_row_bytes(self) -> int:
        if (top_k := self.params.num_logprobs) is None:
            return 0
        return max(form.size(1, self._width(top_k)) for form in self._generated_forms())

    def _generated_forms(self) -> list[host.Form]:
        """The forms that a request's generated rows take, one after the other."""
        params, route = self.params, self.delivery.route
        streamed = params.output_kind == RequestOutputKind.DELTA
        if params.flat_logprobs:
            decoded = params.detokenize and params._detokenize_logprobs
            kept = host.SAMPLED_FLAT_DECODED if decoded else host.SAMPLED_FLAT
        else:
            kept = host.PACKED if self.delivery.writes_generated else host.OBJECTS
        if streamed and route == RESPONSES:
            return [host.RESPONSE_EVENTS]
        if route is None or streamed:
            return [kept]
        if params.flat_logprobs and not params._detokenize_logprobs:
            return [host.TOKENS_JSON]  # vLLM writes these from arrays itself
        if kept is not host.PACKED:
            return [host.SAMPLED_DUMPED]
        text = host.COMPLETION_JSON if route == COMPLETIONS else host.CHAT_JSON
        return [host.STACKED, text]

    def _sure_rows(self) -> int:
        """How many tokens the request will generate at the least."""
        params, model = self.params, self.ticket.gate.vllm_config.model_config
        room = max(model.max_model_len - self.prompt_len, 1)
        most_rows = min(params.max_tokens or room, room)
        may_stop = not params.ignore_eos or params.stop or params.stop_token_ids
        return min(max(params.min_tokens, 1), most_rows) if may_stop else most_rows

    def _width(self, top_k: int) -> int:
        vocab_size = self.ticket.gate.vllm_config.model_config.get_vocab_size()
        return 1 + (vocab_size if top_k == -1 else min(top_k, vocab_size))


@dataclass
class Meter:
    """Charges a call for the rows that one request generates past those paid for."""

    ticket: Ticket
    row_bytes: int
    paid_rows: int
    # Its prompt's index in the call, if its rows must be fit for JSON.
    json_index: int | None

    def add(self, rows: int) -> RequestError | None:
        unpaid_rows = rows - self.paid_rows
        self.paid_rows = max(-unpaid_rows, 0)
        if unpaid_rows <= 0 or not self.row_bytes:
            return None
        self.ticket.needed_bytes += unpaid_rows * self.row_bytes
        return self.ticket.charge()


def _num_given(ids: object) -> int:
    """vLLM has yet to validate `ids`, and will pad rows to the longest."""
    if isinstance(ids, list):
        return max((len(row) for row in ids if isinstance(row, list)), default=0)
    return (getattr(ids, "shape", None) or (0,))[-1]

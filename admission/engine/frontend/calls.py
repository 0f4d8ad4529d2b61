"""A call: the requests whose results are in host memory together."""

import asyncio
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass

from vllm.outputs import RequestError
from vllm.sampling_params import RequestOutputKind, SamplingParams

from admission.controller.host_gate import Booking, HostGate
from admission.cost.host import host_bytes
from admission.engine.frontend.body import Body
from admission.engine.frontend.state import FrontEnd
from admission.engine.messages import request_error

# Chat's default max_tokens is the rest of the context, which few answers use.
# So no more than this is set aside, and later rows are charged as they come.
EXPECTED_GENERATED_ROWS = 256


def wants_logprobs(params: SamplingParams) -> bool:
    return params.prompt_logprobs is not None or params.num_logprobs is not None


class Call:
    """One HTTP call, or one offline batch, and its booking at the gate."""

    def __init__(self, front: FrontEnd, gate: HostGate, *, http: bool) -> None:
        self.front = front
        self.gate = gate
        self.http = http
        # Set where the plugin writes this call's prompt logprobs itself.
        self.body: Body | None = None
        # Hashes of the multimodal items that the engine has yet to see.
        self.media: list[str] = []
        self.user: str | None = None
        self._id = secrets.token_hex(16)
        self._id_taken = False
        self._wait_over = asyncio.Event()
        self._entered = False
        self.booking = Booking(wake=self._wait_over.set)

    def take_id(self) -> str:
        self._id_taken = True
        return self._id

    def renew_id(self) -> None:
        """A request made after others have left must not pass for their sibling."""
        if self._id_taken:
            self._id, self._id_taken = secrets.token_hex(16), False

    def add(self, params: SamplingParams, prompt_len: int) -> None:
        """Count one more request's results as part of this call."""
        prompt_bytes = 0
        if params.prompt_logprobs is not None:
            prompt_bytes = host_bytes(
                prompt_len - 1 - min(params.prompt_logprob_start or 0, prompt_len - 1),
                self._top_k(params.prompt_logprobs),
                self.http,
                dumped=self.body is None,
            )
        row_bytes = self.generated_row_bytes(params)
        sure_rows = self.sure_rows(params, prompt_len)
        rows = min(self._most_rows(params, prompt_len), EXPECTED_GENERATED_ROWS)
        self.booking.needed_bytes += params.n * (prompt_bytes + sure_rows * row_bytes)
        if self.http:
            expected_bytes = prompt_bytes + max(rows, sure_rows) * row_bytes
            self.booking.expected_bytes += params.n * expected_bytes

    def generated_row_bytes(self, params: SamplingParams) -> int:
        if params.num_logprobs is None:
            return 0
        # A stream sends its rows as it goes, and keeps only vLLM's objects.
        at_once = self.http and params.output_kind != RequestOutputKind.DELTA
        return host_bytes(1, self._top_k(params.num_logprobs), at_once, dumped=True)

    def sure_rows(self, params: SamplingParams, prompt_len: int) -> int:
        """How many tokens a request will generate at the least."""
        most_rows = self._most_rows(params, prompt_len)
        may_stop = not params.ignore_eos or params.stop or params.stop_token_ids
        return min(max(params.min_tokens, 1), most_rows) if may_stop else most_rows

    def charge(self) -> RequestError | None:
        """Tell the gate what the call needs now. Only the first time may queue it."""
        if not self._entered:
            self._entered = True
            self.gate.enter(self.booking, time.monotonic())
        elif self.gate.holds(self.booking):
            self.gate.grow(self.booking)
        self.front.export()
        return self.error

    @property
    def waiting(self) -> bool:
        return not self.gate.holds(self.booking) and self.booking.refusal is None

    @property
    def error(self) -> RequestError | None:
        refusal = self.booking.refusal
        if refusal is None or not self.front.enforcing:
            return None
        return request_error(refusal)

    async def wait(self) -> None:
        await self._wait_over.wait()

    def close(self) -> None:
        self.body = None
        if self._entered:
            self.gate.leave(self.booking, time.monotonic())
            self.front.export()

    def _top_k(self, asked: int) -> int:
        vocab_size = self.front.vllm_config.model_config.get_vocab_size()
        return vocab_size if asked == -1 else min(asked, vocab_size)

    def _most_rows(self, params: SamplingParams, prompt_len: int) -> int:
        room = max(self.front.vllm_config.model_config.max_model_len - prompt_len, 1)
        return min(params.max_tokens or room, room)


@dataclass
class Meter:
    """Charges a call for the rows that one request generates past those paid for."""

    call: Call
    row_bytes: int
    paid_rows: int

    def add(self, rows: int) -> RequestError | None:
        self.paid_rows -= rows
        if self.paid_rows >= 0:
            return None
        self.call.booking.needed_bytes -= self.paid_rows * self.row_bytes
        self.paid_rows = 0
        return self.call.charge()


# The call whose request is being added to the engine.
current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)

"""`AsyncLLM`'s seam: every generating route meets the host gate here.

A route makes all of a call's generators before it starts any. So each is
counted when it is made, and the first to start asks the gate for them all.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm.inputs import split_enc_dec_input
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from admission.engine.frontend import parameters
from admission.engine.frontend.body import Body
from admission.engine.frontend.calls import Call, current_call, wants_logprobs
from admission.engine.frontend.recompute import scores_prompt
from admission.engine.frontend.state import FrontEnd, attach, front_ends
from admission.engine.seams import wrap

SEAMS = (
    "vllm.inputs:split_enc_dec_input",
    "vllm.v1.engine.async_llm:AsyncLLM.generate",
)

# Routes that do nothing with prompt logprobs but dump them as JSON.
WRITTEN_ROUTES = {"/v1/completions", "/v1/chat/completions", "/inference/v1/generate"}
_REVIEW_SECONDS = 0.1


@dataclass
class Exchange:
    """An HTTP request being answered, and its call if it asks for logprobs."""

    scope: Mapping[str, Any]
    call: Call | None = None
    # A background response goes on after its HTTP request.
    over: bool = False
    user: str | None = None


current_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


def install(install_http: Callable[[], None]) -> None:
    @wrap(AsyncLLM, "__init__")
    def _(
        original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(engine, *args, **kwargs)
        if attach(engine):
            install_http()

    @wrap(AsyncLLM, "generate")
    def _(
        original: Callable[..., Any],
        engine: Any,
        prompt: Any,
        sampling_params: SamplingParams,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        params = sampling_params
        outputs = original(engine, prompt, params, *args, **kwargs)
        front = front_ends.get(engine.input_processor)
        if front is None:
            return outputs
        exchange = current_exchange.get()
        if exchange is not None and exchange.over:
            exchange = None
        decoder_input = _decoder_input(prompt)
        if (
            exchange
            and front.enforcing
            and params.output_kind == RequestOutputKind.DELTA
        ):
            _vet_stream(engine, front, params, decoder_input)
        gated = wants_logprobs(params) or scores_prompt(params)
        if not gated and front.policy.queue.order != "fair":
            return outputs

        call = exchange.call if exchange else None
        if call is None:
            call = Call(front, front.gate, http=exchange is not None)
            if front.vllm_config.scheduler_config.policy == "priority":
                call.booking.priority = kwargs.get("priority", 0)
            if exchange is not None:
                exchange.call, call.user = call, exchange.user
                call.body = _body_for(exchange, params)
        if decoder_input.get("prompt_echo_mask") is not None:
            call.body = None
        call.renew_id()
        call.add(params, _length(decoder_input))
        call.media += _media(decoder_input)
        return _once_admitted(call, outputs, close=exchange is None)


async def admit(call: Call) -> None:
    """Return once the call holds its bytes, or raise its refusal."""
    front = call.front
    if not call.booking.needed_bytes:
        return
    front.follow_policy()
    if call.charge() or call.waiting:
        front.forget_media(call.media)
        call.media = []
    if call.waiting:
        if front.reviewer is None or front.reviewer.done():
            front.reviewer = asyncio.create_task(_review_waiters(front))
        await call.wait()
    if call.error:
        raise call.error.to_exception()


async def _review_waiters(front: FrontEnd) -> None:
    while front.gate.waiting:
        await asyncio.sleep(_REVIEW_SECONDS)
        front.follow_policy()
        front.gate.review(time.monotonic())
        front.export()


async def _once_admitted(
    call: Call, outputs: AsyncGenerator[Any, None], close: bool
) -> AsyncGenerator[Any, None]:
    try:
        async with aclosing(outputs):
            await admit(call)
            # vLLM adds the request on the way to its first output.
            adding = current_call.set(call)
            try:
                output = await anext(outputs, None)
            finally:
                current_call.reset(adding)
            while output is not None:
                yield output
                output = await anext(outputs, None)
    finally:
        if close:
            call.close()


def _body_for(exchange: Exchange, params: SamplingParams) -> Body | None:
    route = getattr(exchange.scope.get("route"), "path", None)
    at_once = params.output_kind == RequestOutputKind.FINAL_ONLY
    return Body() if at_once and route in WRITTEN_ROUTES else None


def _vet_stream(
    engine: Any, front: FrontEnd, params: SamplingParams, decoder_input: dict[str, Any]
) -> None:
    """Refuse now, while there can still be a 400: a stream starts with its 200."""
    if params.min_tokens:
        params = params.clone()
        params.update_from_generation_config(
            engine.input_processor.generation_config_fields,
            engine.renderer.get_eos_token_id(),
        )
    faults = parameters.faults(params, _length(decoder_input), front.vllm_config)
    if fault := next(faults, None):
        front.forget_media(_media(decoder_input))
        parameters.refuse(front, fault)


def _decoder_input(prompt: Any) -> dict[str, Any]:
    """Routes pass rendered prompts. Of any other, only token ids can be counted."""
    if not isinstance(prompt, dict):
        return {}
    return split_enc_dec_input(prompt)[1] if "type" in prompt else prompt


def _length(decoder_input: dict[str, Any]) -> int:
    tokens = decoder_input.get("prompt_embeds", decoder_input.get("prompt_token_ids"))
    return 1 if tokens is None else len(tokens)


def _media(decoder_input: dict[str, Any]) -> list[str]:
    hashes = decoder_input.get("mm_hashes", {})
    return [item for items in hashes.values() for item in items]

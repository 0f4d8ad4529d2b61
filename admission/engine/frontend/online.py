"""`AsyncLLM`'s patch: every generating route meets the host gate here.

A route makes all of a call's generators before it starts any. So each is
priced when it is made, and the first to start waits at the gate for them all.
"""

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from vllm.inputs import split_enc_dec_input
from vllm.outputs import RequestOutput
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM

from admission.engine import parameters
from admission.engine.frontend.call import Call, http_or_new_call
from admission.engine.frontend.front_end import FrontEnd, front_ends
from admission.engine.frontend.gate.pricing import Price, wants_logprobs
from admission.engine.frontend.results.stand_ins import stand_ins_for
from admission.engine.messages import nan_error
from admission.engine.patches import wrap

Outputs = AsyncGenerator[RequestOutput, None]


def install() -> None:
    wrap(AsyncLLM, "generate")(generate_in_a_call)


def generate_in_a_call(
    original: Callable[..., Outputs],
    engine: Any,
    prompt: Any,
    sampling_params: SamplingParams,
    request_id: str,
    **options: Any,
) -> Outputs:
    params, front = sampling_params, front_ends.get(engine.input_processor)
    if front is None:
        return original(engine, prompt, params, request_id, **options)
    front.exporter.keep_pulling()  # if the engine was built outside the event loop
    is_gated, decoder_input = wants_logprobs(params), _decoder_input(prompt)
    if is_gated and decoder_input is None:
        again = partial(generate_in_a_call, original, engine, **options)
        again = partial(again, sampling_params=params, request_id=request_id)
        return _once_rendered(front, prompt, options.get("tokenization_kwargs"), again)

    call = http_or_new_call()
    exchange, is_stream = call.exchange, params.output_kind == RequestOutputKind.DELTA
    is_checked = exchange and is_stream and front.enforcing and _is_rendered(prompt)
    if is_checked and parameters.is_at_risk(params):
        # A stream starts with its 200, so now is the last chance for a 400. This
        # runs the input processor's checks, and drops the request that it makes.
        engine.input_processor.process_inputs(request_id, prompt, params, ("generate",))
    outputs = original(engine, prompt, params, request_id, **options)
    if not (is_gated or front.takes_turns or (exchange and exchange.awaits_generate)):
        return outputs

    if is_gated and decoder_input is not None:
        _price(front, call, decoder_input, params, options.get("priority", 0))
    call.add(request_id)
    return _once_let_in(call, outputs, refuses_nan=front.enforcing)


def _price(
    front: FrontEnd,
    call: Call,
    prompt: dict[str, Any],
    params: SamplingParams,
    priority: int,
) -> None:
    if prompt.get("prompt_echo_mask") is not None:
        call.stand_ins = None
    elif call.exchange and not call.indexes and front.enforcing:
        call.stand_ins = stand_ins_for(call.exchange, params)
    ticket = call.ticket_for(front.gate, priority)
    tokens = prompt.get("prompt_embeds", prompt.get("prompt_token_ids"))
    prompt_len = 0 if tokens is None else len(tokens)
    Price(ticket, params, prompt_len, call.delivery).add_to_ticket()
    for hashes in prompt.get("mm_hashes", {}).values():
        ticket.media += hashes


async def _once_rendered(
    front: FrontEnd,
    prompt: Any,
    tokenizer_options: dict[str, Any] | None,
    generate: Callable[[Any], Outputs],
) -> Outputs:
    """A text's or an image's length is known only once it has been rendered."""
    renderer = front.renderer
    options = renderer.default_cmpl_tok_params.with_kwargs(**tokenizer_options or {})
    parsed = parse_model_prompt(front.vllm_config.model_config, prompt)
    (rendered,) = await renderer.render_cmpl_async([parsed], options)
    async with aclosing(generate(rendered)) as outputs:
        async for output in outputs:
            yield output


async def _once_let_in(call: Call, outputs: Outputs, refuses_nan: bool) -> Outputs:
    exchange = call.exchange
    try:
        async with aclosing(outputs):
            if exchange and exchange.awaits_generate:
                await exchange.release()
            if call.ticket:
                await call.ticket.wait()
            with call.as_current():  # vLLM adds the request on the way to this
                output = await anext(outputs, None)
            while output is not None:
                if exchange and refuses_nan:
                    _raise_if_nan(call, output)
                elif output.finished and not exchange:
                    call.close()  # its reader may never ask for more
                yield output
                output = await anext(outputs, None)
    finally:
        if not exchange:
            call.close()


def _raise_if_nan(call: Call, output: RequestOutput) -> None:
    """One NaN logit spoils its whole row, and so the sum over the sampled tokens."""
    for choice in output.outputs:
        if math.isnan(choice.cumulative_logprob or 0.0):
            raise nan_error(call.indexes[output.request_id]).to_exception()


def _is_rendered(prompt: Any) -> bool:
    return isinstance(prompt, dict) and "type" in prompt


def _decoder_input(prompt: Any) -> dict[str, Any] | None:
    """None if it has yet to be rendered. Routes pass only rendered prompts."""
    if _is_rendered(prompt):
        return split_enc_dec_input(prompt)[1]
    if isinstance(prompt, EngineCoreRequest):
        embeds = prompt.prompt_embeds
        return {
            "prompt_token_ids": prompt.prompt_token_ids if embeds is None else embeds
        }
    # A streamed input is priced a piece at a time, by the input processor.
    return {} if isinstance(prompt, AsyncGenerator) else None

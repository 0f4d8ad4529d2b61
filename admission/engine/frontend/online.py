"""`AsyncLLM`'s patches: every generating route meets the host gate here.

A route makes all of a call's generators before it starts any. So each is
counted when it is made, and the first to start asks the gate for them all.
"""

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from vllm.inputs import split_enc_dec_input
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from admission.engine.frontend import parameters, pricing
from admission.engine.frontend.body import body_for
from admission.engine.frontend.calls import Call, current_call, nan_error
from admission.engine.frontend.exchange import live_exchange, open_call
from admission.engine.frontend.state import front_ends
from admission.engine.patches import wrap


def install() -> None:
    wrap(AsyncLLM, "generate")(generate_in_a_call)


def generate_in_a_call(
    original: Callable[..., Any],
    engine: Any,
    prompt: Any,
    sampling_params: SamplingParams,
    request_id: str,
    **options: Any,
) -> AsyncGenerator[RequestOutput, None]:
    params = sampling_params
    outputs = original(engine, prompt, params, request_id, **options)
    front = front_ends.get(engine.input_processor)
    if front is None:
        return outputs
    exchange = live_exchange()
    if exchange and front.enforcing and _is_risky_stream(prompt, params):
        # A stream starts with its 200, so now is the last chance for a 400. This
        # runs the input processor's checks, and drops the request that it makes.
        engine.input_processor.process_inputs(request_id, prompt, params, ("generate",))
    gated = pricing.wants_logprobs(params)
    if not gated and not front.takes_turns:
        return outputs

    call = open_call(front, exchange, options.get("priority", 0))
    size_bytes = 0
    if gated:
        decoder_input = _decoder_input(prompt)
        if decoder_input.get("prompt_echo_mask") is not None:
            call.body = None
        elif exchange and not call.request_ids:
            call.body = body_for(exchange.scope, params)
        size_bytes = pricing.request_bytes(call, params, _length(decoder_input))
        call.media += _media(decoder_input)
    call.add(request_id, size_bytes)
    return _once_admitted(call, outputs)


async def _once_admitted(
    call: Call, outputs: AsyncGenerator[RequestOutput, None]
) -> AsyncGenerator[RequestOutput, None]:
    try:
        async with aclosing(outputs):
            await call.admit()
            # vLLM adds the request on the way to its first output.
            adding = current_call.set(call)
            try:
                output = await anext(outputs, None)
            finally:
                current_call.reset(adding)
            while output is not None:
                if call.http and call.front.enforcing:
                    _raise_if_nan(call, output)
                elif output.finished and not call.http:
                    call.close()  # its reader may never ask for more
                yield output
                output = await anext(outputs, None)
    finally:
        if not call.http:
            call.close()


def _is_risky_stream(prompt: Any, params: SamplingParams) -> bool:
    return (
        params.output_kind == RequestOutputKind.DELTA
        and parameters.is_at_risk(params)
        and _is_rendered(prompt)
    )


def _is_rendered(prompt: Any) -> bool:
    return isinstance(prompt, dict) and "type" in prompt


def _raise_if_nan(call: Call, output: RequestOutput) -> None:
    """One NaN logit spoils its whole row, and so the sum over the sampled tokens."""
    for choice in output.outputs:
        if math.isnan(choice.cumulative_logprob or 0.0):
            raise nan_error(call.request_ids.index(output.request_id)).to_exception()


def _decoder_input(prompt: Any) -> dict[str, Any]:
    """Routes pass rendered prompts. Of any other, only token ids can be counted."""
    if _is_rendered(prompt):
        return split_enc_dec_input(prompt)[1]
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    return prompt if isinstance(prompt, dict) else {}


def _length(decoder_input: dict[str, Any]) -> int:
    tokens = decoder_input.get("prompt_embeds", decoder_input.get("prompt_token_ids"))
    return 1 if tokens is None else len(tokens)


def _media(decoder_input: dict[str, Any]) -> list[str]:
    hashes = decoder_input.get("mm_hashes", {})
    return [item for items in hashes.values() for item in items]

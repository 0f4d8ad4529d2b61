"""The output processor's patches: cheap logprobs, growing results and failures."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import OutputProcessor

from admission.engine.frontend.call import Call, current_call
from admission.engine.frontend.front_end import FrontEnd, front_ends
from admission.engine.frontend.gate.pricing import Price, wants_logprobs
from admission.engine.frontend.results.processor import KNOWN_ENTRIES, BulkLogprobs
from admission.engine.frontend.scores.slots import SlotLogprobs
from admission.engine.messages import ERROR_PREFIX, nan_error
from admission.engine.patches import wrap


def install() -> None:
    wrap(OutputProcessor, "add_request")(equip_request)
    wrap(OutputProcessor, "process_outputs")(watch_outputs)


def equip_request(
    original: Callable[..., None],
    processor: Any,
    request: EngineCoreRequest,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(processor, request, *args, **kwargs)
    front, params = front_ends.get(processor), request.sampling_params
    state = processor.request_states.get(request.request_id)
    if front is None or params is None or state is None or request.resumable:
        return
    if state.parent_req is not None and not front.remote_core:
        # The n choices share one object, and the scheduler takes the tags off it.
        request.sampling_params = copy.copy(params)
    if not wants_logprobs(params):
        return
    call, stand_ins = current_call.get() or Call(), None
    if slot := call.slots.pop(state.external_req_id, None):
        state.logprobs_processor = SlotLogprobs(slot)
        return
    if call.ticket and (index := call.indexes.get(state.external_req_id)) is not None:
        price = Price(call.ticket, params, state.prompt_len, call.delivery)
        json_index = index if call.exchange and front.enforcing else None
        front.meters[state], stand_ins = price.meter(json_index), call.stand_ins
    stock = state.logprobs_processor
    if front.enforcing and KNOWN_ENTRIES and type(stock) is LogprobsProcessor:
        state.logprobs_processor = BulkLogprobs(
            stock, front.token_text, stand_ins, state.prompt_token_ids
        )


def watch_outputs(
    original: Callable[..., Any],
    processor: Any,
    outputs: list[EngineCoreOutput],
    *args: Any,
    **kwargs: Any,
) -> Any:
    front, states, failed = front_ends.get(processor), processor.request_states, []
    if front and front.failures is not None:
        # With no queue to put an error on, vLLM would drop its message.
        for output in outputs:
            is_ours = output.error and output.error.message.startswith(ERROR_PREFIX)
            if is_ours and (state := states.get(output.request_id)):
                front.failures[state.external_req_id] = output.error
    elif front and front.gate.held_bytes:
        for output in outputs:
            state = states.get(output.request_id)
            if state and (error := _fault(front, state, output)):
                output.error, output.finish_reason = error, FinishReason.ERROR
                failed.append(output.request_id)
    processed = original(processor, outputs, *args, **kwargs)
    processed.reqs_to_abort += failed
    return processed


def _fault(
    front: FrontEnd, state: Any, output: EngineCoreOutput
) -> RequestError | None:
    """Why the request must end here: rows that the gate refuses, or that JSON lacks."""
    if (meter := front.meters.get(state)) is None:
        return None
    rows = output.new_prompt_logprobs_tensors
    if rows is not None and meter.json_index is not None:
        is_finite = rows.logprobs.numpy().max(initial=0.0) < np.inf
        if not is_finite:
            return nan_error(meter.json_index)
    return meter.add(len(output.new_token_ids))

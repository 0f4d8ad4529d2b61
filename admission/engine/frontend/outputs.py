"""The output processor's patches: cheap logprobs, growing results and failures."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import OutputProcessor

from admission.engine.frontend.calls import current_call, nan_error
from admission.engine.frontend.logprobs import KNOWN_ENTRIES, BulkLogprobs
from admission.engine.frontend.pricing import Meter, wants_logprobs
from admission.engine.frontend.scores.slots import SlotLogprobs, take_slot
from admission.engine.frontend.state import FrontEnd, front_ends
from admission.engine.messages import ERROR_PREFIX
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
    if slot := take_slot(params):
        state.logprobs_processor = SlotLogprobs(slot)
        return
    call, stock = current_call.get(), state.logprobs_processor
    if call is not None and not front.offline:
        state.admission_meter = Meter.start(call, params, state.prompt_len)
    if front.enforcing and KNOWN_ENTRIES and type(stock) is LogprobsProcessor:
        state.logprobs_processor = BulkLogprobs(
            stock, front.token_text, call.body if call else None, state.prompt_token_ids
        )


def watch_outputs(
    original: Callable[..., Any],
    processor: Any,
    outputs: list[EngineCoreOutput],
    *args: Any,
    **kwargs: Any,
) -> Any:
    front = front_ends.get(processor)
    if front is None or not (front.offline or front.gate.held_bytes):
        return original(processor, outputs, *args, **kwargs)

    states = processor.request_states
    if front.offline:
        _note_failures(front, states, outputs)
        processed = original(processor, outputs, *args, **kwargs)
        for result in processed.request_outputs if front.failures else ():
            if result.finished and result.request_id in front.failures:
                result.admission_error = front.failures.pop(result.request_id)
        return processed

    failed, held_bytes = [], front.gate.held_bytes
    for output in outputs:
        state = states.get(output.request_id)
        if hasattr(state, "admission_meter") and (error := _fault(state, output)):
            output.error, output.finish_reason = error, FinishReason.ERROR
            failed.append(output.request_id)
    if failed or front.gate.held_bytes != held_bytes:
        front.export()
    processed = original(processor, outputs, *args, **kwargs)
    processed.reqs_to_abort += failed
    return processed


def _note_failures(
    front: FrontEnd, states: dict[str, Any], outputs: list[EngineCoreOutput]
) -> None:
    """With no queue to put an error on, vLLM would drop its message."""
    for output in outputs:
        error = output.error
        ours = error is not None and error.message.startswith(ERROR_PREFIX)
        if ours and (state := states.get(output.request_id)):
            front.failures[state.external_req_id] = error


def _fault(state: Any, output: EngineCoreOutput) -> RequestError | None:
    """Why the request must end here: rows that the gate refuses, or that JSON lacks."""
    meter, rows = state.admission_meter, output.new_prompt_logprobs_tensors
    call = meter.call
    for_json = rows is not None and call.http and call.front.enforcing
    if for_json and not rows.logprobs.numpy().max(initial=0.0) < np.inf:
        return nan_error(call.request_ids.index(state.external_req_id))
    return meter.add(len(output.new_token_ids))

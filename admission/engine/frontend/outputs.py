"""The output processor's seams: cheap logprobs, growing results and failures."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.logprobs import Logprob
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import OutputProcessor

from admission.engine.frontend.calls import Meter, current_call, wants_logprobs
from admission.engine.frontend.logprobs import BulkLogprobs
from admission.engine.frontend.state import FrontEnd, front_ends
from admission.engine.frontend.writer import Entry
from admission.engine.messages import ERROR_PREFIX
from admission.engine.seams import wrap

SEAMS = (
    "vllm.v1.engine.output_processor:OutputProcessor.add_request",
    "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
)

_KNOWN_ENTRIES = (
    tuple(field.name for field in dataclasses.fields(Logprob))
    == Entry.__struct_fields__
)


def install() -> None:
    @wrap(OutputProcessor, "add_request")
    def _(
        original: Callable[..., None],
        processor: Any,
        request: EngineCoreRequest,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(processor, request, *args, **kwargs)
        front, params = front_ends.get(processor), request.sampling_params
        state = processor.request_states.get(request.request_id)
        if (
            front
            and params
            and wants_logprobs(params)
            and state
            and not request.resumable
        ):
            _equip(state, request, front)

    @wrap(OutputProcessor, "process_outputs")
    def _(
        original: Callable[..., Any],
        processor: Any,
        outputs: list[EngineCoreOutput],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        front = front_ends.get(processor)
        if front is None:
            return original(processor, outputs, *args, **kwargs)

        states = processor.request_states
        outgrown = _fail_outgrown(states, outputs) if front.gate.held_bytes else []
        for output in outputs:
            if output.error and output.error.message.startswith(ERROR_PREFIX):
                # With no queue to put it on, vLLM would drop the message.
                state = states.get(output.request_id)
                if state is not None and state.queue is None:
                    front.failures[state.external_req_id] = output.error

        processed = original(processor, outputs, *args, **kwargs)
        processed.reqs_to_abort += outgrown
        if front.failures:
            for result in processed.request_outputs:
                if result.finished and result.request_id in front.failures:
                    result.admission_error = front.failures.pop(result.request_id)
        return processed


def _equip(state: Any, request: EngineCoreRequest, front: FrontEnd) -> None:
    call, params = current_call.get(), request.sampling_params
    if call is not None and params.num_logprobs is not None:
        state.admission_meter = Meter(
            call,
            call.generated_row_bytes(params),
            call.sure_rows(params, state.prompt_len),
        )
    stock = state.logprobs_processor
    if front.enforcing and _KNOWN_ENTRIES and type(stock) is LogprobsProcessor:
        state.logprobs_processor = BulkLogprobs(
            stock, front.token_text, call.body if call else None, state.prompt_token_ids
        )


def _fail_outgrown(
    states: dict[str, Any], outputs: list[EngineCoreOutput]
) -> list[str]:
    """Fail the requests whose new rows the gate refuses, and give their ids."""
    failed = []
    for output in outputs:
        meter = getattr(states.get(output.request_id), "admission_meter", None)
        if meter and (error := meter.add(len(output.new_token_ids))):
            output.error, output.finish_reason = error, FinishReason.ERROR
            failed.append(output.request_id)
    return failed

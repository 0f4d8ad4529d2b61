"""The input processor's patch: the last look at a request before the engine's."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from vllm.exceptions import VLLMError
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from admission.engine import parameters
from admission.engine.frontend.call import Call, current_call
from admission.engine.frontend.front_end import FrontEnd, front_ends
from admission.engine.frontend.gate import transport
from admission.engine.frontend.gate.pricing import Price, scores_prompt, wants_logprobs
from admission.engine.messages import Tags, set_tags
from admission.engine.patches import wrap


def install() -> None:
    wrap(InputProcessor, "process_inputs")(check_and_tag)


def check_and_tag(
    original: Callable[..., EngineCoreRequest],
    processor: Any,
    *args: Any,
    **kwargs: Any,
) -> EngineCoreRequest:
    """The request has a copy of the client's params, which is ours to edit."""
    request = original(processor, *args, **kwargs)
    front = front_ends.get(processor)
    if front is None or request.sampling_params is None:
        return request
    call = current_call.get()
    try:
        _check(request, front, call)
    except VLLMError:
        features = request.mm_features or ()
        front.gate.forget_media([item.mm_hash or item.identifier for item in features])
        raise
    if scores_prompt(request.sampling_params) or front.takes_turns:
        # The pieces of a streamed input are sent at different times.
        _tag(request, front, call if call and not request.resumable else Call())
    return request


def _check(request: EngineCoreRequest, front: FrontEnd, call: Call | None) -> None:
    params = request.sampling_params
    prompt_len = length_from_prompt_token_ids_or_embeds(
        request.prompt_token_ids, request.prompt_embeds
    )
    fault = transport.fault(request) if front.remote_core else None
    if fault := fault or parameters.first_fault(params, prompt_len, front.vllm_config):
        front.gate.count_bad_parameter()
        if front.enforcing:
            raise fault

    # `AsyncLLM` prices other requests sooner, so that a call waits only once.
    if call and (call.is_batch or request.resumable) and wants_logprobs(params):
        ticket = call.ticket_for(front.gate)
        Price(ticket, params, prompt_len, call.delivery).add_to_ticket()
        if call.is_batch:
            ticket.check_alone()
        elif error := ticket.charge():
            raise error.to_exception()


def _tag(request: EngineCoreRequest, front: FrontEnd, call: Call) -> None:
    params, tags = request.sampling_params, Tags()
    if slot := call.slots.get(request.request_id):
        # Not sooner: vLLM would refuse a start at the last row that is sent.
        tags, params.prompt_logprob_start = slot.tags(), slot.start - 1
    elif (
        front.enforcing
        and scores_prompt(params)
        and params.temperature > 0
        and front.gate.follow_policy().scoring.apply_temperature
    ):
        tags = Tags(temperature=float(params.temperature))
    tags = replace(tags, call=call.id_for(request.request_id), user=call.user)
    if (items := request.mm_features) and not front.has_seen_media_names:
        are_hashed = all((item.mm_hash or "").startswith("content:") for item in items)
        tags = replace(tags, media_are_hashed=are_hashed)
    set_tags(params, tags)

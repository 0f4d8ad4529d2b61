"""The input processor's patch: the last look at a request before the engine's."""

import secrets
from collections.abc import Callable
from typing import Any

import msgspec
from vllm.exceptions import VLLMError
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from admission.engine.frontend import parameters, pricing, transport
from admission.engine.frontend.calls import current_call
from admission.engine.frontend.recompute import asks_to_recompute, scores_prompt
from admission.engine.frontend.scores.slots import Slot, attach_slot, slot_of
from admission.engine.frontend.state import FrontEnd, front_ends
from admission.engine.patches import wrap
from admission.engine.tags import Tags, set_tags


def install() -> None:
    wrap(InputProcessor, "process_inputs")(check_and_tag)


def check_and_tag(
    original: Callable[..., EngineCoreRequest],
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> EngineCoreRequest:
    """`params` is the client's object. The request's copy of it is ours to edit."""
    request = original(processor, request_id, prompt, params, *args, **kwargs)
    front = front_ends.get(processor)
    if front is None or request.sampling_params is None:
        return request
    slot = slot_of(params)
    try:
        _check(request, front, priced=slot is not None)
    except VLLMError:
        features = request.mm_features or ()
        front.forget_media([item.mm_hash or item.identifier for item in features])
        raise
    if scores_prompt(params) or front.takes_turns:
        _tag(request, params, slot, front)
    return request


def _check(request: EngineCoreRequest, front: FrontEnd, priced: bool) -> None:
    params = request.sampling_params
    prompt_len = length_from_prompt_token_ids_or_embeds(
        request.prompt_token_ids, request.prompt_embeds
    )
    fault = transport.fault(request) if front.remote_core else None
    if fault := fault or parameters.first_fault(params, prompt_len, front.vllm_config):
        front.tally.count("decisions", "refuse", front.mode)
        front.tally.count("refusals", "parameter", front.mode)
        front.export()
        if front.enforcing:
            raise fault

    # `AsyncLLM` counts a call's requests sooner, so that it can wait for them all.
    call = current_call.get() if front.offline and not priced else None
    if call is not None and pricing.wants_logprobs(params):
        call.needed_bytes += pricing.request_bytes(call, params, prompt_len)
        call.admit_offline()


def _tag(
    request: EngineCoreRequest,
    asked: SamplingParams,
    slot: Slot | None,
    front: FrontEnd,
) -> None:
    params = request.sampling_params
    # The pieces of a streamed input are sent at different times.
    call = None if request.resumable else current_call.get()
    tags = Tags(
        call=call.id if call else secrets.token_hex(16),
        user=call.user if call else None,
        recompute=asks_to_recompute(asked),
    )
    if slot is not None:
        tags = msgspec.structs.replace(slot.tags, call=tags.call, user=tags.user)
        # Not sooner: vLLM would refuse a start at the last row that is sent.
        params.prompt_logprob_start = slot.start - 1
        attach_slot(params, slot)
    elif (
        front.enforcing
        and scores_prompt(params)
        and params.temperature > 0
        and front.follow_policy().scoring.apply_temperature
    ):
        tags = msgspec.structs.replace(tags, temperature=float(params.temperature))
    if (items := request.mm_features) and not front.has_seen_media_names:
        are_hashed = all((item.mm_hash or "").startswith("content:") for item in items)
        tags = msgspec.structs.replace(tags, media_are_hashed=are_hashed)
    set_tags(params, tags)

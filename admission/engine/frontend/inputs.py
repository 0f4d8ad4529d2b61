"""The input processor's seam: the last look at a request before the engine's."""

from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMError
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from admission.engine.frontend import offline, parameters, tagging
from admission.engine.frontend.state import FrontEnd, front_ends
from admission.engine.seams import wrap

SEAMS = (
    "vllm.renderers:BaseRenderer.queue_mm_cache_invalidations",
    "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
)


def install() -> None:
    @wrap(InputProcessor, "process_inputs")
    def _(
        original: Callable[..., EngineCoreRequest],
        processor: Any,
        request_id: str,
        prompt: Any,
        params: Any,
        *args: Any,
        **kwargs: Any,
    ) -> EngineCoreRequest:
        request = original(processor, request_id, prompt, params, *args, **kwargs)
        front = front_ends.get(processor)
        if front is None or request.sampling_params is None:
            return request
        try:
            _vet(request, front)
        except VLLMError:
            front.forget_media(
                [item.mm_hash or item.identifier for item in request.mm_features or ()]
            )
            raise
        tagging.tag(request, params, front)
        return request


def _vet(request: EngineCoreRequest, front: FrontEnd) -> None:
    params = request.sampling_params
    prompt_len = length_from_prompt_token_ids_or_embeds(
        request.prompt_token_ids, request.prompt_embeds
    )
    fault = parameters.transport_fault(request) if front.remote_core else None
    if fault is None:
        fault = next(parameters.faults(params, prompt_len, front.vllm_config), None)
    parameters.refuse(front, fault)
    offline.add_to_batch(front, params, prompt_len)

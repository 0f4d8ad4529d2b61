"""Telling the scheduler which call a request belongs to, and what it asked for."""

import secrets

from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from admission.engine.frontend.calls import current_call
from admission.engine.frontend.recompute import asks_to_recompute, scores_prompt
from admission.engine.frontend.state import FrontEnd
from admission.engine.tags import Tags, set_tags


def tag(request: EngineCoreRequest, asked: SamplingParams, front: FrontEnd) -> None:
    """Tag the request's own params. `asked` is the client's object."""
    params, policy = request.sampling_params, front.policy
    scoring = scores_prompt(params)
    if not scoring and policy.queue.order != "fair":
        return
    # The pieces of a streamed input are sent at different times.
    call = None if request.resumable else current_call.get()
    tempered = scoring and front.enforcing and policy.scoring.apply_temperature
    tags = Tags(
        call=call.take_id() if call else secrets.token_hex(16),
        user=call.user if call else None,
        recompute=asks_to_recompute(asked),
        temperature=float(params.temperature or 1.0) if tempered else 1.0,
    )
    set_tags(params, tags)

"""Whether the engine's process will be able to decode a request.

Decoding checks types and runs `SamplingParams`' validation again, on values that
have changed since. A failure there ends the engine's input thread.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from admission.engine.messages import ERROR_PREFIX

_MAX_REMEMBERED_BYTES = 1024


def fault(request: EngineCoreRequest) -> VLLMValidationError | None:
    # Without its prompt, id and time, a request is usually the same as a recent one.
    options = msgspec.structs.replace(
        request, prompt_token_ids=None, prompt_embeds=None, mm_features=None
    )
    if isinstance(options.request_id, str) and isinstance(options.arrival_time, float):
        options.request_id, options.arrival_time = "", 0.0
    try:
        frames = _encoder_of(threading.get_ident()).encode(options)
        if len(frames) == 1 and len(frames[0]) <= _MAX_REMEMBERED_BYTES:
            _decode_once(frames[0])
        else:
            _decode(frames)
    except (VLLMValidationError, ValueError, TypeError, OverflowError) as error:
        cause = str(error)
        if isinstance(error, msgspec.ValidationError):
            cause = cause.replace("$[3].", "")  # where `sampling_params` travels
        return VLLMValidationError(
            f"{ERROR_PREFIX}the engine could not read this request as vLLM sends "
            f"it (with the model's EOS ids among stop_token_ids): {cause}"
        )
    return None


@functools.lru_cache(maxsize=64)
def _encoder_of(thread: int) -> MsgpackEncoder:
    """An encoder is slow to build, and serves one thread at a time."""
    return MsgpackEncoder()


def _decode(frames: bytes | Sequence[Any]) -> None:
    MsgpackDecoder(EngineCoreRequest).decode(frames)


_decode_once = functools.lru_cache(maxsize=256)(_decode)

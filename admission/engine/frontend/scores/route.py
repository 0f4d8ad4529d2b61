"""`POST /v1/prompt_scores`: JSON in, safetensors out."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
import torch
from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from msgspec import Meta, Raw
from vllm.entrypoints.generate.base import protocol
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils import api_utils

from admission.engine.frontend.front_end import front_of
from admission.engine.frontend.scores import api
from admission.engine.frontend.scores.arguments import BadArgument, decode_json
from admission.engine.frontend.scores.slots import Scores
from admission.engine.versions import note_chat_settings

MEDIA_TYPE = "application/octet-stream"
_PIECE_BYTES = 2**20
_DTYPES = {"int64": "I64", "int32": "I32", "float64": "F64", "float32": "F32"}
_DTYPES |= {"float16": "F16", "bfloat16": "BF16"}

router = APIRouter()


def _doc(description: str, **schema: Any) -> Meta:
    return Meta(description=description, extra_json_schema=schema)


class PromptScoresRequest(msgspec.Struct, forbid_unknown_fields=True):
    # The long lists are decoded an item at a time, so that no one call into C holds
    # the GIL for long.
    prompts: Annotated[
        list[Raw],
        _doc(
            "Texts, lists of token ids, or objects with `context` and `continuations`, "
            "with `messages`, or with `token_ids` and `spans`.",
            examples=[["Hello, world"]],
        ),
    ]
    start: Annotated[
        int | list[int], _doc("The first token to score in all lists of ids, or each.")
    ] = 1
    top_k: Annotated[int, _doc("How many of the likeliest tokens a row holds.")] = 0
    given_ids: Annotated[
        list[Raw] | None,
        _doc(
            "More ids to score: one list for all rows, or a [rows, m] list a sequence."
        ),
    ] = None
    temperature: Annotated[float, _doc("Divides the logits first; above 0.")] = 1.0
    entropy: Annotated[bool, _doc("Whether to give each row's entropy.")] = False
    hidden_states: Annotated[bool, _doc("Whether to give the head's inputs.")] = False
    on_error: Annotated[str, _doc("`raise`, or `skip` what cannot be scored.")] = (
        "raise"
    )
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    model: Annotated[str | None, _doc("The model's name, or an adapter's.")] = None
    cache_salt: str | None = None
    priority: Annotated[
        int, Meta(ge=protocol.PRIORITY_MIN, le=protocol.PRIORITY_MAX)
    ] = 0
    user: str | None = None

    def model_dump_json(self, **_: Any) -> str:
        """For vLLM's request log, which expects a pydantic model."""
        return msgspec.json.encode(self).decode()


def _openapi() -> dict[str, Any]:
    schema = msgspec.json.schema(PromptScoresRequest)["$defs"]["PromptScoresRequest"]
    content = {"application/json": {"schema": schema}}
    return {"requestBody": {"required": True, "content": content}}


async def _read_body(raw_request: Request) -> bytes:
    """Before the route starts to listen for a disconnect, which would discard it."""
    await api_utils.validate_json_request(raw_request)
    return await raw_request.body()


@router.post(
    "/v1/prompt_scores",
    summary="Score prompts, and return the arrays as one safetensors file",
    response_class=Response,
    responses={
        200: {"content": {MEDIA_TYPE: {}}},
        **{code: {"model": ErrorResponse} for code in (400, 404, 500, 503)},
    },
    openapi_extra=_openapi(),
)
@api_utils.with_cancellation
@api_utils.load_aware_call
async def prompt_scores(
    body: Annotated[bytes, Depends(_read_body)], raw_request: Request
) -> Response:
    engine = raw_request.app.state.engine_client
    # Model names, adapters and headers are read as /v1/completions reads them.
    serving = raw_request.app.state.openai_serving_completion
    request = await asyncio.to_thread(_decode, body)
    if error := await serving._check_model(request):
        return JSONResponse(error.model_dump(), status_code=error.error.code)
    front = front_of(engine)
    is_served = front.gate.follow_policy().scoring.serve_hidden_states
    if request.hidden_states and not is_served:
        problem = "is served only with scoring.serve_hidden_states in the policy"
        raise BadArgument("hidden_states", problem)
    note_chat_settings(front.renderer, raw_request.app.state.online_renderer)
    scores = await api.prompt_scores_async(
        engine,
        request.prompts,
        request.start,
        request.top_k,
        request.given_ids,
        request.temperature,
        request.entropy,
        hidden_states=request.hidden_states,
        on_error=request.on_error,
        add_special_tokens=request.add_special_tokens,
        chat_template_kwargs=request.chat_template_kwargs,
        tools=request.tools,
        lora_request=serving._maybe_get_adapters(request),
        cache_salt=request.cache_salt,
        priority=serving._get_priority(request, raw_request),
        data_parallel_rank=serving._get_data_parallel_rank(raw_request),
    )
    header = _safetensors_header(scores, scores.pop("errors", None))
    size = len(header) + sum(array.nbytes for array in scores.values())
    return StreamingResponse(
        _pieces(header, scores),
        media_type=MEDIA_TYPE,
        headers={"content-length": str(size)},
    )


def _decode(body: bytes) -> Any:
    request = decode_json(body, PromptScoresRequest)
    if request.given_ids is not None:
        request.given_ids = list(map(decode_json, request.given_ids))
    protocol.validate_cache_salt(request.cache_salt)
    return request


def _safetensors_header(scores: Scores, errors: dict[int, str] | None) -> bytes:
    """The library can only copy all the arrays at once, which blocks the server."""
    entries: dict[str, Any] = {}
    if errors is not None:
        entries["__metadata__"] = {"errors": json.dumps(errors)}
    offset = 0
    for name, array in scores.items():
        entries[name] = {
            "dtype": _DTYPES[str(array.dtype).removeprefix("torch.")],
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns the data
    return len(text).to_bytes(8, "little") + text


async def _pieces(header: bytes, scores: Scores) -> AsyncIterator[bytes]:
    yield header
    for array in filter(len, scores.values()):
        data = torch.as_tensor(array).reshape(-1).view(torch.uint8).numpy()
        for start in range(0, len(data), _PIECE_BYTES):
            yield data[start : start + _PIECE_BYTES].tobytes()
            await asyncio.sleep(0)

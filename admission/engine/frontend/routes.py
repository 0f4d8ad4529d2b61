"""The API server's seams. Importing this loads vLLM's whole HTTP stack."""

import functools
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from vllm.entrypoints.generate.base.serving import completion_top_logprobs_limit
from vllm.entrypoints.launchers import app as launcher
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionLogProbs
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens

from admission.engine.frontend import online, writer
from admission.engine.frontend.body import PromptStandIn
from admission.engine.frontend.middleware import CallMiddleware
from admission.engine.seams import wrap

_OPENAI = "vllm.entrypoints.openai"
SEAMS = (
    "vllm.entrypoints.launchers.app:init_entrypoints_middleware",
    f"{_OPENAI}.chat_completion.serving:OpenAIServingChat._create_chat_completion",
    f"{_OPENAI}.completion.serving:OpenAIServingCompletion._create_completion",
    f"{_OPENAI}.completion.serving:OpenAIServingCompletion._create_completion_logprobs",
    "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens._serve_tokens",
)

_ECHO_FIELDS = ["text_offset", "token_logprobs", "tokens", "top_logprobs"]


def install() -> None:
    @wrap(launcher, "init_entrypoints_middleware")
    def _(original: Callable[..., None], args: Any, app: Any, *rest: Any) -> None:
        original(args, app, *rest)
        # Innermost, so that no other middleware ever sees a stand-in.
        app.user_middleware.append(Middleware(CallMiddleware))

    wrap(OpenAIServingCompletion, "_create_completion")(_admit_before_streaming)
    wrap(OpenAIServingChat, "_create_chat_completion")(_admit_before_streaming)
    wrap(ServingTokens, "_serve_tokens")(_admit_before_streaming)
    wrap(OpenAIServingCompletion, "_create_completion_logprobs")(_echo_logprobs)
    if list(CompletionLogProbs.model_fields) != _ECHO_FIELDS:
        online.WRITTEN_ROUTES.discard("/v1/completions")


async def _admit_before_streaming(
    original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Once a stream has started, it is too late for a 400 or a 503."""
    response = await original(*args, **kwargs)
    exchange = online.current_exchange.get()
    if isinstance(response, AsyncGenerator) and exchange and exchange.call:
        await online.admit(exchange.call)
    return response


def _echo_logprobs(
    original: Callable[..., CompletionLogProbs],
    serving: Any,
    token_ids: Sequence[int],
    top_logprobs: Sequence[Any],
    **options: Any,
) -> CompletionLogProbs:
    """Leave a stand-in's rows to the writer, and the positions around them to vLLM."""
    prompt = top_logprobs[0] if top_logprobs else None
    if not isinstance(prompt, PromptStandIn):
        return original(serving, token_ids, top_logprobs, **options)

    start, end = prompt.unscored, prompt.unscored + len(prompt.rows.ranks)
    head = original(serving, token_ids[:start], [None] * start, **options)
    tail = original(serving, token_ids[end:], top_logprobs[end:], **options)
    top_limit = completion_top_logprobs_limit(
        options["num_output_top_logprobs"], bool(options.get("logprob_token_ids"))
    )
    as_ids = options.get("return_as_token_id")
    write = functools.partial(
        writer.echo_logprobs,
        _columns(head),
        prompt.rows,
        _columns(tail),
        top_limit,
        serving.return_tokens_as_token_ids if as_ids is None else as_ids,
    )
    return CompletionLogProbs(tokens=[prompt.body.mark(write)])


def _columns(logprobs: CompletionLogProbs) -> writer.Columns:
    token_logprobs, tokens, top_logprobs = (
        bytes(JSONResponse(getattr(logprobs, name)).body[1:-1])
        for name in _ECHO_FIELDS[1:]
    )
    lengths = list(map(len, logprobs.tokens))
    return writer.Columns(token_logprobs, tokens, top_logprobs, lengths)

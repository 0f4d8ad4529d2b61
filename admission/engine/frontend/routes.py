"""The API server's seams. Importing this loads vLLM's whole HTTP stack."""

from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.middleware import Middleware
from vllm.entrypoints.launchers import app as launcher
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens

from admission.engine.frontend import stand_ins
from admission.engine.frontend.exchange import current_exchange
from admission.engine.frontend.middleware import CallMiddleware
from admission.engine.seams import wrap

_OPENAI = "vllm.entrypoints.openai"
SEAMS = (
    "vllm.entrypoints.launchers.app:init_entrypoints_middleware",
    f"{_OPENAI}.chat_completion.serving:OpenAIServingChat._create_chat_completion",
    f"{_OPENAI}.completion.serving:OpenAIServingCompletion._create_completion",
    "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens._serve_tokens",
    *stand_ins.SEAMS,
)


def install() -> None:
    wrap(launcher, "init_entrypoints_middleware")(add_middleware)
    wrap(OpenAIServingCompletion, "_create_completion")(admit_before_streaming)
    wrap(OpenAIServingChat, "_create_chat_completion")(admit_before_streaming)
    wrap(ServingTokens, "_serve_tokens")(admit_before_streaming)
    stand_ins.install()


def add_middleware(
    original: Callable[..., None], args: Any, app: Any, *rest: Any
) -> None:
    original(args, app, *rest)
    # Innermost, so that no other middleware ever sees a stand-in.
    app.user_middleware.append(Middleware(CallMiddleware))


async def admit_before_streaming(
    original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Once a stream has started, it is too late for a 400 or a 503."""
    response = await original(*args, **kwargs)
    exchange = current_exchange.get()
    if exchange and exchange.call and isinstance(response, AsyncGenerator):
        await exchange.call.admit()
    return response

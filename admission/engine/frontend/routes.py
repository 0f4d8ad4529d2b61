"""The generating routes' patches. Importing this loads vLLM's whole HTTP stack."""

from collections.abc import AsyncGenerator, Callable
from typing import Any

from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens

from admission.engine.frontend import stand_ins
from admission.engine.frontend.exchange import current_exchange
from admission.engine.patches import wrap


def install() -> None:
    wrap(OpenAIServingCompletion, "_create_completion")(admit_before_streaming)
    wrap(OpenAIServingChat, "_create_chat_completion")(admit_before_streaming)
    wrap(ServingTokens, "_serve_tokens")(admit_before_streaming)
    stand_ins.install()


async def admit_before_streaming(
    original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Once a stream has started, it is too late for a 400 or a 503."""
    response = await original(*args, **kwargs)
    exchange = current_exchange.get()
    if exchange and exchange.call and isinstance(response, AsyncGenerator):
        await exchange.call.admit()
    return response

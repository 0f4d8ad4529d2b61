"""What the plugin adds to the process that takes requests: `LLM` or an API server."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from admission.engine.frontend import (
    inputs,
    offline,
    online,
    outputs,
    recompute,
    state,
)
from admission.engine.patches import wrap


def install() -> None:
    wrap(LLMEngine, "__init__")(attach_front_end)
    wrap(AsyncLLM, "__init__")(attach_front_end)
    for part in (recompute, inputs, outputs, offline, online):
        part.install()


def attach_front_end(
    original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any
) -> None:
    original(engine, *args, **kwargs)
    front = state.attach(engine)
    if front is not None and not front.offline:
        _install_http()


@functools.cache
def _install_http() -> None:
    # Not sooner: `LLM` has no need of vLLM's HTTP stack.
    from admission.engine.frontend import app, routes

    app.install()
    routes.install()

"""Noting an HTTP request's `user` field, by which callers take turns."""

import hashlib
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.serve.engine.serving import BaseServing

from admission.engine.frontend.online import current_exchange
from admission.engine.seams import wrap

SEAMS = ("vllm.entrypoints.serve.engine.serving:BaseServing._check_model",)


def install() -> None:
    wrap(BaseServing, "_check_model")(note_user)


def note_user(original: Callable[..., Any], serving: Any, request: Any) -> Any:
    """Every route checks its request's model before it generates."""
    user = getattr(request, "user", None)
    if user and (exchange := current_exchange.get()):
        # Every request of the call carries this, so it must be short.
        text = str(user).encode(errors="surrogatepass")
        exchange.user = hashlib.blake2b(text, digest_size=16).hexdigest()
    return original(serving, request)

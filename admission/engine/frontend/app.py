"""What the plugin adds to vLLM's FastAPI app. Importing this loads the HTTP stack."""

import hashlib
from collections.abc import Callable
from typing import Any

from starlette.middleware import Middleware
from vllm.entrypoints.launchers import app as launcher
from vllm.entrypoints.serve.engine.serving import BaseServing

from admission.engine.frontend.exchange import ExchangeMiddleware, current_exchange
from admission.engine.frontend.middleware import CallMiddleware
from admission.engine.frontend.scores import route
from admission.engine.patches import wrap


def install() -> None:
    wrap(launcher, "init_entrypoints_middleware")(extend_app)
    wrap(BaseServing, "_check_model")(note_user)


def extend_app(original: Callable[..., None], args: Any, app: Any, *rest: Any) -> None:
    original(args, app, *rest)
    app.include_router(route.router)
    # Inside vLLM's and the user's middleware, which may run the app in another task.
    app.user_middleware.append(Middleware(ExchangeMiddleware))
    # Innermost, so that no other middleware ever sees a stand-in.
    app.user_middleware.append(Middleware(CallMiddleware))


def note_user(original: Callable[..., Any], serving: Any, request: Any) -> Any:
    """Every route checks its request's model before it generates."""
    user = getattr(request, "user", None)
    if user and (exchange := current_exchange.get()):
        # Every request of the call carries this, so it must be short.
        text = str(user).encode(errors="surrogatepass")
        exchange.user = hashlib.blake2b(text, digest_size=16).hexdigest()
    return original(serving, request)

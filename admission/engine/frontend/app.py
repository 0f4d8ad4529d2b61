"""What the plugin adds to vLLM's FastAPI app. Importing this loads the HTTP stack."""

import functools
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.launchers import app as launcher
from vllm.entrypoints.serve.engine.serving import BaseServing

from admission.engine.frontend.call import Call, current_call
from admission.engine.frontend.front_end import front_ends
from admission.engine.frontend.gate.exchange import Exchange
from admission.engine.frontend.results import routes
from admission.engine.frontend.results.sender import Sender
from admission.engine.frontend.scores import route
from admission.engine.patches import wrap


@functools.cache
def install() -> None:
    wrap(launcher, "init_entrypoints_middleware")(extend_app)
    wrap(BaseServing, "_check_model")(note_user)
    routes.install()


def extend_app(original: Callable[..., None], args: Any, app: Any, *rest: Any) -> None:
    original(args, app, *rest)
    app.include_router(route.router)
    # Innermost: other middleware may run the app in another task, and must never
    # see a stand-in.
    app.user_middleware.append(Middleware(CallMiddleware))


def note_user(original: Callable[..., Any], serving: Any, request: Any) -> Any:
    """Every route checks its request's model before it generates."""
    user = getattr(request, "user", None)
    if user and (call := current_call.get()):
        # Every request of the call carries this, so it must be short.
        text = str(user).encode(errors="surrogatepass")
        call.user = hashlib.blake2b(text, digest_size=16).hexdigest()
    return original(serving, request)


class CallMiddleware:
    """Each HTTP request is a call, which lasts until its response has been sent."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._sender = Sender()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if scope["path"].endswith("/metrics"):
            await _pull_metrics(getattr(scope["app"].state, "engine_client", None))
        exchange = Exchange(scope, receive, send)
        call, held = Call(exchange), list[Message]()

        # Not a coroutine itself, so a plain stream pays for one test an event.
        def relay(message: Message) -> Awaitable[None]:
            if call.ticket is None and not exchange.awaits_generate:
                return send(message)
            return self._sender.send(message, call.stand_ins, held, exchange.send)

        try:
            with call.as_current():
                await exchange.run(self.app, relay)
        finally:
            call.close()


async def _pull_metrics(engine: Any) -> None:
    """So that a client finds its own last request in the counts."""
    if engine and (front := front_ends.get(engine.input_processor)):
        await front.exporter.pull()

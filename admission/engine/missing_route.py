"""What a server with the plugin installed but off answers on `/v1/prompt_scores`."""

import functools
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse
from vllm.entrypoints.launchers import app as launcher

from admission.engine.patches import wrap

_MESSAGE = (
    "vllm-admission is installed but off: "
    "start the server with --scheduler-cls admission.Scheduler"
)


@functools.cache
def install(is_on: Callable[[Any], bool]) -> None:
    wrap(launcher, "init_entrypoints_middleware")(functools.partial(add_route, is_on))


def add_route(
    is_on: Callable[[Any], bool],
    original: Callable[..., None],
    args: Any,
    app: Any,
    *rest: Any,
) -> None:
    original(args, app, *rest)
    if not is_on(args):
        app.add_route("/v1/prompt_scores", explain, ["POST"], include_in_schema=False)


async def explain(request: Any) -> JSONResponse:
    error = {"message": _MESSAGE, "type": "NotFoundError", "param": None, "code": 404}
    return JSONResponse({"error": error}, status_code=404)

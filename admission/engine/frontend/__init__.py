"""What the plugin adds to the process that takes requests: `LLM` or an API server."""

import functools

from admission.engine import seams
from admission.engine.frontend import (
    inputs,
    logprobs,
    offline,
    online,
    outputs,
    recompute,
    token_text,
)

SEAMS = tuple(
    seam
    for part in (inputs, logprobs, offline, online, outputs, recompute, token_text)
    for seam in part.SEAMS
)


def install() -> None:
    seams.require(SEAMS)
    recompute.install()
    inputs.install()
    outputs.install()
    offline.install()
    online.install(_install_routes)


@functools.cache
def _install_routes() -> None:
    # Not sooner: `LLM` has no need of vLLM's HTTP stack.
    from admission.engine.frontend import routes, users

    seams.require(routes.SEAMS + users.SEAMS)
    routes.install()
    users.install()

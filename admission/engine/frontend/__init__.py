"""What the plugin adds to the process that takes requests: `LLM` or an API server.

The files here patch vLLM, and join three parts: `gate`, `results` and `scores`.
"""

import functools
from typing import Any

from admission.engine import patches
from admission.engine.frontend import inputs, offline, online, outputs
from admission.engine.frontend.front_end import FrontEnd, front_ends
from admission.engine.settings import Settings


def extend(engine: Any, settings: Settings) -> None:
    """For a new `AsyncLLM` or `LLMEngine` that has the plugin on."""
    _install()
    front = FrontEnd(engine, settings.policy_source)
    front_ends[engine.input_processor] = front_ends[engine.output_processor] = front
    if not front.offline:
        # Not sooner: `LLM` has no need of vLLM's HTTP stack.
        from admission.engine.frontend import app

        app.install()
        front.exporter.keep_pulling()
    patches.check()


@functools.cache
def _install() -> None:
    for part in (inputs, outputs, offline, online):
        part.install()

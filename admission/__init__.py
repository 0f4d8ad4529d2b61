"""Admission control for vLLM's sampling stage.

Importing this package imports neither vLLM nor torch.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "Scheduler":
        from admission.engine.scheduler import Scheduler

        return Scheduler
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

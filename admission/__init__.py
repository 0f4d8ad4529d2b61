"""Admission control for vLLM's sampling stage.

Importing this package imports neither vLLM nor torch.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "Scheduler":
        from admission.engine.scheduler import Scheduler

        return Scheduler
    if name == "read_metrics":
        from admission.engine.stats import read_metrics

        return read_metrics
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

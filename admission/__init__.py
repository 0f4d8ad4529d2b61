"""Admission control for vLLM's sampling stage.

Importing this package imports neither vLLM nor torch.
"""

import importlib
from typing import Any

_MODULES = {
    "Scheduler": "admission.engine.scheduler",
    "read_metrics": "admission.engine.frontend.front_end",
    "prompt_scores": "admission.engine.frontend.scores.api",
    "prompt_scores_async": "admission.engine.frontend.scores.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)

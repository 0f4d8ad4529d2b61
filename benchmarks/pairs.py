"""A stock engine and one with the plugin, side by side on the testbed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from admission import testbed

# Before anything imports Triton.
os.environ.setdefault("ADMISSION_TESTBED", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
testbed.register()

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def engine_pair(model: Any, **options: Any) -> Iterator[dict[str, Any]]:
    """With no memory limit. Their cores are in this process, their workers not."""
    from tests.support import engine, guarded

    options["distributed_executor_backend"] = "mp"
    with engine(model, **options) as stock, guarded(model, **options) as ours:
        yield {"ours": ours, "stock": stock}

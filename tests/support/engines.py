"""Offline engines on the testbed."""

import gc
import importlib
import operator
import os
from contextlib import contextmanager
from unittest import mock

from tests.support.launch import PRELOADED_MODULES, launch_env


@contextmanager
def engine(model, headroom=None, policy=None, env=None, **llm_kwargs):
    """Yield an `LLM`. `headroom` is bytes or "200MiB"; `policy` is YAML text.

    Without a headroom the engine core runs in this process, where only one
    fits at a time. `env` can set VLLM_ENABLE_V1_MULTIPROCESSING either way.
    """
    from vllm import LLM

    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    own_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(headroom is not None))}
    with (
        launch_env(headroom, policy, env) as (_, variables),
        mock.patch.dict(os.environ, own_process | variables),
        # vLLM inspects each new architecture in a fresh interpreter, to keep
        # CUDA out of this one. That takes ten seconds and there is no CUDA.
        mock.patch(
            "vllm.model_executor.models.registry._run_in_subprocess", operator.call
        ),
    ):
        gc.freeze()  # start-up collects several times
        llm = LLM(str(model), **llm_kwargs)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            gc.unfreeze()

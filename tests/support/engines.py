"""Offline engines on the testbed."""

import gc
import importlib
import json
import operator
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from admission.policy import parse_policy
from tests.support.launch import PRELOADED_MODULES, launch_env

OWN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


def models_inspected_here():
    """vLLM would start an interpreter to keep CUDA out of this one, in ten seconds."""
    name = "vllm.model_executor.models.registry._run_in_subprocess"
    return mock.patch(name, operator.call)


@contextmanager
def engine(model, headroom=None, policy=None, env=None, **llm_kwargs):
    """Yield an `LLM`. `headroom` is bytes or "200MiB"; `policy` is YAML text.

    The engine core runs in this process, unless `env` says otherwise. So does the
    worker if there is no headroom, and only one such engine fits at a time.
    """
    from vllm import LLM

    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    # vLLM would run a float32 checkpoint in 16 bits.
    if Path(model, "config.json").exists():
        config = json.loads(Path(model, "config.json").read_text())
        llm_kwargs.setdefault("dtype", config["dtype"])
    with (
        launch_env(headroom, policy, env) as (_, variables),
        mock.patch.dict(os.environ, in_process | variables),
        models_inspected_here(),
    ):
        gc.freeze()  # start-up collects several times
        llm = LLM(str(model), **llm_kwargs)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            gc.unfreeze()


def guarded(model, headroom=None, **options):
    """An `engine` with the plugin on."""
    return engine(model, headroom, scheduler_cls="admission.Scheduler", **options)


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def as_a_known_program():
    """Engines start as they do under `vllm` or `lm_eval`, and not under pytest."""
    return mock.patch("admission.engine.seal._KNOWN_PROGRAMS", ("pytest",))


def seal(llm):
    """Reuse as an engine in a process of its own does, while a test can reach in."""
    core_of(llm).scheduler.lender.trust.opened_by = None


def reuse_every_token(llm):
    """A test's model is so small that no wait or copy would be worth its time."""
    core_of(llm).scheduler.lender.step_tokens = 0


def set_policy(llm, text):
    """What an edit to the file leads to, without the seconds that it takes."""
    scheduler = core_of(llm).scheduler
    scheduler.controller.policy = parse_policy(text.encode(), origin="test")
    scheduler.tick()


def submit(llm, name, prompt, params, **options):
    """Add a request for the test to step, and give the engine's id for it."""
    from vllm.sampling_params import RequestOutputKind

    params = params.clone()
    params.output_kind = RequestOutputKind.FINAL_ONLY
    prompt = {"type": "token", "prompt_token_ids": prompt}
    return llm.llm_engine.add_request(name, prompt, params, **options)


def finish(llm, each_step=lambda: None):
    """Step until nothing is left. The outputs by name, in the order that they came."""
    outputs = {}
    while llm.llm_engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in llm.llm_engine.step()}
        each_step()
    return outputs

"""`LLM`'s seams: a batch must fit the machine, and a failure is an exception."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from vllm.entrypoints.common.offline import OfflineInferenceMixin
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine

from admission import headroom
from admission.controller.host_gate import HostGate
from admission.engine.frontend.calls import Call, current_call, wants_logprobs
from admission.engine.frontend.state import FrontEnd, attach
from admission.engine.seams import wrap
from admission.policy import Policy

SEAMS = (
    "vllm.entrypoints.common.offline:OfflineInferenceMixin._render_and_add_requests",
    "vllm.entrypoints.common.offline:OfflineInferenceMixin._run_engine",
    "vllm.v1.engine.llm_engine:LLMEngine",
)

_adding_batch: ContextVar[bool] = ContextVar("adding_batch", default=False)


def install() -> None:
    @wrap(LLMEngine, "__init__")
    def _(
        original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(engine, *args, **kwargs)
        attach(engine)

    @wrap(OfflineInferenceMixin, "_render_and_add_requests")
    def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        adding, call = _adding_batch.set(True), current_call.set(None)
        try:
            return original(*args, **kwargs)
        finally:
            if batch := current_call.get():
                batch.close()
            current_call.reset(call)
            _adding_batch.reset(adding)

    @wrap(OfflineInferenceMixin, "_run_engine")
    def _(original: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        outputs = original(*args, **kwargs)
        _raise_if_any_failed(outputs)
        return outputs


def add_to_batch(front: FrontEnd, params: SamplingParams, prompt_len: int) -> None:
    """Count a request into the batch that `LLM` is adding, if there is one."""
    if not _adding_batch.get():
        return
    call = current_call.get()
    if call is None:
        # A gate of its own, so it never waits; and no budget, which is for servers.
        policy = Policy(mode=front.mode)
        gate = HostGate(policy, headroom.free_host_bytes(), front.tally)
        call = Call(front, gate, http=False)
        current_call.set(call)
    if not wants_logprobs(params):
        return
    call.add(params, prompt_len)
    if error := call.charge():
        raise error.to_exception()


def _raise_if_any_failed(outputs: list[Any]) -> None:
    failures = {
        index: output.admission_error
        for index, output in enumerate(outputs)
        if hasattr(output, "admission_error")
    }
    if not failures:
        return
    index, first = next(iter(failures.items()))
    message = (
        f"{first.message} (Request {index}; {len(failures)} of {len(outputs)} failed. "
        "This exception's `outputs` has the others' results.)"
    )
    exception = dataclasses.replace(first, message=message).to_exception()
    exception.failures = {index: error.message for index, error in failures.items()}
    exception.outputs = [
        None if index in failures else output for index, output in enumerate(outputs)
    ]
    raise exception

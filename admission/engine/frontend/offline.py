"""`LLM`'s patches: a batch is one call, and a failed request is an exception."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.common.offline import OfflineInferenceMixin

from admission.engine.frontend.calls import Call, current_call
from admission.engine.frontend.state import front_ends
from admission.engine.patches import wrap


def install() -> None:
    wrap(OfflineInferenceMixin, "_render_and_add_requests")(add_as_one_call)
    wrap(OfflineInferenceMixin, "_run_engine")(raise_if_any_failed)


def add_as_one_call(
    original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any
) -> Any:
    front = front_ends.get(llm.llm_engine.input_processor)
    adding = current_call.set(None if front is None else Call(front))
    try:
        return original(llm, *args, **kwargs)
    finally:
        current_call.reset(adding)


def raise_if_any_failed(
    original: Callable[..., list[Any]], *args: Any, **kwargs: Any
) -> list[Any]:
    """vLLM would return a failed request as a short result."""
    outputs = original(*args, **kwargs)
    failures = {
        index: output.admission_error
        for index, output in enumerate(outputs)
        if hasattr(output, "admission_error")
    }
    if not failures:
        return outputs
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

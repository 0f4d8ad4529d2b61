"""`LLM`'s patches: a batch is one call, and a failed request is an exception."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.common.offline import OfflineInferenceMixin

from admission.engine.frontend.call import Call
from admission.engine.frontend.front_end import front_ends
from admission.engine.patches import wrap


def install() -> None:
    wrap(OfflineInferenceMixin, "_render_and_add_requests")(add_as_one_call)
    wrap(OfflineInferenceMixin, "_run_engine")(raise_if_any_failed)


def add_as_one_call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with Call(is_batch=True).as_current():
        return original(*args, **kwargs)


def raise_if_any_failed(
    original: Callable[..., list[Any]], llm: Any, *args: Any, **kwargs: Any
) -> list[Any]:
    """vLLM would return a failed request as a short result."""
    if (front := front_ends.get(llm.llm_engine.input_processor)) is None:
        return original(llm, *args, **kwargs)
    errors = front.failures = {}
    try:
        outputs = original(llm, *args, **kwargs)
    finally:
        front.failures = None
    failures = {
        index: errors[output.request_id]
        for index, output in enumerate(outputs)
        if output.request_id in errors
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

"""What passes between the scheduler and the workers, and where it rides."""

from typing import Any, Literal, NamedTuple

from vllm.outputs import RequestError

from admission.controller.plan import StepPlan
from admission.controller.refusals import Refusal
from admission.cost.step import Shapes

# `ModelRunnerOutput` takes no new field, so these go in its
# `prompt_token_id_logprobs_dict`, beside request ids. No id can equal a tuple.
REPORT_KEY = ("admission", "report")
FINGERPRINT_KEY = ("admission", "fingerprint")

ERROR_PREFIX = "vllm-admission: "

# How much of the weights a step reads to tell whether they have changed.
Scrutiny = Literal["none", "sample", "all"]


class WorkerProfile(NamedTuple):
    """A sampling rank's answer once the KV cache is sized."""

    headroom_bytes: int
    reserve_bytes: int
    shapes: Shapes


class Orders(NamedTuple):
    """A step without these takes vLLM's own path and sends no report."""

    plan: StepPlan
    scrutiny: Scrutiny = "none"


def request_error(refusal: Refusal) -> RequestError:
    """vLLM answers a validation error with a 400, and a retryable one with a 503."""
    code = refusal.reason if refusal.retryable else "validation_error"
    return RequestError(code, ERROR_PREFIX + refusal.message, refusal.retryable)


def send_orders(scheduler_output: Any, orders: Orders) -> None:
    scheduler_output.admission_orders = orders


def orders_in(scheduler_output: Any) -> Orders | None:
    return getattr(scheduler_output, "admission_orders", None)

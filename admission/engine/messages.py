"""What passes between the scheduler and the workers, and where it rides."""

from typing import Any, NamedTuple

from vllm.outputs import RequestError

from admission.controller.plan import StepPlan
from admission.controller.refusals import Refusal
from admission.cost.step import Shapes

# `ModelRunnerOutput` takes no new field, so these go in its
# `prompt_token_id_logprobs_dict`, beside request ids. No id can equal a tuple.
REPORT_KEY = ("admission", "report")

ERROR_PREFIX = "vllm-admission: "


class WorkerProfile(NamedTuple):
    """A sampling rank's answer once the KV cache is sized."""

    headroom_bytes: int
    reserve_bytes: int
    shapes: Shapes


def column_key(job_index: int, column: str) -> tuple[str, int, str]:
    """Where a step's output has one of `Output.columns`, for all the rows of a job.

    A job for which there was no memory has no columns.
    """
    return "admission", job_index, column


def request_error(refusal: Refusal) -> RequestError:
    """vLLM answers a validation error with a 400, and a retryable one with a 503."""
    code = refusal.reason if refusal.retryable else "validation_error"
    return RequestError(code, ERROR_PREFIX + refusal.message, refusal.retryable)


def send_plan(scheduler_output: Any, plan: StepPlan) -> None:
    scheduler_output.admission_plan = plan


def plan_in(scheduler_output: Any) -> StepPlan | None:
    """A step with no plan takes vLLM's own path and sends no report."""
    return getattr(scheduler_output, "admission_plan", None)

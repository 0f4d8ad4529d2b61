"""What passes between the scheduler and the workers, and where it rides."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.outputs import RequestError
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request

from admission.controller.plan import StepPlan, StepReport
from admission.controller.refusals import Refusal
from admission.cost.step import Output, Shapes
from admission.reuse.run import Columns

# `ModelRunnerOutput` takes no new field, so these go in its
# `prompt_token_id_logprobs_dict`, beside request ids. No id can equal a tuple.
REPORT_KEY = ("admission", "report")

ERROR_PREFIX = "vllm-admission: "


class WorkerProfile(NamedTuple):
    """A sampling rank's answer once the KV cache is sized."""

    headroom_bytes: int
    reserve_bytes: int
    shapes: Shapes
    # The part of the headroom that the worker holds. Scoring keeps within it.
    allowed_bytes: float = math.inf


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


# vLLM must not find our tensors in a step's output, so reading them removes them.


def take_report(output: ModelRunnerOutput) -> StepReport | None:
    tensors = output.prompt_token_id_logprobs_dict
    return (
        StepReport(*tensors.pop(REPORT_KEY).tolist()) if REPORT_KEY in tensors else None
    )


def take_columns(output: ModelRunnerOutput, job_index: int, wanted: Output) -> Columns:
    tensors = output.prompt_token_id_logprobs_dict
    keys = {name: column_key(job_index, name) for name in wanted.columns}
    return {
        name: tensors.pop(key).numpy() for name, key in keys.items() if key in tensors
    }


def put_scores(output: ModelRunnerOutput, request: Request, columns: Columns) -> None:
    """Leave a prompt's whole scores where vLLM's own scorer would have."""
    req_id = request.request_id
    if request.sampling_params.prompt_logprobs is not None:
        output.prompt_logprobs_dict[req_id] = LogprobsTensors(
            *(torch.from_numpy(columns[n]) for n in ("token_ids", "logprobs", "ranks"))
        )
    # vLLM has no field for the entropy, so it travels as one more given id.
    if extras := [columns[n] for n in ("given_logprobs", "entropy") if n in columns]:
        joined = torch.from_numpy(np.column_stack(extras))
        output.prompt_token_id_logprobs_dict[req_id] = joined

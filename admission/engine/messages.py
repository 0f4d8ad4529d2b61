"""All that passes between the plugin's processes, and where it rides.

Only the config's `Settings` are elsewhere.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request

from admission.controller.plan import StepPlan, StepReport
from admission.controller.refusals import Refusal
from admission.cost.step import Output, Shapes
from admission.metrics.tally import Update
from admission.reuse.run import Columns

ERROR_PREFIX = "vllm-admission: "

# From a front end to the scheduler, with a request.


class Tags(msgspec.Struct, array_like=True, frozen=True):
    """They ride in `extra_args` as bytes, which no JSON request can hold."""

    # The same for all the prompts of one `generate` or HTTP call.
    call: str | None = None
    # The request's `user`, by which callers take turns.
    user: str | None = None
    # Divides the logits of the prompt's rows.
    temperature: float = 1.0
    entropy: bool = False
    # `prompt_scores` holds a prompt's last token back, as the model need not read
    # it. The last row that is sent then scores this token.
    last_target: int | None = None
    # Or each of these, as int32, if that is the only row to score.
    labels: bytes = b""
    # More ids to score, as int32: `num_given` for every row, or for each scored row.
    given_ids: bytes = b""
    num_given: int = 0
    hidden_bytes: int = 0
    # Its media are known by hashes of their content, and not by the client's names.
    media_are_hashed: bool = False


_TAGS_KEY = "admission"
_NO_TAGS = Tags()
_decode = msgspec.msgpack.Decoder(Tags).decode


def set_tags(params: SamplingParams, tags: Tags) -> None:
    """`params` must be our own copy, not the object that the user passed."""
    params.extra_args = {
        **(params.extra_args or {}),
        _TAGS_KEY: msgspec.msgpack.encode(tags),
    }


def tags_of(params: SamplingParams) -> Tags:
    encoded = params.extra_args and params.extra_args.get(_TAGS_KEY)
    return _decode(encoded) if isinstance(encoded, bytes) else _NO_TAGS


def take_tags(params: SamplingParams) -> Tags:
    """Read the tags, and leave `extra_args` as the client wrote them."""
    if (tags := tags_of(params)) is not _NO_TAGS:
        rest = {
            key: value for key, value in params.extra_args.items() if key != _TAGS_KEY
        }
        params.extra_args = rest or None
    return tags


# From the scheduler to the workers, with a step.


def send_plan(scheduler_output: Any, plan: StepPlan) -> None:
    scheduler_output.admission_plan = plan


def plan_in(scheduler_output: Any) -> StepPlan | None:
    """A step with no plan takes vLLM's own path and sends no report."""
    return getattr(scheduler_output, "admission_plan", None)


# From a worker to the scheduler.


class WorkerProfile(NamedTuple):
    """A sampling rank's answer once the KV cache is sized."""

    headroom_bytes: int
    reserve_bytes: int
    shapes: Shapes
    # The part of the headroom that the worker holds. Scoring keeps within it.
    allowed_bytes: float = math.inf


class StepResult(NamedTuple):
    """`ModelRunnerOutput` takes no new field, so this rides in one of its dicts."""

    report: StepReport
    # For each job of the plan. One for which there was no memory has none.
    columns: Sequence[dict[str, torch.Tensor]] = ()

    def to(self, *args: Any, **kwargs: Any) -> "StepResult":
        """vLLM asks that of each. Ours are on their way to the host already."""
        return self

    def arrays(self, job_index: int) -> Columns:
        tensors = self.columns[job_index] if self.columns else {}
        return {name: tensor.numpy() for name, tensor in tensors.items()}


def pack(
    report: StepReport | None, columns: Sequence[dict[str, torch.Tensor]] = ()
) -> dict[type, StepResult]:
    return {StepResult: StepResult(report, columns)} if report else {}


def take_result(output: ModelRunnerOutput) -> StepResult | None:
    return output.prompt_token_id_logprobs_dict.pop(StepResult, None)


# From the scheduler to a front end.

# The engine core's method that a front end calls, and what it gives: the engine's
# index, and what has happened since any front end last asked.
PULL_METRICS = "admission_metrics"
PulledMetrics = tuple[int, list[Update]]

_TOP_K_COLUMNS = "token_ids", "logprobs", "ranks"
# All float32. The hidden states' bytes pass for that, as numpy has no bfloat16.
_OTHER_COLUMNS = "given_logprobs", "hidden_states", "entropy"


def put_scores(output: ModelRunnerOutput, request: Request, columns: Columns) -> None:
    """Leave a prompt's whole scores where vLLM's own scorer would have."""
    req_id = request.request_id
    if request.sampling_params.prompt_logprobs is not None:
        tensors = (torch.from_numpy(columns[name]) for name in _TOP_K_COLUMNS)
        output.prompt_logprobs_dict[req_id] = LogprobsTensors(*tensors)
    # vLLM has one table for the given ids' scores. Our other columns follow those.
    if extras := [columns[name] for name in _OTHER_COLUMNS if name in columns]:
        joined = torch.from_numpy(np.column_stack(extras))
        output.prompt_token_id_logprobs_dict[req_id] = joined


def scores_in(output: EngineCoreOutput, wanted: Output) -> Columns:
    """What `put_scores` sent."""
    arrays = (tensor.numpy() for tensor in output.new_prompt_logprobs_tensors[:3])
    columns = dict(zip(_TOP_K_COLUMNS, arrays, strict=True))
    if output.prompt_token_id_logprobs is not None:
        extras, given = output.prompt_token_id_logprobs.numpy(), wanted.num_given
        columns["given_logprobs"], columns["entropy"] = extras[:, :given], extras[:, -1]
        columns["hidden_states"] = extras[:, given : given + wanted.hidden_bytes // 4]
    return {name: columns[name] for name in wanted.all_columns}


def nan_error(prompt_index: int) -> RequestError:
    """vLLM answers this with a 500."""
    return RequestError(
        "nan_scores",
        f"{ERROR_PREFIX}the model gave NaN scores for prompt {prompt_index}. The "
        "request is valid: check the weights, the adapter, and the dtype for overflow.",
    )


def request_error(refusal: Refusal) -> RequestError:
    """vLLM answers a validation error with a 400, and a retryable one with a 503."""
    code = refusal.reason if refusal.retryable else "validation_error"
    return RequestError(code, ERROR_PREFIX + refusal.message, refusal.retryable)

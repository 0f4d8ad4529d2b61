"""Why a request is not served, in words that its sender can act on."""

from typing import NamedTuple

from admission.controller.record import Record
from admission.policy import Scoring
from admission.policy.sizes import format_size


class Refusal(NamedTuple):
    reason: str  # the metric's label
    message: str
    retryable: bool


def too_large(record: Record, needed: int, available: float, is_cap: bool) -> Refusal:
    remedies = []
    if record.demand.top_k or record.demand.sampling.logprobs_width > 1:
        remedies.append("ask for fewer logprobs a token")
    if record.demand.output and record.min_rows > 1:
        remedies.append(f"shorten the {record.min_rows} tokens that must share a step")
    remedies.append(
        "raise memory.budget in the policy"
        if is_cap
        else "leave the engine more memory beside its KV cache"
    )
    return Refusal(
        "device_memory",
        f"the smallest step of this request needs {format_size(needed)} of device "
        f"memory, and {format_size(int(available))} is available: "
        f"{', or '.join(remedies)}",
        retryable=False,
    )


def result_too_large(needed: int, available: int) -> Refusal:
    return Refusal(
        "host_memory",
        f"the logprobs asked for need {format_size(needed)} of host memory, and "
        f"{format_size(available)} is available: "
        "ask for fewer logprobs, tokens or prompts",
        retryable=False,
    )


NO_HIDDEN_STATES = Refusal(
    "parameter",
    "hidden_states would not give this model's logits, as it changes them on the way "
    "to its head",
    retryable=False,
)


def waited_for_rows(max_wait: float, scoring: Scoring) -> Refusal:
    return Refusal(
        "wait_limit",
        f"a step scores at most {scoring.max_rows_per_step} rows, and the prompts "
        f"ahead of this one, which may be of the same call, took them for over "
        f"{max_wait:g} s: send fewer prompts at once, or raise "
        "scoring.max_rows_per_step or queue.max_wait in the policy",
        retryable=True,
    )


def waited_for_memory(max_wait: float, needed: int, budget: float) -> Refusal:
    return Refusal(
        "wait_limit",
        f"this request needs {format_size(needed)} of the {format_size(int(budget))} "
        f"that a step may use, and the requests ahead of it used that for over "
        f"{max_wait:g} s: retry later, or raise queue.max_wait in the policy",
        retryable=True,
    )


def out_of_memory(needed: int, headroom: float) -> Refusal:
    return Refusal(
        "out_of_memory",
        f"the smallest step of this request needs {format_size(needed)} of device "
        f"memory, which could not be allocated ({format_size(int(headroom))} was "
        "reported free): retry once the device has memory again",
        retryable=True,
    )

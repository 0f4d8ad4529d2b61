"""A call's result arrays, and each prompt's request to fill its slot of them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.outputs import RequestError
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.logprobs import LogprobsProcessor

from admission.cost.host import engine_host_bytes
from admission.engine.frontend.calls import nan_error
from admission.engine.messages import ERROR_PREFIX
from admission.engine.tags import Tags

Scores = dict[str, np.ndarray]

_ATTRIBUTE = "admission_slot"


@dataclass
class Result:
    # Prompt i has the rows from `offsets[i]` to `offsets[i + 1]`.
    offsets: np.ndarray
    top_k: int
    num_given: int
    entropy: bool

    @property
    def peak_bytes(self) -> int:
        """The arrays, and the engine's: all its outputs may arrive at once."""
        rows = int(self.offsets[-1])
        # A given id has a float32 in each of those, and an int32 in the request.
        extra_bytes = rows * (12 * self.num_given + 8 * self.entropy)
        return engine_host_bytes(rows, self.top_k) + extra_bytes

    @functools.cached_property
    def arrays(self) -> Scores:
        """Made on first use, which is after the host gate has admitted the call."""
        rows = int(self.offsets[-1])
        arrays = {
            "offsets": self.offsets,
            "token_ids": np.empty((rows, 1 + self.top_k), np.int32),
            "logprobs": np.empty((rows, 1 + self.top_k), np.float32),
            "ranks": np.empty(rows, np.int32),
        }
        if self.num_given:
            arrays["given_logprobs"] = np.empty((rows, self.num_given), np.float32)
        if self.entropy:
            arrays["entropy"] = np.empty(rows, np.float32)
        return arrays


@dataclass
class Slot:
    """A prompt that has rows to score, and its place in the result."""

    index: int
    # All but the last token, which the model need not read: see `Tags.last_target`.
    token_ids: np.ndarray
    start: int
    tags: Tags
    # Its rows of each array.
    result: Result
    filled: bool = False

    def prompt(self, cache_salt: str | None) -> dict[str, Any]:
        salt = {} if cache_salt is None else {"cache_salt": cache_salt}
        return {"prompt_token_ids": self.token_ids.tolist(), **salt}

    def params(self) -> SamplingParams:
        params = SamplingParams(
            max_tokens=1,
            temperature=0.0,
            prompt_logprobs=self.result.top_k,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )
        attach_slot(params, self)
        return params

    def fill(self, output: EngineCoreOutput) -> None:
        """Copy the engine's rows into their place."""
        ids, logprobs, ranks = output.new_prompt_logprobs_tensors[:3]
        result, width = self.result, 1 + self.result.top_k
        columns = {
            "token_ids": ids.numpy()[:, :width],
            "logprobs": logprobs.numpy()[:, :width],
            "ranks": ranks.numpy(),
        }
        if result.num_given or result.entropy:
            extra = output.prompt_token_id_logprobs.numpy()
            columns["given_logprobs"] = extra[:, : result.num_given]
            columns["entropy"] = extra[:, -1]
        for name in columns.keys() & result.arrays.keys():
            self._rows_of(name)[...] = columns[name]
        self.filled = True

    @property
    def error(self) -> RequestError | None:
        """What is wrong with the rows, once the request has ended."""
        if not self.filled:
            message = f"prompt {self.index} was aborted before it had been scored"
            return RequestError("aborted", ERROR_PREFIX + message, retryable=True)
        # One NaN logit spoils its whole row.
        spoiled = np.isnan(self._rows_of("logprobs")[:, 0]).any()
        return nan_error(self.index) if spoiled else None

    def _rows_of(self, name: str) -> np.ndarray:
        first, end = self.result.offsets[self.index : self.index + 2]
        return self.result.arrays[name][first:end]


class SlotLogprobs(LogprobsProcessor):
    """Takes the engine's arrays before vLLM can make objects of them."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(None, None, None, None, None, None)
        self._slot = slot

    def update_from_output(self, output: EngineCoreOutput, *_: Any) -> None:
        if output.new_prompt_logprobs_tensors is not None:
            self._slot.fill(output)


# A slot rides on its request's params as far as the output processor. It is no
# field of theirs, so it is not sent to the engine.
def attach_slot(params: SamplingParams, slot: Slot) -> None:
    setattr(params, _ATTRIBUTE, slot)


def slot_of(params: Any) -> Slot | None:
    return getattr(params, _ATTRIBUTE, None)


def take_slot(params: SamplingParams) -> Slot | None:
    return params.__dict__.pop(_ATTRIBUTE, None)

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
from admission.cost.step import Output
from admission.engine.messages import ERROR_PREFIX, Tags, nan_error, scores_in

Scores = dict[str, np.ndarray]


@dataclass
class Result:
    # Prompt i has the rows from `offsets[i]` to `offsets[i + 1]`.
    offsets: np.ndarray
    output: Output
    # What the call's prompts take, beside their rows.
    prompt_bytes: int

    @property
    def row_bytes(self) -> int:
        """The arrays, and the engine's: all its outputs may arrive at once."""
        rows, (top_k, num_given, entropy, _) = int(self.offsets[-1]), self.output
        # A given id has a float32 in each of those, and an int32 in the request.
        return engine_host_bytes(rows, top_k) + rows * (12 * num_given + 8 * entropy)

    @functools.cached_property
    def arrays(self) -> Scores:
        """Made on first use, which is after the host gate has let the call in."""
        rows, output = int(self.offsets[-1]), self.output
        arrays = {
            "offsets": self.offsets,
            "token_ids": np.empty((rows, 1 + output.top_k), np.int32),
            "logprobs": np.empty((rows, 1 + output.top_k), np.float32),
            "ranks": np.empty(rows, np.int32),
        }
        if output.num_given:
            arrays["given_logprobs"] = np.empty((rows, output.num_given), np.float32)
        if output.entropy:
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
    result: Result
    filled: bool = False

    def prompt(self, cache_salt: str | None) -> dict[str, Any]:
        salt = {} if cache_salt is None else {"cache_salt": cache_salt}
        return {"type": "token", "prompt_token_ids": self.token_ids.tolist(), **salt}

    def params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=1,
            temperature=0.0,
            prompt_logprobs=self.result.output.top_k,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )

    def fill(self, output: EngineCoreOutput) -> None:
        """Copy the engine's rows into their place."""
        for name, values in scores_in(output, self.result.output).items():
            self._rows_of(name)[...] = values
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

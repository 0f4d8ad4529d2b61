"""A call's result arrays, and each request's slot in them."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from vllm.outputs import RequestError
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.logprobs import LogprobsProcessor

from admission.cost.host import engine_host_bytes
from admission.cost.step import Output
from admission.engine.messages import ERROR_PREFIX, Tags, nan_error, scores_in

# Arrays by name. Only `hidden_states` and `errors` are not numpy's.
Scores = dict[str, Any]

NO_TOKENS = np.empty(0, np.int32)
# A request's labels cannot be spread over steps, so more would make one step long.
MAX_LABELS = 4096


# A call may have very many of these and of slots. They are in no cycle, so they hide
# from the garbage collector, whose passes would hold up other clients.
class Sequence(msgspec.Struct, gc=False):
    """One continuation, or one other item of `prompts`."""

    prompt_index: int
    # Its tokens are these two. A context's continuations share their stem's memory.
    stem: np.ndarray = NO_TOKENS
    ending: np.ndarray = NO_TOKENS
    # The tokens to score, as (first, end), in order.
    spans: tuple[tuple[int, int], ...] = ()
    # With images, vLLM's input for all its tokens.
    media: dict[str, Any] | None = None
    # Why it is skipped.
    error: str | None = None

    @property
    def rows(self) -> int:
        return sum(end - first for first, end in self.spans)

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(*span) for span in self.spans])

    @property
    def end(self) -> int:
        """Of the tokens that matter. An image cannot be cut off, even if none does."""
        return len(self.stem) + 1 if self.media else self.spans[-1][1]


@dataclass
class Result:
    sequences: list[Sequence]
    output: Output
    temperature: float
    given_ids: np.ndarray | list[np.ndarray] | None
    dtype: torch.dtype  # of the hidden states
    skips: bool

    def slots(self) -> list["Slot"]:
        """One for each sequence that has rows, but one for all a context's labels."""
        slots: list[Slot] = []
        labels = defaultdict[Any, list[int]](list)
        for index, sequence in enumerate(self.sequences):
            rows, ending = sequence.rows, sequence.ending
            if rows == 1 and len(ending) and not isinstance(self.given_ids, list):
                key = sequence.prompt_index, len(sequence.stem), ending[:-1].tobytes()
                if len(labels[key]) in (0, MAX_LABELS):
                    labels[key] = []
                    slots.append(Slot(self, labels[key]))
                labels[key].append(index)
            elif rows:
                slots.append(Slot(self, range(index, index + 1)))
        return slots

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """Made on first use, which is after the host gate has let the call in."""
        sequences, output = self.sequences, self.output
        offsets = np.cumsum([0, *(s.rows for s in sequences)], dtype=np.int64)
        rows = offsets[-1]
        arrays: dict[str, np.ndarray] = {
            "offsets": offsets,
            "sums": np.zeros(len(sequences), np.float64),
            "prompt_index": np.array([s.prompt_index for s in sequences], np.int32),
            "positions": np.empty(rows, np.int32),
            "token_ids": np.empty((rows, 1 + output.top_k), np.int32),
            "logprobs": np.empty((rows, 1 + output.top_k), np.float32),
            "ranks": np.empty(rows, np.int32),
        }
        if output.num_given:
            arrays["given_logprobs"] = np.empty((rows, output.num_given), np.float32)
        if output.entropy:
            arrays["entropy"] = np.empty(rows, np.float32)
        if words := output.hidden_bytes // 4:
            arrays["hidden_states"] = np.empty((rows, words), np.float32)
        return arrays

    def finish(self) -> Scores:
        scores: Scores = dict(self.arrays)
        errors = {i: s.error for i, s in enumerate(self.sequences) if s.error}
        rows, failed = np.diff(scores["offsets"]), list(errors)
        scores["sums"][failed] = np.nan
        if rows[failed].any():  # those that failed in the engine leave holes
            is_sound = ~np.isin(np.arange(len(rows)), failed)
            scores["offsets"] = np.cumsum([0, *rows * is_sound], dtype=np.int64)
            for name in "positions", *self.output.all_columns:
                scores[name] = scores[name][is_sound.repeat(rows)]
        if (words := scores.get("hidden_states")) is not None:
            states = torch.from_numpy(words) if len(words) else torch.empty(words.shape)
            scores["hidden_states"] = states.view(self.dtype)
        return scores | {"errors": errors} if self.skips else scores


class Slot(msgspec.Struct, gc=False):
    """One request, which scores every token from its first span to its last."""

    result: Result
    # Its sequences. Several are labels, and differ only in their one scored token.
    indexes: list[int] | range
    filled: bool = False

    @property
    def sequence(self) -> Sequence:
        return self.result.sequences[self.indexes[0]]

    @property
    def start(self) -> int:
        return self.sequence.spans[0][0]

    @property
    def row_bytes(self) -> int:
        """The arrays, and the engine's: all its outputs may arrive at once."""
        rows = (self.sequence.end - self.start) * len(self.indexes)
        output = self.result.output
        # Each row has its position, and its given ids in the request.
        return engine_host_bytes(rows, output) + 4 * rows * (1 + output.num_given)

    def prompt(self, cache_salt: str | None) -> dict[str, Any]:
        """All but the last token, which the model need not read."""
        salt = {} if cache_salt is None else {"cache_salt": cache_salt}
        if media := self.sequence.media:
            return media | salt
        return {
            "type": "token",
            "prompt_token_ids": self._tokens()[:-1].tolist(),
            **salt,
        }

    def params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=1,
            temperature=0.0,
            prompt_logprobs=self.result.output.top_k,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )

    def tags(self) -> Tags:
        result, sequence, given = self.result, self.sequence, self.result.given_ids
        if isinstance(given, list):
            table = given[self.indexes[0]]
            given = np.zeros((sequence.end - self.start, table.shape[1]), np.int32)
            given[sequence.positions - self.start] = table
        labels = [result.sequences[i].ending[-1:].tobytes() for i in self.indexes]
        return Tags(
            temperature=result.temperature,
            entropy=result.output.entropy,
            last_target=int(self._tokens()[-1]),
            labels=b"".join(labels) if len(labels) > 1 else b"",
            given_ids=b"" if given is None else given.tobytes(),
            num_given=result.output.num_given,
            hidden_bytes=result.output.hidden_bytes,
        )

    def fill(self, output: EngineCoreOutput) -> None:
        """Copy the engine's rows into their place."""
        arrays, indexes = self.result.arrays, list(self.indexes)
        positions, offsets = self.sequence.positions, arrays["offsets"]
        has_labels = len(indexes) > 1
        place = offsets[indexes] if has_labels else slice(*offsets[indexes[0] :][:2])
        has_gaps = len(positions) < self.sequence.end - self.start
        for name, values in scores_in(output, self.result.output).items():
            arrays[name][place] = values[positions - self.start] if has_gaps else values
        arrays["positions"][place] = positions
        actual = arrays["logprobs"][place, 0].reshape(len(indexes), -1)
        arrays["sums"][indexes] = actual.sum(axis=1, dtype=np.float64)
        self.filled = True

    @property
    def error(self) -> RequestError | None:
        """What is wrong with the rows, once the request has ended."""
        index = self.sequence.prompt_index
        if not self.filled:
            message = f"prompt {index} was aborted before it had been scored"
            return RequestError("aborted", ERROR_PREFIX + message, retryable=True)
        # One NaN logit spoils its whole row.
        is_spoiled = np.isnan(self.result.arrays["sums"][self.indexes[0]])
        return nan_error(index) if is_spoiled else None

    def _tokens(self) -> np.ndarray:
        sequence = self.sequence
        return np.concatenate([sequence.stem, sequence.ending])[: sequence.end]


class SlotLogprobs(LogprobsProcessor):
    """Takes the engine's arrays before vLLM can make objects of them."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(None, None, None, None, None, None)
        self._slot = slot

    def update_from_output(self, output: EngineCoreOutput, *_: Any) -> None:
        if output.new_prompt_logprobs_tensors is not None:
            self._slot.fill(output)

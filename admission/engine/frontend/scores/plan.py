"""A call's requests and its price at the host gate, once its prompts have been read."""

import heapq
from dataclasses import dataclass
from typing import Any, NamedTuple

from admission.cost.host import sequences_bytes
from admission.cost.step import Output
from admission.engine.frontend.front_end import FrontEnd
from admission.engine.frontend.scores import arguments
from admission.engine.frontend.scores.slots import Result, Sequence, Slot

# What one call may have in an engine that serves others too. More would gain nothing,
# and the garbage collector's passes over them would hold up other clients.
MAX_REQUESTS_IN_FLIGHT, MAX_TOKENS_IN_FLIGHT = 4096, 1 << 21


class CallPlan(NamedTuple):
    result: Result
    slots: list[Slot]
    needed_bytes: int
    costliest: str  # the argument to blame if that is too much


@dataclass
class CallPlanner:
    """It checks the options at once, before any prompt is read."""

    front: FrontEnd
    top_k: int
    given_ids: Any
    temperature: float
    entropy: bool
    hidden_states: bool
    on_error: str

    def __post_init__(self) -> None:
        arguments.check_options(self.front, self.top_k, self.temperature, self.on_error)
        arguments.check_switches(entropy=self.entropy, hidden_states=self.hidden_states)

    def plan(self, sequences: list[Sequence]) -> CallPlan:
        rows = [None if sequence.error else sequence.rows for sequence in sequences]
        given = arguments.given_tables(self.front, self.given_ids, rows)
        model = self.front.vllm_config.model_config
        # OPT projects its last hidden state to a narrower one.
        width = getattr(model.hf_text_config, "word_embed_proj_dim", None)
        hidden_bytes = (width or model.get_hidden_size()) * model.dtype.itemsize
        output = Output(
            int(self.top_k),
            0 if given is None else given[0].shape[-1],
            bool(self.entropy),
            hidden_bytes=hidden_bytes if self.hidden_states else 0,
        )
        temperature, skips = float(self.temperature), self.on_error == "skip"
        result = Result(sequences, output, temperature, given, model.dtype, skips)
        slots = result.slots()
        row_bytes = sum(slot.row_bytes for slot in slots)
        other_bytes, costliest = self._bytes_beside_rows(sequences, slots), "prompts"
        if row_bytes > other_bytes and (self.hidden_states or self.top_k):
            costliest = "hidden_states" if self.hidden_states else "top_k"
        return CallPlan(result, slots, row_bytes + other_bytes, costliest)

    def _bytes_beside_rows(self, sequences: list[Sequence], slots: list[Slot]) -> int:
        stems = {s.prompt_index: len(s.stem) for s in sequences if not s.error}
        tokens = sum(stems.values()) + sum(len(s.ending) for s in sequences)
        lengths = [slot.sequence.end for slot in slots]
        sent = sum(lengths)
        if not self.front.offline:
            lengths = heapq.nlargest(MAX_REQUESTS_IN_FLIGHT, lengths)
            sent = min(sum(lengths), MAX_TOKENS_IN_FLIGHT + self.front.max_model_len)
        return sequences_bytes(len(sequences), tokens, len(lengths), sent)

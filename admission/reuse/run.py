"""What a scoring request asks for, and the work that it does towards it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from admission.cost.scoring import result_bytes
from admission.cost.step import Output
from admission.reuse.blocks import BlockTable

# One array for each of `Output.columns`, by name, with a row for each prompt row.
Columns = dict[str, np.ndarray]

# A run's Python objects and array headers.
_RUN_BYTES = 1700


@dataclass(slots=True, eq=False)
class Prompt:
    """Row r is the model's output at position r, and scores `tokens[r + 1]`."""

    tokens: np.ndarray
    # What the tree compares: the tokens, unless some of them stand for an image.
    keys: np.ndarray
    first_row: int
    output: Output
    temperature: float = 1.0
    # One row of ids that serves every row, or a row for each from `first_row` on.
    given_ids: np.ndarray | None = None
    # All that the KV depends on beside the tokens, such as the adapter. Only
    # prompts with equal scopes share anything, and one with None shares nothing.
    scope: Hashable = ()
    priority: int = 0

    @property
    def end_row(self) -> int:
        return len(self.tokens) - 1

    def given_rows(self, start: int, end: int) -> np.ndarray:
        assert self.given_ids is not None
        if len(self.given_ids) == 1:
            return self.given_ids.repeat(end - start, axis=0)
        return self.given_ids[start - self.first_row : end - self.first_row]

    def answers(self, other: "Prompt") -> bool:
        """Whether this prompt's rows hold all that the other's would."""
        ours, theirs = self.output, other.output
        if other.given_ids is not None and not (
            len(other.given_ids) == 1
            and self.given_ids is not None
            and np.array_equal(self.given_ids, other.given_ids)
        ):
            return False
        return (
            ours.top_k >= theirs.top_k
            and ours.entropy >= theirs.entropy
            and ours.raw_logits == theirs.raw_logits
            and self.temperature == other.temperature
        )


@dataclass(slots=True, eq=False)
class Run:
    """One request's prefill, from its admission until it ends or is preempted.

    Steps return in order. So a later request can borrow a row as soon as it is
    scheduled: the row will be here before that request's own last step returns.
    """

    prompt: Prompt
    # Rows below this were borrowed, or not asked for.
    first_row: int
    # The step that computed the oldest KV beneath these rows.
    step: int
    # The step in which it began.
    admitted: int
    # The KV of positions below this has been scheduled, the latest in this step.
    scheduled: int = 0
    last_scheduled: int = 0
    # Scores from `first_row` up to this have returned.
    filled: int = 0
    columns: Columns = field(default_factory=dict)
    blocks: BlockTable = field(default_factory=list)
    is_running: bool = True
    # A step had no memory for its scores, so `filled` is final. The KV is sound.
    has_failed: bool = False
    lends_scores: bool = False
    # What the tree is charged for keeping it.
    size_bytes: int = 0

    def __post_init__(self) -> None:
        self.filled = self.first_row

    @property
    def is_lent(self) -> bool:
        """Below a start row, KV is of use to siblings even without scores."""
        prompt = self.prompt
        return prompt.scope is not None and (self.lends_scores or prompt.first_row > 0)

    def kv_end(self, after_waiting: bool) -> int:
        is_coming = after_waiting and self.is_running
        return self.prompt.end_row if is_coming else self.scheduled

    def scores_end(self, after_waiting: bool) -> int:
        return self.filled if self.has_failed else self.kv_end(after_waiting)

    def fill(self, columns: Columns) -> None:
        """Store the next rows."""
        if not self.columns:
            rows = self.prompt.end_row - self.first_row
            self.columns = {
                name: np.empty((rows, *values.shape[1:]), values.dtype)
                for name, values in columns.items()
            }
        start = self.filled - self.first_row
        self.filled += len(columns["ranks"])
        for name, values in columns.items():
            self.columns[name][start : self.filled - self.first_row] = values

    def kv_bytes(self) -> int:
        """The memory that it takes to lend this run's KV."""
        prompt = self.prompt
        keys = None if prompt.keys is prompt.tokens else prompt.keys
        arrays = [a for a in (prompt.tokens, keys, prompt.given_ids) if a is not None]
        blocks = len(prompt.tokens)  # a pointer for each block, of 8 tokens or more
        return _RUN_BYTES + blocks + sum(array.nbytes for array in arrays)

    def score_bytes(self) -> int:
        output, rows = self.prompt.output, self.prompt.end_row - self.first_row
        extras = 4 * rows * (output.num_given + output.entropy)
        return result_bytes(rows, output.top_k) + extras

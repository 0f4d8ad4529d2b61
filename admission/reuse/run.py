"""What a scoring request asks for, and the work that it does towards it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from admission.cost.step import Output
from admission.reuse.blocks import Block, BlockTable

# One array for each of `Output.columns`, by name, with a row for each prompt row.
Columns = dict[str, np.ndarray]

# A run's Python objects and array headers.
_RUN_BYTES = 2000
_FORK_BYTES = 600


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
    # The targets of its only row, if it has several. That row is never shared.
    labels: np.ndarray | None = None

    @property
    def end_row(self) -> int:
        return len(self.tokens) - 1

    @property
    def has_ids_for_each_row(self) -> bool:
        return self.given_ids is not None and len(self.given_ids) > 1

    def targets(self, start: int, end: int) -> np.ndarray:
        return self.tokens[start + 1 : end + 1] if self.labels is None else self.labels

    def given_rows(self, start: int, end: int) -> np.ndarray:
        assert self.given_ids is not None
        if len(self.given_ids) == 1:
            return self.given_ids.repeat(len(self.targets(start, end)), axis=0)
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
            and ours.hidden_bytes >= theirs.hidden_bytes
            and ours.num_targets == theirs.num_targets == 1
            and ours.raw_logits == theirs.raw_logits
            and self.temperature == other.temperature
        )


class Fork(NamedTuple):
    """A hybrid model's recurrent state at one position, with a block for each group."""

    states: list[Block]
    saved_in: int  # a step

    @property
    def is_intact(self) -> bool:
        return all(block.is_intact for block in self.states)


@dataclass(slots=True, eq=False)
class Run:
    """One request's prefill, from its plan until it ends or is preempted.

    Steps return in order. So a later request can borrow a row as soon as it is
    scheduled: the row will be here before that request's own last step returns.
    """

    prompt: Prompt
    # Rows below this were borrowed, or not asked for.
    first_row: int
    # The step that computed the oldest KV beneath these rows.
    step: int
    # Its request's place among all, in the order of their first plans.
    turn: int = 0
    # The step in which it began; 0 until then.
    began_in: int = 0
    # The KV of positions below this has been scheduled, the latest in this step.
    scheduled: int = 0
    last_scheduled: int = 0
    # What `scheduled` was before that step.
    written: int = 0
    # Scores from `first_row` up to this have returned.
    filled: int = 0
    columns: Columns = field(default_factory=dict)
    blocks: BlockTable = field(default_factory=list)
    # By position, in order. A fork is None until its state has been saved.
    forks: dict[int, Fork | None] = field(default_factory=dict)
    # A step had no memory for its scores, so `filled` is final. The KV is sound.
    has_failed: bool = False

    # Until this step, others may count on it to go on.
    expected_until: float = -math.inf
    # It waits for another run, and was planned to begin this many steps later.
    is_parked: bool = False
    wait_steps: int = 0
    # The sheets that wait for it: in a heap by what for, or only for it to be woken.
    waiters: list[tuple[tuple[int, bool], int, Any]] = field(default_factory=list)
    followers: list[Any] = field(default_factory=list)

    is_lent: bool = False
    lends_scores: bool = False
    # What the tree is charged for keeping it, and how many nodes point at it.
    size_bytes: int = 0
    num_nodes: int = 0

    def __post_init__(self) -> None:
        self.filled = self.first_row

    @property
    def has_begun(self) -> bool:
        return self.began_in > 0

    def written_before(self, step: int) -> int:
        """The KV below this position can be copied in that step."""
        return self.scheduled if self.last_scheduled < step else self.written

    def park(self) -> None:
        self.is_parked, self.expected_until = True, math.inf

    def take_followers(self) -> list[Any]:
        followers, self.followers = self.followers, []
        return followers

    def fill(self, columns: Columns) -> None:
        """Store the next rows."""
        each = self.prompt.output.num_targets
        if not self.columns:
            rows = (self.prompt.end_row - self.first_row) * each
            self.columns = {
                name: np.empty((rows, *values.shape[1:]), values.dtype)
                for name, values in columns.items()
            }
        start = self.filled - self.first_row
        self.filled += len(columns["ranks"]) // each
        for name, values in columns.items():
            self.columns[name][start : start + len(values)] = values

    def kv_bytes(self) -> int:
        """The memory that it takes to lend this run's KV."""
        prompt = self.prompt
        keys = None if prompt.keys is prompt.tokens else prompt.keys
        given_ids = None if prompt.has_ids_for_each_row else prompt.given_ids
        arrays = [a for a in (prompt.tokens, keys, given_ids) if a is not None]
        blocks = len(prompt.tokens)  # a pointer for each block, of 8 tokens or more
        forks = _FORK_BYTES * len(self.forks)
        return _RUN_BYTES + blocks + forks + sum(array.nbytes for array in arrays)

    def score_bytes(self) -> int:
        return self.prompt.output.result_bytes(self.prompt.end_row - self.first_row)

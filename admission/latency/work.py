"""A step, reduced to the amounts that its time depends on."""

from operator import add
from typing import NamedTuple


class Work(NamedTuple):
    """`StepTimes` learns a price in seconds for each field."""

    steps: int = 0
    # 1 if there is any prefill: such a step loses the decodes' CUDA graph.
    prefill_steps: int = 0
    decode_tokens: int = 0
    decode_context: int = 0
    # Prefill tokens. A scored one has its own price, forward pass included, so
    # that traffic of one kind teaches nothing false about the other.
    plain_tokens: int = 0
    scored_tokens: int = 0
    # Pairs of a prefill token and a token that it attends to.
    attended: int = 0
    # Logprobs returned beside the prompt's own.
    top_logprobs: int = 0
    # The host's own work: each cut is scheduled, and borrowed rows are handed over.
    cuts: int = 0
    borrowed_logprobs: int = 0

    @property
    def prefill_tokens(self) -> int:
        return self.plain_tokens + self.scored_tokens

    def plus(self, other: "Work") -> "Work":
        total = Work._make(map(add, self, other))
        return total._replace(prefill_steps=min(total.prefill_steps, 1))


def decode_work(num_tokens: int, context_tokens: int) -> Work:
    return Work(1, 0, num_tokens, context_tokens)


def prefill_work(
    position: int, num_tokens: int, rows: range, top_k: int, borrowed_rows: int
) -> Work:
    """A cut of a prompt, of which the tokens in `rows` are scored."""
    scored = max(min(rows.stop, position + num_tokens) - max(rows.start, position), 0)
    attended = num_tokens * (position + num_tokens // 2)
    is_last = position + num_tokens >= rows.stop
    own = 1, borrowed_rows * (1 + top_k) * is_last
    return Work(0, 1, 0, 0, num_tokens - scored, scored, attended, scored * top_k, *own)

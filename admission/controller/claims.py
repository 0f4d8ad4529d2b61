"""What requests ask of a step."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from admission.cost.sampler import Sampling
from admission.cost.step import Load, Output


@dataclass(frozen=True)
class Demand:
    """What each of a request's rows costs. Many requests share one."""

    sampling: Sampling = Sampling()  # noqa: RUF009 (immutable)
    outputs: tuple[Output, ...] = ()

    @cached_property
    def top_k(self) -> int:
        return max((output.top_k for output in self.outputs), default=0)

    @cached_property
    def row_bytes(self) -> int:
        return sum(output.bytes_for(1) for output in self.outputs)

    def added_to(self, load: Load, sample_rows: int, scoring_rows: int) -> Load:
        return Load(
            load.sample_rows + sample_rows,
            load.sampling.union(self.sampling),
            load.scoring_rows + scoring_rows,
            max(load.top_k, self.top_k) if scoring_rows else load.top_k,
            load.score_bytes + scoring_rows * self.row_bytes,
        )


@dataclass(slots=True)
class Ticket:
    """A request, from its arrival to its end."""

    demand: Demand
    # The fewest scoring rows with which the model can take a step.
    min_rows: int = 1
    priority: int = 0
    arrival: float = 0.0
    decisions: tuple[str, ...] = ()
    # Where its steps have been failing, and how many have.
    failures: tuple[int, int] = (0, 0)


class Claim(NamedTuple):
    """The rows that a request wants in one step."""

    req_id: str
    scoring_rows: int = 0
    first_row: int = 0
    # One, plus its draft tokens. vLLM samples for unfinished prompts too.
    sample_rows: int = 1
    is_prefill: bool = True
    # Nothing has been spent on it yet.
    is_new: bool = True

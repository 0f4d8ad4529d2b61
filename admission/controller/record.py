"""What we know of a request, and what it asks of a step."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from admission.cost.sampler import Sampling
from admission.cost.step import Load, Output
from admission.reuse.sheet import ScoreSheet


@dataclass(frozen=True, eq=False)
class Demand:
    """What each of a request's rows costs. Requests share one: see `shared_demand`."""

    sampling: Sampling = Sampling()  # noqa: RUF009 (immutable)
    # None if it has no prompt rows to score.
    output: Output | None = None

    @cached_property
    def top_k(self) -> int:
        return self.output.top_k if self.output else 0

    @cached_property
    def row_bytes(self) -> int:
        return self.output.bytes_for(1) if self.output else 0

    def added_to(self, load: Load, sample_rows: int, scoring_rows: int) -> Load:
        return Load(
            load.sample_rows + sample_rows,
            load.sampling.union(self.sampling),
            load.scoring_rows + scoring_rows,
            max(load.top_k, self.top_k) if scoring_rows else load.top_k,
            load.score_bytes + scoring_rows * self.row_bytes,
        )


shared_demand = lru_cache(maxsize=1024)(Demand)


@dataclass(slots=True)
class Record:
    """All that we know of one request, from its arrival to its end."""

    demand: Demand
    priority: int = 0
    arrival: float = 0.0
    # Whose turn it takes. Requests that name no caller all count as one.
    caller: tuple[str, str | None] | None = None
    # Set until its scores have been sent.
    sheet: ScoreSheet | None = None
    # The fewest scoring rows with which the model can take a step.
    min_rows: int = 1
    # The actions that have been counted for it.
    decisions: tuple[str, ...] = ()
    # The position at which its steps have been failing, and how many have.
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

"""Sharing one step's budget among the requests that want rows in it."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import partial

from admission.controller.record import Claim, Demand, Record
from admission.cost.sampler import Sampling, sampler_bytes
from admission.cost.scoring import full_speed_rows, scoring_bytes
from admission.cost.step import Load, Output, Shapes, largest_chunk, whole_sampler_bytes
from admission.policy import Scoring

# Chunks drop below full speed only to leave a step room for this many rows.
USEFUL_STEP_ROWS = 1024
# Starting one more prompt for fewer rows than this only ties up KV blocks.
USEFUL_SHARE_ROWS = 64
# From here on, the sampler's kernel launches are small beside its work.
USEFUL_SAMPLER_ROWS = 32


def load_bytes(shapes: Shapes, load: Load, sampler_rows: int, chunk_rows: int) -> int:
    """The larger workspace of the two stages, at these chunk sizes."""
    cost = sampler_bytes(shapes.sampler, load.sampling, load.sample_rows, sampler_rows)
    if not (rows := load.scoring_rows):
        return cost
    return max(cost, scoring_bytes(shapes.head, rows, chunk_rows, load.top_k))


def floor_bytes(shapes: Shapes, demand: Demand, min_rows: int) -> int:
    """What a request's smallest step needs."""
    load = demand.added_to(Load(), 1, min_rows if demand.output else 0)
    return load_bytes(shapes, load, 1, 1) + load.result_bytes


def preferred_chunk(shapes: Shapes, scoring: Scoring, top_k: int) -> int:
    return scoring.max_chunk_rows or full_speed_rows(shapes.head, top_k)


class StepBudget:
    """Grants rows, first come first served.

    The first claim always gets its smallest step, even above the budget, so
    that the engine keeps moving and reports keep coming.
    """

    def __init__(
        self, shapes: Shapes, budget_bytes: float, plain_bytes: float, scoring: Scoring
    ) -> None:
        self._shapes = shapes
        self._budget_bytes = budget_bytes
        # What the sampler may take if it needs no chunks: see `Budget.plain_bytes`.
        self._plain_bytes = plain_bytes
        self._scoring = scoring
        self._load = Load()
        self._grants: dict[str, Claim] = {}
        self._chunk_rows: dict[int, int] = {}
        self._sampler_rows: dict[Sampling, int] = {}

    def fits(self, load: Load) -> bool:
        if load.scoring_rows > (self._scoring.max_rows_per_step or load.scoring_rows):
            return False
        shapes = self._shapes
        if load.score_bytes * shapes.steps_in_flight > shapes.max_score_bytes:
            return False  # results in flight would take what a forward pass needs
        if whole_sampler_bytes(shapes, load) <= self._plain_bytes:
            if not load.scoring_rows:
                return True
            load = load._replace(sample_rows=0)  # only the scoring is left to fit
        chunk_rows = self.least_chunk(load.top_k) if load.scoring_rows else 0
        sampler_rows = self._least_sampler_chunk(load.sampling)
        workspace = load_bytes(self._shapes, load, sampler_rows, chunk_rows)
        results = load.result_bytes * self._shapes.steps_in_flight
        return workspace + results <= self._budget_bytes

    def rows_for(self, claim: Claim, record: Record) -> int | None:
        """The scoring rows that the claim could have, or None if it must sit out.

        A request with a place already is never offered less than that.
        """
        demand, wanted = record.demand, claim.scoring_rows
        others, assured = self._load_without(claim.req_id, demand), None
        if held := self._grants.get(claim.req_id):
            is_alike = held.scoring_rows or not wanted
            if is_alike and claim.sample_rows <= held.sample_rows:
                assured = min(wanted, held.scoring_rows)
        if assured is None and len(self._grants) == bool(held):
            assured = min(wanted, record.min_rows)

        with_rows = partial(demand.added_to, others, claim.sample_rows)
        if assured == wanted or self.fits(with_rows(wanted)):
            return wanted
        least = _least_rows(claim, record, others) if assured is None else assured
        if assured is None and not self.fits(with_rows(least)):
            return None
        more = range(least + 1, wanted)
        return least + bisect_left(
            more, True, key=lambda n: not self.fits(with_rows(n))
        )

    def grant(self, claim: Claim, record: Record, rows: int | None) -> None:
        """Charge the step for these rows. None says that the request sits out."""
        self._load = self._load_without(claim.req_id, record.demand)
        self._grants.pop(claim.req_id, None)
        if rows is not None:
            self._load = record.demand.added_to(self._load, claim.sample_rows, rows)
            self._grants[claim.req_id] = claim._replace(scoring_rows=rows)

    def cut_to_grants(self, claims: Iterable[Claim]) -> list[Claim]:
        return [
            claim._replace(scoring_rows=min(claim.scoring_rows, held.scoring_rows))
            for claim in claims
            if (held := self._grants.get(claim.req_id))
        ]

    def lacks_rows_for(self, claim: Claim, record: Record) -> bool:
        """Whether `max_rows_per_step` keeps the claim out, whatever memory there is."""
        rows = self._load.scoring_rows + _least_rows(claim, record, self._load)
        return rows > (self._scoring.max_rows_per_step or rows)

    def _load_without(self, req_id: str, demand: Demand) -> Load:
        if (held := self._grants.get(req_id)) is None:
            return self._load
        return demand.added_to(self._load, -held.sample_rows, -held.scoring_rows)

    def least_chunk(self, top_k: int) -> int:
        """The chunk below which a prompt is split rather than slowed down."""
        if top_k not in self._chunk_rows:
            head = self._shapes.head
            rows = preferred_chunk(self._shapes, self._scoring, top_k)
            useful = Output(top_k).bytes_for(USEFUL_STEP_ROWS)
            results = min(useful * self._shapes.steps_in_flight, self._budget_bytes / 2)
            self._chunk_rows[top_k] = largest_chunk(
                rows,
                lambda chunk: scoring_bytes(head, chunk, chunk, top_k),
                self._budget_bytes - results,
            )
        return self._chunk_rows[top_k]

    def _least_sampler_chunk(self, sampling: Sampling) -> int:
        """The chunk below which decoding rows are capped rather than slowed down."""
        if sampling not in self._sampler_rows:
            cost = partial(sampler_bytes, self._shapes.sampler, sampling)
            self._sampler_rows[sampling] = largest_chunk(
                USEFUL_SAMPLER_ROWS,
                lambda chunk: cost(chunk, chunk) - cost(chunk, 1),
                self._budget_bytes / 4,
            )
        return self._sampler_rows[sampling]


def _least_rows(claim: Claim, record: Record, others: Load) -> int:
    useful = USEFUL_SHARE_ROWS if others.scoring_rows else 1
    return min(claim.scoring_rows, max(record.min_rows, useful))

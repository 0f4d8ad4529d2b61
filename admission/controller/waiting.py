"""Requests that steps have had no room for, and whose turn it is."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from admission.controller.record import Claim, Record

# After sitting out this many steps, the oldest request goes first.
PATIENCE_STEPS = 4


@dataclass(slots=True)
class Deferral:
    since: float
    steps: int = 0


class Waiting:
    def __init__(self) -> None:
        self._deferrals: dict[str, Deferral] = {}
        self._turned_away: dict[str, Claim] = {}

    def __len__(self) -> int:
        return len(self._deferrals)

    def turn_away(self, claim: Claim, now: float) -> float:
        """Returns how many seconds the request has been deferred."""
        deferral = self._deferrals.setdefault(claim.req_id, Deferral(now))
        deferral.steps += 1
        self._turned_away[claim.req_id] = claim
        return now - deferral.since

    def end(self, req_id: str, now: float) -> float | None:
        """Returns how many seconds the request was deferred, if it was."""
        self._turned_away.pop(req_id, None)
        deferral = self._deferrals.pop(req_id, None)
        return None if deferral is None else now - deferral.since

    def line_up(
        self, running: Iterable[Claim], records: Mapping[str, Record], has_turns: bool
    ) -> list[Claim]:
        """The running requests and those turned away last step, in serving order.

        Within a priority, decodes take turns and prompts follow in order of
        arrival. A request that something else held back last step, such as a
        full KV cache, gets no place: it might keep it empty for ever.

        With turns between callers, vLLM asks for prompts in the right order, so
        only one that is overdue needs a place.
        """
        # The prompts of one call arrive together. Those that hold KV stay in front.
        claims = {claim.req_id: claim for claim in running}
        for req_id, claim in self._turned_away.items():
            claims.setdefault(req_id, claim)
        self._turned_away = {}

        def steps_out(claim: Claim) -> int:
            deferral = self._deferrals.get(claim.req_id)
            return deferral.steps if deferral else 0

        line = sorted(claims.values(), key=lambda claim: records[claim.req_id].arrival)
        oldest = {claim.is_prefill: claim for claim in reversed(line)}.values()
        overdue = [claim for claim in oldest if steps_out(claim) >= PATIENCE_STEPS]

        def place(claim: Claim) -> tuple[int, ...]:
            if claim in overdue:
                return 0, -steps_out(claim)
            turn = 0 if claim.is_prefill else -steps_out(claim)
            return 1, records[claim.req_id].priority, claim.is_prefill, turn

        if has_turns:
            line = [claim for claim in line if not claim.is_prefill or claim in overdue]
        return sorted(line, key=place)

"""The periodic log line about scoring traffic."""

from collections import defaultdict
from collections.abc import Iterable

from admission.metrics.series import ACTIONS
from admission.metrics.tally import Update
from admission.policy.sizes import format_size

_LEVELS = ("headroom_bytes", "budget_bytes", "deferred_requests")


class TrafficLog:
    """Sums an engine's metric updates into one line for each interval."""

    def __init__(self, interval_seconds: float, now: float) -> None:
        self._interval_seconds = interval_seconds
        self._since = now
        self._levels = dict.fromkeys(_LEVELS, 0)
        self._rows: dict[str, int] = defaultdict(int)
        self._tokens: dict[str, int] = defaultdict(int)
        self._decisions: dict[str, int] = defaultdict(int)
        self._mode = "enforce"

    def note(self, updates: Iterable[Update]) -> None:
        for name, labels, values in updates:
            if name in self._levels:
                self._levels[name] = int(values[-1])
            elif name == "scored_rows":
                self._rows[labels[0]] += int(values[0])
            elif name == "prompt_tokens":
                self._tokens[labels[0]] += int(values[0])
            elif name == "decisions":
                action, self._mode = labels
                self._decisions[action] += int(values[0])

    def line(self, now: float) -> str | None:
        """The line for an interval that has ended, unless it was a quiet one."""
        seconds = now - self._since
        if seconds < self._interval_seconds:
            return None
        waiting = self._levels["deferred_requests"]
        acted = self._decisions.keys() - {"admit"}  # plain requests are admitted too
        busy = any(self._rows.values()) or acted or waiting
        line = self._describe(seconds) if busy else None
        self._since = now
        self._rows.clear()
        self._tokens.clear()
        self._decisions.clear()
        return line

    def _describe(self, seconds: float) -> str:
        rows = sum(self._rows.values())
        decisions = " ".join(
            f"{action}={self._decisions[action]}" for action in ACTIONS
        )
        skipped = self._tokens["reuse"] / max(sum(self._tokens.values()), 1)
        enforces = self._mode == "enforce"
        heading = "Decisions" if enforces else "Would decide"
        return (
            f"Scoring: {rows / seconds:.1f} rows/s, "
            f"{'Tokens skipped' if enforces else 'Would skip'}: {skipped:.1%}, "
            f"Headroom: {format_size(self._levels['headroom_bytes'])}, "
            f"Budget: {format_size(self._levels['budget_bytes'])}, "
            f"Deferred: {self._levels['deferred_requests']} reqs, "
            f"{heading}: {decisions}"
        )

"""The periodic log line about scoring traffic."""

from admission.metrics.series import ACTIONS, MODES
from admission.metrics.tally import Tally
from admission.policy.sizes import format_size


class TrafficLog:
    """Sums up an engine's tally in one line for each interval."""

    def __init__(self, tally: Tally, interval_seconds: float, now: float) -> None:
        self._tally, self._interval_seconds = tally, interval_seconds
        self._since, self._counts = now, dict(tally.counts)

    def line(self, now: float) -> str | None:
        """The line for an interval that has ended, unless it was a quiet one."""
        if (seconds := now - self._since) < self._interval_seconds:
            return None
        before, self._since, self._counts = self._counts, now, dict(self._tally.counts)

        def growth(metric: str, *labels: str) -> int:
            key = metric, labels
            return int(self._counts.get(key, 0) - before.get(key, 0))

        def level(metric: str) -> int:
            return int(self._tally.levels.get(metric, ((), 0))[1])

        rows = growth("scored_rows", "computed") + growth("scored_rows", "cache")
        acts = {a: sum(growth("decisions", a, m) for m in MODES) for a in ACTIONS}
        # Plain requests are admitted too.
        if not (
            rows or sum(acts.values()) > acts["admit"] or level("deferred_requests")
        ):
            return None
        skipped = growth("prompt_tokens", "reuse")
        share = skipped / max(skipped + growth("prompt_tokens", "computed"), 1)
        observes = any("observe" in labels for _, labels in self._counts)
        return (
            f"Scoring: {rows / seconds:.1f} rows/s, "
            f"{'Would skip' if observes else 'Tokens skipped'}: {share:.1%}, "
            f"Headroom: {format_size(level('headroom_bytes'))}, "
            f"Budget: {format_size(level('budget_bytes'))}, "
            f"Deferred: {level('deferred_requests')} reqs, "
            f"{'Would decide' if observes else 'Decisions'}: "
        ) + " ".join(f"{action}={count}" for action, count in acts.items())

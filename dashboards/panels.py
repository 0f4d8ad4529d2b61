"""What the dashboard shows: its rows, panels and queries."""

from dataclasses import dataclass

SELECTOR = 'job=~"$job", model_name=~"$model", engine=~"$engine"'
PER_ENGINE = "{{job}} {{instance}} {{model_name}} engine {{engine}}"


@dataclass(frozen=True)
class Number:
    """One figure, in `colors[0]` below `limit` and in `colors[1]` from there on."""

    title: str
    description: str
    unit: str
    query: str
    limit: float | None = None
    colors: tuple[str, str] = ("green", "orange")


@dataclass(frozen=True)
class Graph:
    title: str
    description: str
    unit: str
    queries: dict[str, str]  # by legend


def series(name: str, *matchers: str) -> str:
    return f"admission_{name}{{{', '.join((SELECTOR, *matchers))}}}"


def rate(name: str, *matchers: str, by: str = "") -> str:
    total = f"sum by ({by}) " if by else "sum"
    return f"{total}(rate({series(name, *matchers)}[$__rate_interval]))"


def in_range(name: str, *matchers: str) -> str:
    return f"round(sum(increase({series(name, *matchers)}[$__range])))"


def quantile(q: float, name: str) -> str:
    return f"histogram_quantile({q}, {rate(f'{name}_bucket', by='le')})"


REUSED = 'source="reuse"'
COMPUTED = 'source="computed"'

SAFETY = [
    Number(
        "Least headroom",
        "What the tightest rank of the tightest engine could allocate.",
        "bytes",
        f"min({series('headroom_bytes')})",
        limit=128 * 2**20,
        colors=("red", "green"),
    ),
    Number(
        "Recoveries",
        "Failed allocations in the time range. Each would have ended a stock engine.",
        "short",
        in_range("oom_recoveries_total"),
        limit=1,
    ),
    Number(
        "Refused",
        "Requests refused in the time range. Observe mode refuses none.",
        "short",
        in_range("refusals_total", 'mode="enforce"'),
        limit=1,
    ),
    Number(
        "Broken policy files",
        "Engines that run an earlier policy because the file no longer loads.",
        "short",
        f"sum(1 - {series('policy_last_reload_successful')})",
        limit=1,
        colors=("green", "red"),
    ),
    Graph(
        "Headroom and budget",
        "What is free, and what the sampling stage of one step may use.",
        "bytes",
        {
            f"headroom, {PER_ENGINE}": series("headroom_bytes"),
            f"budget, {PER_ENGINE}": series("budget_bytes"),
        },
    ),
    Graph(
        "Results in flight",
        "Host memory reserved in the API servers, against memory.host_budget.",
        "bytes",
        {"{{instance}}": f"sum by (instance) ({series('host_bytes')})"},
    ),
]

CONTROLLER = [
    Graph(
        "Engines with the plugin on",
        "By version, mode, whose kernels score, and whether calls share scores.",
        "short",
        {
            "{{version}}, {{mode}}, scorer {{scorer}}, sealed {{sealed}}": (
                f"sum by (version, mode, scorer, sealed) ({series('info')})"
            )
        },
    ),
    Graph(
        "Decisions",
        "Requests that each action applied to. In observe mode, would have applied to.",
        "reqps",
        {"{{action}} ({{mode}})": rate("decisions_total", by="action, mode") + " > 0"},
    ),
    Graph(
        "Chunk size",
        "Rows scored at once. It falls when the budget is tight.",
        "short",
        {"mean": f"{rate('chunk_rows_sum')} / {rate('chunk_rows_count')}"},
    ),
    Graph(
        "Time spent scoring",
        "The share of each engine's time that goes to scoring prompt rows.",
        "percentunit",
        {PER_ENGINE: f"rate({series('scoring_seconds_total')}[$__rate_interval])"},
    ),
    Graph(
        "Policy reloads",
        "Edits to the policy file, counted by each engine that read them.",
        "short",
        {
            "{{result}}": "round(sum by (result) "
            f"(increase({series('policy_reloads_total')}[$__rate_interval])))"
        },
    ),
]

WAITING = [
    Graph(
        "Deferred requests",
        "Requests that are waiting for memory.",
        "short",
        {PER_ENGINE: series("deferred_requests")},
    ),
    Graph(
        "Waiting calls",
        "HTTP calls that an API server holds back until their results fit host memory.",
        "short",
        {"{{instance}}": f"sum by (instance) ({series('waiting_calls')})"},
    ),
    Graph(
        "Wait",
        "How long deferred requests waited, recorded when the wait ends.",
        "s",
        {"p50": quantile(0.5, "defer_seconds"), "p99": quantile(0.99, "defer_seconds")},
    ),
    Graph(
        "Refusals",
        "Requests refused, by reason. In observe mode, that would have been refused.",
        "reqps",
        {"{{reason}} ({{mode}})": rate("refusals_total", by="reason, mode") + " > 0"},
    ),
]

REUSE = [
    Number(
        "Tokens computed",
        "Scoring requests' prompt tokens that the model read in the time range.",
        "short",
        in_range("prompt_tokens_total", COMPUTED),
    ),
    Number(
        "Tokens skipped",
        "Those that reuse saved. In observe mode, that it would have saved.",
        "short",
        in_range("prompt_tokens_total", REUSED),
    ),
    Graph(
        "Share of tokens skipped",
        "At 90%, the model reads a tenth of the tokens that it would without reuse.",
        "percentunit",
        {
            "skipped": f"{rate('prompt_tokens_total', REUSED)}"
            f" / {rate('prompt_tokens_total')}"
        },
    ),
    Graph(
        "Scored rows",
        "Prompt rows returned each second, by where their scores came from.",
        "rowsps",
        {"{{source}}": rate("scored_rows_total", by="source")},
    ),
    Graph(
        "Cache size",
        "If this sits at cache.size while fewer tokens are skipped, raise cache.size.",
        "bytes",
        {PER_ENGINE: series("cache_bytes")},
    ),
]

LATENCY = [
    Number(
        "Targets out of reach",
        "Engines that miss latency.max_token_gap even with the least prefill.",
        "short",
        f"sum({series('token_gap_out_of_reach')})",
        limit=1,
    ),
    Graph(
        "Gap between tokens",
        "What decoding requests see. Empty unless latency.max_token_gap is set.",
        "s",
        {
            "p50": quantile(0.5, "token_gap_seconds"),
            "p99": quantile(0.99, "token_gap_seconds"),
            "target": f"min({series('token_gap_target_seconds')} > 0)",
        },
    ),
    Graph(
        "Token limit",
        "The prefill tokens that the target allows a step. Observe mode applies none.",
        "short",
        {PER_ENGINE: series("step_token_limit") + " > 0"},
    ),
]

ESTIMATE = [
    Graph(
        "Step peak",
        "The mean peak of a step's sampling stage. Measured should not pass estimated.",
        "bytes",
        {
            kind: f"{rate(f'step_{kind}_bytes_sum')}"
            f" / {rate(f'step_{kind}_bytes_count')}"
            for kind in ("estimated", "measured")
        },
    ),
    Graph(
        "Largest steps",
        "The 99th percentile of the same peaks, to within a factor of two.",
        "bytes",
        {k: quantile(0.99, f"step_{k}_bytes") for k in ("estimated", "measured")},
    ),
    Graph(
        "Underestimates and recoveries",
        "Steps that used more than their estimate, and allocations that failed.",
        "ops",
        {
            "underestimates": rate("underestimates_total"),
            "recoveries": rate("oom_recoveries_total"),
        },
    ),
]

ROWS = {
    "Are we safe?": SAFETY,
    "What is the controller doing?": CONTROLLER,
    "Is chat smooth?": LATENCY,
    "Who is waiting or refused?": WAITING,
    "What is reuse saving?": REUSE,
    "Is the estimate true?": ESTIMATE,
}

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from admission.metrics.series import Metrics
from admission.metrics.tally import Tally
from admission.metrics.traffic_log import TrafficLog
from tests.operator.prometheus import needs_prometheus, promtool

MODEL = 'org/"quoted"\nname'


@pytest.fixture
def metrics():
    return Metrics(CollectorRegistry(), MODEL)


def busy_tally(tally=None):
    tally = tally or Tally()
    tally.count("decisions", "split", "enforce")
    tally.count("scored_rows", "computed", amount=750)
    tally.count("scored_rows", "cache", amount=250)
    tally.count("prompt_tokens", "computed", amount=900)
    tally.count("prompt_tokens", "reuse", amount=100)
    tally.observe("chunk_rows", 64)
    tally.observe("chunk_rows", 256)
    tally.set("headroom_bytes", 200 * 2**20)
    tally.set("budget_bytes", 160 * 2**20)
    return tally


def test_counts_add_up_and_levels_replace_for_each_engine(metrics):
    for engine in (0, 0, 1):
        metrics.record(engine, busy_tally().drain())

    def value(name, engine, **labels):
        labels |= {"model_name": MODEL, "engine": str(engine)}
        return metrics.registry.get_sample_value(f"admission_{name}", labels)

    assert value("decisions_total", 0, action="split", mode="enforce") == 2
    assert value("decisions_total", 1, action="split", mode="enforce") == 1
    assert value("chunk_rows_bucket", 0, le="64.0") == 2
    assert value("chunk_rows_sum", 0) == 640
    assert value("headroom_bytes", 0) == 200 * 2**20
    assert metrics.read()['admission_scored_rows_total{source="cache"}'] == 750


def test_every_series_exists_before_it_is_first_counted(metrics):
    metrics.record(0, [])
    values = metrics.read()
    assert values['admission_refusals_total{reason="wait_limit",mode="enforce"}'] == 0
    assert values["admission_defer_seconds_count"] == 0
    assert set(values.values()) == {0}


def test_an_unknown_name_or_label_adds_no_series_and_loses_no_other_update(metrics):
    metrics.record(0, [])
    expected = metrics.read() | {"admission_oom_recoveries_total": 1}
    tally = Tally()
    tally.count("refusals", "request 1234", "enforce")
    tally.count("from_another_version")
    tally.count("oom_recoveries")
    metrics.record(0, tally.drain())
    assert metrics.read() == expected


@needs_prometheus
def test_promtool_finds_nothing_to_lint(metrics):
    metrics.record(0, busy_tally().drain())
    promtool("check", "metrics", stdin=generate_latest(metrics.registry).decode())


def test_a_tally_that_is_not_drained_is_bounded_and_loses_no_count(monkeypatch):
    monkeypatch.setattr("admission.metrics.tally.MAX_EXACT_SAMPLES", 100)
    tally = Tally()
    for value in range(50_000):
        tally.observe("chunk_rows", value)
    ((_, _, values),) = tally.drain()
    assert len(values) == 50_000 > 10 * len(set(values))
    assert sum(values) == pytest.approx(sum(range(50_000)), rel=1e-3)
    assert tally.drain() == []


def test_the_log_has_a_line_for_each_interval_with_traffic():
    log = TrafficLog(tally := Tally(), interval_seconds=10, now=0)
    busy_tally(tally).drain()
    busy_tally(tally)
    assert log.line(now=9) is None
    assert log.line(now=10) == (
        "Scoring: 200.0 rows/s, Tokens skipped: 10.0%, Headroom: 200 MiB, "
        "Budget: 160 MiB, Deferred: 0 reqs, "
        "Decisions: admit=0 shrink=0 split=2 defer=0 refuse=0"
    )
    tally.set("headroom_bytes", 1024)
    tally.count("decisions", "admit", "enforce")
    assert log.line(now=20) is None
    tally.set("deferred_requests", 3)
    assert "Headroom: 1 KiB, Budget: 160 MiB, Deferred: 3 reqs" in log.line(now=30)


def test_the_log_says_that_observe_mode_only_would_have_acted():
    log = TrafficLog(tally := Tally(), interval_seconds=10, now=0)
    tally.count("decisions", "refuse", "observe")
    tally.count("prompt_tokens", "reuse", amount=3)
    tally.count("prompt_tokens", "computed")
    line = log.line(10)
    assert "Would skip: 75.0%" in line
    assert "Would decide: admit=0 shrink=0 split=0 defer=0 refuse=1" in line

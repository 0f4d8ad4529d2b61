"""A real Prometheus scrapes a real server, and every panel's query is run."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from admission.metrics.series import SPECS
from tests.operator.prometheus import (
    admission_lines,
    eventually,
    needs_prometheus,
    panel_queries,
    prometheus,
    promtool,
)
from tests.support import MIB, narrow_model, random_tokens, server

ROUTE = "/v1/completions"
POLICY = """
memory: {budget: 3MiB, host_budget: 64MiB}
scoring: {max_rows_per_step: 200}
latency: {max_token_gap: 5}
"""


@pytest.fixture(scope="module")
def running():
    flags = "--dtype=float32", "--max-logprobs=-1", "--served-model-name=m"
    env = {"VLLM_LOG_STATS_INTERVAL": "1"}
    with server(
        narrow_model(128_256), *flags, headroom=200 * MIB, policy=POLICY, env=env
    ) as started:
        yield started


def score(running, prompt, top_k=1):
    return running.post(
        ROUTE, prompt=prompt, prompt_logprobs=top_k, max_tokens=1
    ).status_code


def in_prometheus_terms(query):
    """What Grafana fills in."""
    query = re.sub(r"\$(job|model|engine)\b", ".*", query)
    return re.sub(r"\$__(rate_interval|range|interval)", "1m", query)


@needs_prometheus
def test_every_panel_has_data_and_the_counts_are_the_clients(running, tmp_path):
    exported = {sample.name for sample in running.metrics()}
    assert all(
        any(name.startswith(f"admission_{spec}") for name in exported) for spec in SPECS
    )
    with prometheus(running.url, tmp_path) as scraper:
        # Long enough that the other two arrive while the first is being scored.
        prompts = [random_tokens(1001, seed=seed) for seed in range(3)]
        assert score(running, prompts) == 200
        assert score(running, prompts[0]) == 200
        assert score(running, prompts[0], -1) == 400  # too much for the host
        assert score(running, [5, 6], -1) == 400  # too much for the device
        eventually(lambda: running.metric("admission_refusals_total") == 2)
        at = scraper.next_scrape()

        def total(series):
            return sum(value for _, value in scraper.query(f"admission_{series}", at))

        assert total('scored_rows_total{source="computed"}') == 3000
        assert total('scored_rows_total{source="cache"}') == 1000
        for action, count in {
            "admit": 4,
            "shrink": 3,
            "split": 3,
            "defer": 2,
            "refuse": 2,
        }.items():
            assert total(f'decisions_total{{action="{action}"}}') == count, action
        assert total('refusals_total{reason=~"host_memory|device_memory"}') == 2
        assert total("defer_seconds_count") >= 2
        assert total('prompt_tokens_total{source="computed"}') < 3100
        assert total("prompt_tokens_total") == 4 * 1001

        assert running.post(
            ROUTE, prompt=[5, 6], max_tokens=8, ignore_eos=True
        ).is_success
        eventually(lambda: running.metric("admission_token_gap_seconds_count"))
        at = scraper.next_scrape()
        for title, queries in panel_queries().items():
            for query in queries:
                values = [
                    value for _, value in scraper.query(in_prometheus_terms(query), at)
                ]
                assert any(value == value for value in values), (
                    title,
                    query,
                )  # not NaN
    promtool(
        "check",
        "metrics",
        stdin=admission_lines(httpx.get(f"{running.url}/metrics").text),
    )
    assert "vllm-admission: Scoring:" in running.log


def test_a_reload_under_load_changes_the_chunk_and_fails_nothing(running):
    def one_row_chunks():
        return running.metric("admission_chunk_rows_bucket", le="1.0")

    before, statuses = one_row_chunks(), []

    def keep_scoring():
        while one_row_chunks() == before:
            statuses.append(score(running, random_tokens(41, seed=100 + len(statuses))))

    with ThreadPoolExecutor() as pool:
        load = pool.submit(keep_scoring)
        draft = running.policy_path.with_suffix(".new")
        draft.write_text("scoring: {max_chunk_rows: 1}\ncache: {size: 0}")
        draft.rename(running.policy_path)
        load.result(timeout=60)
    assert set(statuses) == {200}
    assert running.metric("admission_cache_bytes") == 0


def test_an_idle_engine_follows_edits_and_survives_a_broken_one(running):
    running.policy_path.write_text("memory: {budget: 5MiB}")
    eventually(lambda: running.metric("admission_budget_bytes") == 5 * MIB)
    running.policy_path.write_text("memory: {budget: ")
    eventually(lambda: running.metric("admission_policy_reloads_total", result="error"))
    assert running.metric("admission_policy_last_reload_successful") == 0
    assert running.metric("admission_budget_bytes") == 5 * MIB
    assert score(running, [5, 6, 7]) == 200


def test_a_short_call_is_answered_before_another_callers_batch(running):
    reloads = running.metric("admission_policy_reloads_total", result="ok")
    running.policy_path.write_text(
        "queue: {order: fair}\nscoring: {max_rows_per_step: 50}"
    )
    eventually(
        lambda: running.metric("admission_policy_reloads_total", result="ok") > reloads
    )
    time.sleep(1)  # the API server looks at the file for itself
    before = running.metric("admission_scored_rows_total")
    with ThreadPoolExecutor() as pool:
        prompts = [random_tokens(2000, seed=500 + seed) for seed in range(4)]
        batch = pool.submit(score, running, prompts)
        eventually(lambda: running.metric("admission_scored_rows_total") > before)
        assert score(running, random_tokens(30, seed=600)) == 200
        assert running.metric("admission_scored_rows_total") < before + 6000
        assert batch.result() == 200

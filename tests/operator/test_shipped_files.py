"""configs/ and dashboards/, and the docs that describe them."""

import json
import re

import jsonschema
import pytest
import yaml
from prometheus_client import CollectorRegistry

from admission.metrics.series import SPECS, Metrics
from admission.policy import Policy, flatten, load_policy
from configs import generate_schema
from dashboards import generate
from tests.operator.prometheus import (
    ROOT,
    alert_rules,
    dashboard,
    needs_prometheus,
    panel_queries,
    promtool,
)

POLICIES = sorted(set(ROOT.glob("configs/*.yaml")) - {ROOT / "configs/prometheus.yaml"})


def validate(text):
    schema = json.loads(generate_schema.OUTPUT.read_text())
    jsonschema.validate(yaml.safe_load(text), schema)


def queries():
    return [
        *(query for panel in panel_queries().values() for query in panel),
        *(variable["query"] for variable in dashboard()["templating"]["list"]),
        *(rule["expr"] for rule in alert_rules()),
    ]


@pytest.mark.parametrize("generator", [generate, generate_schema])
def test_generated_files_are_current(generator):
    is_current = generator.OUTPUT.read_text() == generator.render()
    assert is_current, f"run python -m {generator.__name__}"


@pytest.mark.parametrize("path", POLICIES, ids=lambda path: path.stem)
def test_example_policies_load_and_fit_the_schema(path):
    assert (load_policy(path) == Policy()) == (path.stem == "default")
    validate(path.read_text())


def test_the_default_policy_spells_out_every_key():
    text = (ROOT / "configs/default.yaml").read_text()
    for key in flatten(Policy()):
        assert f"{key.split('.')[-1]}: " in text


@pytest.mark.parametrize("text", ["", "memory:", "cache: {size: 0.5 GB}"])
def test_the_schema_takes_what_the_reader_takes(text):
    validate(text)


@pytest.mark.parametrize(
    "text",
    ["mode: fast", "memory: {budgte: 1}", "memory: {budget: -1}", "cache: {size: 1G}"],
)
def test_the_schema_flags_mistakes(text):
    with pytest.raises(jsonschema.ValidationError):
        validate(text)


def test_queries_name_only_real_metrics_and_label_values():
    metrics = Metrics(CollectorRegistry(), "model")
    metrics.record(0, [("info", ("1.0", "enforce", "triton", "true"), [1])])
    exported = {series.partition("{")[0] for series in metrics.read()}
    text = "\n".join(queries())
    assert set(re.findall(r"admission_\w+", text)) <= exported
    for name, matchers in re.findall(r"admission_(\w+)_total{(.*?)}", text):
        for label, value in re.findall(r'(\w+)!?="(\w+)"', matchers):
            assert value in SPECS[name].labels[label]


def test_every_panel_can_be_narrowed_to_one_job():
    text = "\n".join(query for panel in panel_queries().values() for query in panel)
    assert text.count("admission_") == text.count('{job=~"$job"')
    assert "job" in [variable["name"] for variable in dashboard()["templating"]["list"]]


def test_every_metric_is_on_the_dashboard_and_in_the_docs():
    for page in ("dashboards/admission.json", "docs/metrics.md"):
        text = (ROOT / page).read_text()
        assert [name for name in SPECS if f"admission_{name}" not in text] == []


def test_every_key_is_in_the_docs():
    text = (ROOT / "docs/policy.md").read_text()
    assert [key for key in flatten(Policy()) if f"| `{key}` |" not in text] == []


@pytest.mark.parametrize("rule", alert_rules(), ids=lambda rule: rule["alert"])
def test_every_alert_has_a_runbook_entry_and_is_tested_both_ways(rule):
    name = rule["alert"]
    assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
    assert f"\n## {name}\n" in (ROOT / "docs/runbook.md").read_text()
    tests = yaml.safe_load((ROOT / "dashboards/alerts-test.yaml").read_text())["tests"]
    fires = {
        bool(check["exp_alerts"])
        for test in tests
        for check in test["alert_rule_test"]
        if check["alertname"] == name
    }
    assert fires == {True, False}


@needs_prometheus
def test_alerts_fire_and_stay_quiet_when_they_should():
    promtool("test", "rules", "dashboards/alerts-test.yaml")


@needs_prometheus
def test_the_scrape_example_and_its_rules_are_valid():
    promtool("check", "config", "configs/prometheus.yaml")

import itertools
import logging
import os
import pickle
import time
from pathlib import Path

import pytest

from admission.policy import Policy, PolicyError
from admission.policy.source import PolicySource, logger

clock = itertools.count()


def looks(source, count=3):
    """The results of polling once a second."""
    return [source.poll(next(clock)) for _ in range(count)]


def budget(size):
    return f"memory:\n  budget: {size}MiB\n"


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(budget(100))
    return path


@pytest.fixture
def log(caplog, monkeypatch):
    # vLLM's logger, the parent of ours, does not propagate to pytest's.
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


def test_no_file_means_the_defaults_for_good():
    source = PolicySource(None)
    assert looks(source) == [None] * 3
    assert source.policy == Policy()


def test_a_bad_file_stops_start_up(path):
    path.write_text("mode: fast")
    with pytest.raises(PolicyError, match="line 1: mode is 'fast'"):
        PolicySource(path)


def test_an_edit_applies_at_the_second_look(path, log):
    source = PolicySource(path)
    assert looks(source) == [None] * 3
    before = path.stat()
    path.write_text(budget(200))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert looks(source) == [None, "ok", None]
    assert source.policy.memory.budget == 200 << 20
    assert log.messages == [
        f"vllm-admission: reloaded {path}; "
        "changed: memory.budget from 100 MiB to 200 MiB"
    ]


def test_an_old_edit_applies_at_the_first_look(path, monkeypatch):
    source = PolicySource(path)
    path.write_text(budget(200))
    later = time.time() + 3
    monkeypatch.setattr(time, "time", lambda: later)
    assert looks(source) == ["ok", None, None]


def test_looks_are_a_second_apart(path):
    source = PolicySource(path)
    path.write_text(budget(200))
    assert [source.poll(now) for now in (10, 10.1, 10.9, 11)] == [None] * 3 + ["ok"]


@pytest.mark.parametrize("written", ["", "memory:\n", budget(2), "memory: {bud"])
def test_a_half_written_file_is_never_taken(path, written):
    source = PolicySource(path)
    path.write_text(written)
    assert looks(source, 1) == [None]
    path.write_text(budget(200))
    assert looks(source, 1) == [None]
    assert source.policy.memory.budget == 100 << 20
    assert looks(source, 1) == ["ok"]
    assert source.policy.memory.budget == 200 << 20


def test_an_editor_renames_over_the_file(path):
    source = PolicySource(path)
    path.rename(path.with_suffix(".bak"))
    assert looks(source, 1) == [None]
    path.with_suffix(".new").write_text(budget(200))
    path.with_suffix(".new").rename(path)
    assert looks(source) == [None, "ok", None]
    assert source.policy.memory.budget == 200 << 20


def test_kubernetes_swaps_a_config_map(tmp_path):
    def publish(version, size):
        (tmp_path / version).mkdir()
        (tmp_path / version / "policy.yaml").write_text(budget(size))
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    publish("..first", 100)
    (tmp_path / "policy.yaml").symlink_to("..data/policy.yaml")
    source = PolicySource(tmp_path / "policy.yaml")
    publish("..second", 200)
    assert looks(source) == [None, "ok", None]
    assert source.policy.memory.budget == 200 << 20


def test_each_broken_edit_is_reported_once_and_changes_nothing(path, log):
    source = PolicySource(path)
    path.write_text(budget(-1))
    assert looks(source, 5) == [None, "error", None, None, None]
    path.unlink()
    assert looks(source, 5) == [None, "error", None, None, None]
    assert source.policy.memory.budget == 100 << 20
    bad_value, missing = log.messages
    assert "line 2: memory.budget is '-1MiB'" in bad_value
    assert "No such file" in missing

    path.write_text(budget(100))
    assert looks(source) == [None, "ok", None]


def test_keys_that_need_a_restart_keep_their_running_values(path, log):
    source = PolicySource(path)
    path.write_text("mode: observe\nscoring: {head: model, max_chunk_rows: 8}")
    assert looks(source) == [None, "ok", None]
    assert source.policy == Policy.model_validate({"scoring": {"max_chunk_rows": 8}})
    assert "100 MiB to auto, scoring.max_chunk_rows from auto to 8" in log.text
    assert "mode stays enforce; changing it to observe needs a restart" in log.text
    assert "scoring.head stays auto; changing it to model needs a restart" in log.text


def test_a_copy_follows_the_file_under_another_directory_and_clock(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    source = PolicySource(Path(path.name))
    source.poll(1e9)
    monkeypatch.chdir(path.parent.parent)
    copy = pickle.loads(pickle.dumps(source))
    path.write_text(budget(200))
    assert looks(copy) == [None, "ok", None]
    assert copy.policy.memory.budget == 200 << 20


@pytest.mark.parametrize(
    "content",
    ['mode: "\\U00110000"', "memory: {budget: 512}", "memory: {budget: 1MiB}"],
)
def test_an_edit_that_would_end_or_cripple_the_engine_is_not_taken(path, content):
    source = PolicySource(path)
    source.require_budget(2 << 20)
    path.write_text(content)
    assert looks(source) == [None, "error", None]
    assert source.policy.memory.budget == 100 << 20


def test_a_failure_of_the_loader_itself_keeps_the_policy(path, monkeypatch):
    source = PolicySource(path)
    monkeypatch.setattr("admission.policy.source.parse_policy", lambda *_: 1 / 0)
    path.write_text(budget(200))
    assert looks(source) == [None, "error", None]
    assert source.policy.memory.budget == 100 << 20


def test_a_budget_below_one_row_of_the_model_stops_start_up(path):
    source = PolicySource(path)
    source.require_budget(100 << 20)
    with pytest.raises(PolicyError, match=r"line 2: .* at least 101 MiB.* the unit"):
        source.require_budget(101 << 20)

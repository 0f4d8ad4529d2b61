"""What opens an engine."""

import copy
import logging
import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig

from admission.engine import seal
from tests.support.bare import BareEngine, config_for

CONNECTOR = KVTransferConfig(
    kv_connector="Theirs", kv_connector_module_path="theirs", kv_role="kv_both"
)


def why_open(config=None, **changes):
    settings = {"core_is_in_process": False, "is_known_program": True} | changes
    return seal.why_open(config or config_for(), SimpleNamespace(**settings))


@pytest.mark.parametrize(
    ("file", "module", "is_known"),
    [
        ("/venv/bin/vllm", None, True),
        ("/venv/bin/lm-eval", None, True),
        ("/venv/lm_eval/__main__.py", "lm_eval.__main__", True),
        ("/venv/vllm/entrypoints/cli/main.py", "vllm.entrypoints.cli.main", True),
        ("steer.py", None, False),
        ("lm_eval.py", "lm_eval", False),
        ("/venv/ipykernel_launcher.py", "ipykernel_launcher", False),
    ],
)
def test_only_listed_programs_are_known(monkeypatch, file, module, is_known):
    main = SimpleNamespace(
        __file__=file, __spec__=module and SimpleNamespace(name=module)
    )
    monkeypatch.setitem(sys.modules, "__main__", main)
    assert seal.is_known_program() == is_known


def test_an_engine_with_only_vllm_s_code_is_sealed():
    assert why_open() is None
    assert "caller's process" in why_open(core_is_in_process=True)
    assert "script" in why_open(is_known_program=False)


@pytest.mark.parametrize(
    ("section", "key", "value", "cause"),
    [
        ("parallel_config", "worker_cls", "theirs.Worker", "worker class"),
        ("parallel_config", "worker_extension_cls", "theirs.Loader", "extension"),
        ("parallel_config", "distributed_executor_backend", BareEngine, "executor"),
        ("model_config", "logits_processors", ["theirs:Processor"], "logits processor"),
        ("load_config", "load_format", "ipc_cache", "shared memory"),
        (None, "weight_transfer_config", {"backend": "nccl"}, "weight transfer"),
        (None, "kv_transfer_config", CONNECTOR, "KV connector"),
    ],
)
def test_settings_that_open_it(monkeypatch, section, key, value, cause):
    config = copy.copy(config_for())
    monkeypatch.setattr(getattr(config, section) if section else config, key, value)
    assert cause in why_open(config)


def test_a_third_party_s_plugin_opens_it_unless_it_is_hidden(monkeypatch):
    theirs = EntryPoint("steering", "steering:register", "vllm.general_plugins")
    monkeypatch.setattr(
        seal, "entry_points", lambda group: [theirs] * (group == theirs.group)
    )
    assert "steering" in why_open()
    monkeypatch.setenv("VLLM_PLUGINS", "admission")
    assert why_open() is None


def test_the_log_gives_the_first_cause_once(caplog):
    trust = BareEngine(sealed=True).scheduler.lender.trust
    with caplog.at_level(logging.INFO, "vllm.admission"):
        trust.unseal("one thing happened")
        trust.unseal("another did")
    assert "because one thing happened" in caplog.text
    assert "cache.fixed_model" in caplog.text
    assert "another did" not in caplog.text

"""What opens an engine."""

import copy
import logging
from importlib.metadata import EntryPoint

import pytest
from vllm.config import KVTransferConfig

from admission.engine import seal
from tests.support.bare import BareEngine, config_for

CONNECTOR = KVTransferConfig(
    kv_connector="Theirs", kv_connector_module_path="theirs", kv_role="kv_both"
)


def test_an_engine_with_only_vllm_s_code_is_sealed():
    assert seal.why_open(config_for(), core_is_in_process=False) is None
    assert "caller's process" in seal.why_open(config_for(), core_is_in_process=True)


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
    assert cause in seal.why_open(config, core_is_in_process=False)


def test_a_third_party_s_plugin_opens_it_unless_it_is_hidden(monkeypatch):
    theirs = EntryPoint("steering", "steering:register", "vllm.general_plugins")
    monkeypatch.setattr(
        seal, "entry_points", lambda group: [theirs] * (group == theirs.group)
    )
    assert "steering" in seal.why_open(config_for(), core_is_in_process=False)
    monkeypatch.setenv("VLLM_PLUGINS", "admission")
    assert seal.why_open(config_for(), core_is_in_process=False) is None


def test_the_log_gives_the_first_cause_once(caplog):
    lender = BareEngine(sealed=True).scheduler.lender
    with caplog.at_level(logging.INFO, "vllm.admission"):
        lender.unseal("one thing happened")
        lender.unseal("another did")
    assert "because one thing happened" in caplog.text
    assert "another did" not in caplog.text

"""No traffic ends an engine while another process leaves it 64 MiB."""

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.engine.exceptions import EngineDeadError

import admission
from admission.cost.step import Output
from tests.gpu.engines import (
    FLASHINFER,
    TWO_RANKS,
    adapter_of,
    folder_of,
    full_size,
    needs_nvcc,
)
from tests.gpu.neighbour import neighbour
from tests.gpu.traffic import CHAT, Group, nothing_outlives_a_step, send, send_mixed
from tests.support import metric, random_tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TRITON_EXPERTS = {"moe_backend": "triton"}


def assert_survives(llm, seeds, calls=40, **traffic):
    devices = llm.llm_engine.vllm_config.parallel_config.world_size
    with nothing_outlives_a_step(llm):
        # Sampled requests beside a greedy one, which FlashInfer leaves to Triton.
        send(llm, Group(300, 8, None, CHAT), Group(1, 500, 1))
        for seed in seeds:
            with neighbour(devices=devices) as take_the_rest:
                send_mixed(llm, seed, calls, take_the_rest, **traffic)
    assert metric(llm, "refusals_total") == 0
    assert metric(llm, "underestimates_total") == 0


def test_stock_does_not_survive():
    stock = full_size("8B", plugin=False)
    with stock as llm, neighbour(), pytest.raises(EngineDeadError):
        send_mixed(llm, seed=0)


@needs_nvcc
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("0.6B", {}),
        ("8B", {"enforce_eager": False}),  # torch.compile and CUDA graphs
        ("14B", {}),
        ("32B", {}),
        ("30B-A3B", TRITON_EXPERTS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_size_of_model(model, options):
    with full_size(model, env=FLASHINFER, **options) as llm:
        assert_survives(llm, seeds=range(3))


def test_hidden_states_and_labels():
    prompt = random_tokens(16_001)
    labels = {"context": prompt[:99], "continuations": [[t] for t in range(5000)]}
    with full_size("8B") as llm, nothing_outlives_a_step(llm), neighbour():
        scores = admission.prompt_scores(llm, [prompt], hidden_states=True)
        assert scores["hidden_states"].shape == (16_000, 4096)
        every_logprob = Output(llm.model_config.get_vocab_size()).result_bytes(16_000)
        assert 30 * sum(array.nbytes for array in scores.values()) < every_logprob / 2
        scores = admission.prompt_scores(llm, [labels], top_k=20, hidden_states=True)
        assert scores["hidden_states"].shape == (5000, 4096)
        for name in "refusals", "underestimates", "oom_recoveries":
            assert metric(llm, f"{name}_total") == 0


def test_images():
    with full_size("LLaVA-7B") as llm:
        assert_survives(llm, seeds=[0], images=True)


def test_two_ranks():
    with full_size("8B", **TWO_RANKS) as llm:
        assert_survives(llm, seeds=[0])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param("8B", {"quantization": "fp8"}, id="FP8"),
        pytest.param("14B-A2.7B", TRITON_EXPERTS, id="a shared expert"),
        pytest.param("Qwen3.5-9B", {"gdn_prefill_backend": "triton"}, id="Qwen3.5"),
        pytest.param("8B", {"enable_extensible_kv_cache": False}, id="utilization"),
    ],
)
def test_other_engines(model, options):
    with full_size(model, **options) as llm:
        assert_survives(llm, seeds=[0], calls=12)


def test_a_given_kv_cache_beside_experts_that_keep_a_workspace(capfd):
    options = TRITON_EXPERTS | {"kv_cache_memory_bytes": 10 << 30}
    with full_size("30B-A3B", **options) as llm:
        assert_survives(llm, seeds=[0], calls=12)
    assert "could be held" not in capfd.readouterr().out


def test_adapters():
    adapter = LoRARequest("adapter", 1, str(adapter_of("8B")))
    with full_size("8B", enable_lora=True) as llm:
        assert_survives(llm, seeds=[0], calls=12, lora_request=adapter)


def test_a_draft_model():
    draft = {
        "method": "draft_model",
        "model": str(folder_of("0.6B")),
        "num_speculative_tokens": 3,
    }
    with full_size("8B", speculative_config=draft) as llm:
        assert_survives(llm, seeds=[0], calls=12)


def test_a_full_card_with_small_steps():
    options = {
        "enable_extensible_kv_cache": False,
        "gpu_memory_utilization": 0.97,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 2048,
        "max_logprobs": 5000,
    }
    with full_size("0.6B", **options) as llm, neighbour():
        send(llm, Group(1, 8000, 1), Group(64, 2, None, CHAT))
        send(llm, Group(3, 16_000, 20))
        send(llm, Group(1, 16_000, 5000))

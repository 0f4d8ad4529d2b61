import json
import subprocess
import sys

import pytest

from admission.cli import main
from tests.support import (
    core_of,
    finish,
    guarded,
    metric,
    narrow_model,
    random_tokens,
    scoring,
    submit,
)

LLAMA = {"vocab_size": 128_256, "hidden_size": 4096}


@pytest.fixture
def plan(capsys, tmp_path):
    def run(model, *flags):
        if isinstance(model, dict | bytes):
            text = model if isinstance(model, bytes) else json.dumps(model).encode()
            (model := tmp_path / "config.json").write_bytes(text)
        capsys.readouterr()
        try:
            status = main(["plan", str(model), "--json", *map(str, flags)])
        except SystemExit as stop:
            status = stop.code
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run


def test_the_report_needs_neither_vllm_nor_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "policy.yaml").touch()
    program = f"""
import sys
from admission.cli import main
main(["plan", {str(tmp_path)!r}, "--headroom", "200 MiB"])
main(["check", {str(tmp_path / "policy.yaml")!r}])
assert not {{"vllm", "torch"}} & sys.modules.keys()
"""
    text = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "3.9 GiB for one float32 copy" in text
    assert "ends the engine" in text


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_size": 7, "vision_config": {"hidden_size": 9}, "text_config": LLAMA},
        {"thinker_config": {"text_config": LLAMA}},
        {"vocab_size": 128_256, "n_embd": 4096},
        json.dumps(LLAMA).encode("utf-8-sig"),
    ],
)
def test_configs_of_every_layout(plan, config):
    assert plan(config) == plan(LLAMA)


def test_a_prompt_may_fill_the_window_and_does_by_default(plan):
    config = LLAMA | {"max_position_embeddings": 2048, "num_attention_heads": 32}
    assert plan(config, "-tp", 8)["tokens"] == 2048
    assert plan(config, "--tokens=4096", "--max-model-len=4096")["tokens"] == 4096


def test_a_policy_is_checked_against_the_model(plan, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("memory: {budget: 512KiB}")
    assert "sampling one token takes at least" in plan(LLAMA, "--policy", policy)


def test_a_hub_name(plan):
    assert plan("openai-community/gpt2")["vocab_size"] == 50_257


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (b"{", (), "is not JSON"),
        (b"[]", (), "expected a JSON object"),
        ({"hidden_size": 8}, (), "pass --vocab-size"),
        ("./no/such/folder", (), "is no file or folder"),
        (LLAMA, ("--k", 200_000), "expected 0 to 128256"),
        (LLAMA, ("--tokens", "-5"), "is not a number"),
        (LLAMA | {"n_positions": 1024}, ("--tokens", 1025), "window of 1,024"),
        (LLAMA | {"num_attention_heads": 32}, ("-tp", 3), "the model's 32 attention"),
        (LLAMA, ("--headroom", "lots"), "is not a size"),
        (LLAMA, ("--policy", "missing.yaml"), "cannot be read"),
    ],
)
def test_bad_input_is_one_line(plan, model, flags, cause):
    (line,) = plan(model, *flags).splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("tokens", "top_k", "budget"),
    [(2049, 1, "auto"), (900, 20, "6MiB"), (900, 1000, "8MiB")],
)
def test_it_agrees_with_a_real_engine(plan, tmp_path, tokens, top_k, budget):
    model, policy = narrow_model(32_000), f"memory: {{budget: {budget}}}"
    (tmp_path / "policy.yaml").write_text(policy)
    figures = plan(
        model,
        *(
            "--device=cpu",
            "--dtype=float32",
            "--max-num-batched-tokens=1024",
            "--headroom=150MiB",
        ),
        *("--tokens", tokens, "-k", top_k, "--policy", tmp_path / "policy.yaml"),
    )
    options = {"max_logprobs": 1000, "max_num_batched_tokens": 1024}
    with guarded(model, "150MiB", policy=policy, **options) as llm:
        submit(llm, "a", random_tokens(tokens), scoring(top_k))
        llm.llm_engine.step()
        assert metric(llm, "chunk_rows_sum") == figures["chunk_rows"]
        finish(llm)
        assert core_of(llm).num_executed_steps == figures["steps"]
        for action in ("admit", "shrink", "split"):
            assert metric(llm, "decisions_total", action=action) == (
                action in figures["decisions"]
            )

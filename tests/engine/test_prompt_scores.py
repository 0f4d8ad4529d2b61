"""Scores as arrays from real engines, against transformers."""

import itertools
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from safetensors.torch import load_file, save_file
from vllm.exceptions import GenerationError
from vllm.lora.request import LoRARequest

import admission
from tests.operator.prometheus import eventually
from tests.support import (
    FLAG,
    generate,
    guarded,
    lora_folder,
    metric,
    plain,
    random_tokens,
    reference_logprobs,
    scoring,
    server,
)

ROOT = Path(__file__).parents[2]
ROUTE = "/v1/prompt_scores"
WINDOW = 256
SPLITTING = "scoring: {max_rows_per_step: 50}"
SHARED = random_tokens(70)
PROMPTS = [
    SHARED + random_tokens(30, seed=1),
    SHARED + random_tokens(9, seed=2),
    SHARED,
    [20, 21],
    [20],
    random_tokens(WINDOW, seed=3),
]
STARTS = [70, 3, 69, 1, 1, 130]
OPTIONS = {
    "start": STARTS,
    "top_k": 5,
    "given_ids": [
        [random_tokens(3, seed=row) for row in range(len(prompt) - start)]
        for prompt, start in zip(PROMPTS, STARTS, strict=True)
    ],
    "temperature": 0.7,
    "entropy": True,
}
EACH_ALONE = [
    {},
    {"start": STARTS},
    {"top_k": 20},
    {"given_ids": [7, 2047, 7]},
    {"temperature": 3.0},
    {"entropy": True},
]


def assert_right(
    scores,
    model,
    prompts,
    start=1,
    top_k=0,
    given_ids=None,
    temperature=1,
    entropy=False,
):
    assert ("entropy" in scores) == entropy
    assert ("given_logprobs" in scores) == (given_ids is not None)
    starts = np.broadcast_to(start, len(prompts))
    spans = itertools.pairwise(scores["offsets"])
    for index, (prompt, first, span) in enumerate(
        zip(prompts, starts, spans, strict=True)
    ):
        got = {name: torch.tensor(a[slice(*span)]) for name, a in scores.items()}
        ids = got["token_ids"].long()
        assert ids[:, 0].tolist() == prompt[first:]
        logits = reference_logprobs(model, prompt)[first - 1 : -1] / temperature
        rows = logits.log_softmax(-1)
        expected = {"logprobs": rows.gather(1, ids)}
        if entropy:
            expected["entropy"] = -(rows.exp() * rows).sum(-1)
        if given_ids is not None and len(rows):
            given = given_ids if isinstance(given_ids[0], int) else given_ids[index]
            given = torch.tensor(given).expand(len(rows), -1)
            expected["given_logprobs"] = rows.gather(1, given)
        for name, values in expected.items():
            torch.testing.assert_close(got[name], values, atol=1e-4, rtol=0)
        top = rows.topk(top_k).values
        torch.testing.assert_close(got["logprobs"][:, 1:], top, atol=1e-4, rtol=0)
        target = expected["logprobs"][:, :1]
        assert ((rows > target + 1e-4).sum(-1) < got["ranks"]).all()
        assert (got["ranks"] <= (rows > target - 1e-4).sum(-1)).all()


def assert_each_option_is_right(llm, model):
    for options in (*EACH_ALONE, OPTIONS):
        scores = admission.prompt_scores(llm, PROMPTS, **options, use_tqdm=False)
        assert_right(scores, model, PROMPTS, **options)


class TestOffline:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, models):
        options = {"max_model_len": WINDOW, "logprobs_mode": "raw_logits"}
        with guarded(models("llama"), policy=SPLITTING, **options) as started:
            yield started

    def test_each_option_alone_and_all_together(self, llm, models):
        assert_each_option_is_right(llm, models("llama"))

    def test_the_outputs_of_enqueued_requests_are_not_lost(self, llm):
        llm.enqueue([SHARED], plain(2))
        with pytest.raises(RuntimeError, match="wait_for_completion"):
            admission.prompt_scores(llm, PROMPTS)
        assert len(llm.wait_for_completion()) == 1

    def test_rollouts_share_their_prompt_whatever_they_ask_for(self, llm):
        prompt = random_tokens(193, seed=9)
        rollouts = [prompt + random_tokens(8, seed=seed) for seed in range(8)]
        before = metric(llm, "prompt_tokens_total", source="computed")
        admission.prompt_scores(
            llm, rollouts, 193, given_ids=[5], temperature=2, entropy=True
        )
        computed = metric(llm, "prompt_tokens_total", source="computed") - before
        assert 192 < computed <= 192 + 8 * 8

    def test_a_progress_bar_and_quick_errors(self, llm, capsys, monkeypatch):
        admission.prompt_scores(llm, PROMPTS)
        assert "5/5" in capsys.readouterr().err
        with pytest.raises(ValueError, match="temperature"):
            admission.prompt_scores(llm, PROMPTS, temperature=float("nan"))
        with pytest.raises(ValueError, match="LoRA is not enabled"):
            admission.prompt_scores(llm, PROMPTS, lora_request=LoRARequest("a", 1, "a"))
        assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {}),
        ("gemma2", {"policy": "scoring: {head: model}"}),
        ("llama", {"tensor_parallel_size": 2, "policy": SPLITTING}),
    ],
    ids=["a soft cap", "the model's own head", "two ranks"],
)
def test_other_heads(models, family, options):
    with guarded(models(family), max_model_len=WINDOW, **options) as llm:
        assert_each_option_is_right(llm, models(family))


@pytest.mark.slow
def test_a_nan_raises_for_arrays_and_comes_back_from_generate(models, tmp_path):
    for path in models("llama").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    weights = load_file(models("llama") / "model.safetensors")
    weights["model.embed_tokens.weight"][1500] = torch.nan
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    prompts = [[9], [5, 6, 7], [8, 1500, 7]]
    with guarded(tmp_path) as llm:
        with pytest.raises(GenerationError, match="NaN scores for prompt 2"):
            admission.prompt_scores(llm, prompts)
        sound, spoiled = generate(llm, prompts[1:], scoring(0))
    assert sound.prompt_logprobs[2][7].logprob < 0
    assert np.isnan(spoiled.prompt_logprobs[2][7].logprob)


def served_scores(running, prompts, **options):
    reply = running.post(ROUTE, prompts=prompts, **options)
    assert reply.is_success, reply.text
    return safetensors.numpy.load(reply.content)


def assert_settings_stay_apart(running, model):
    """The same prompts with different settings, twice, beside other traffic."""
    cases = [OPTIONS, *EACH_ALONE] * 2
    other = {"prompt": PROMPTS[:3], "max_tokens": 30, "ignore_eos": True}
    with ThreadPoolExecutor(len(EACH_ALONE) + 3) as pool:
        others = [
            pool.submit(running.post, "/v1/completions", prompt_logprobs=k, **other)
            for k in (None, 2)
        ]
        answers = pool.map(lambda case: served_scores(running, PROMPTS, **case), cases)
    assert all(reply.result().is_success for reply in others)
    for scores, case in zip(answers, cases, strict=True):
        assert_right(scores, model, PROMPTS, **case)
    eventually(lambda: running.metric("admission_scored_rows_total") > 0)
    eventually(lambda: running.metric("admission_host_bytes") == 0)


class TestServed:
    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, models):
        adapter = f"--lora-modules=tuned={lora_folder(models('llama'))}"
        flags = "--dtype=float32", "--enable-lora", adapter
        policy = "scoring: {apply_temperature: true}"
        with server(models("llama"), FLAG, *flags, policy=policy) as started:
            yield started

    def test_one_call_s_settings_never_answer_another(self, running, models):
        assert_settings_stay_apart(running, models("llama"))

    @pytest.mark.parametrize("model", [None, "tuned"])
    def test_completions_agree_on_an_adapter_and_a_temperature(self, running, model):
        options = {"model": model, "temperature": 0.5}
        reply = running.post(
            "/v1/completions", prompt=SHARED, echo=True, logprobs=0, **options
        )
        echoed = reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:70]
        scores = served_scores(running, [SHARED], **options)["logprobs"][:, 0]
        assert scores == pytest.approx(echoed, abs=1e-4)
        base = served_scores(running, [SHARED], temperature=0.5)["logprobs"][:, 0]
        assert (np.abs(scores - base).max() > 0.01) == (model is not None)

    def test_the_distillation_example_s_loss_falls(
        self, running, models, monkeypatch, capsys
    ):
        script, student = str(ROOT / "examples/distill.py"), models("llama", seed=1)
        options = f"--url={running.url}", "--learning-rate=1e-2", "--tokens=8"
        monkeypatch.setattr(sys, "argv", [script, str(student), *options])
        runpy.run_path(script, run_name="__main__")
        losses = re.findall(r"^step \d+: loss (.*)", capsys.readouterr().out, re.M)
        assert len(losses) == 20
        first, *_, last = np.array(losses, float).reshape(-1, 4).mean(axis=1)
        assert last < 0.7 * first, losses


@pytest.mark.slow
def test_two_engines_behind_two_api_servers(models):
    flags = "--dtype=float32", "--data-parallel-size=2", "--api-server-count=2"
    with server(models("llama"), FLAG, *flags) as running:
        assert_settings_stay_apart(running, models("llama"))

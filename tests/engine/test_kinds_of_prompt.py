"""Continuations, conversations, spans and hidden states from real engines."""

import base64
import io
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

import admission
from admission.engine.versions import COPIES_PARTIAL_BLOCKS
from tests.engine.test_prompt_scores import ROUTE, SPLITTING, assert_right
from tests.support import (
    FLAG,
    guarded,
    metric,
    random_tokens,
    reference_logprobs,
    server,
)
from tests.support.engines import reuse_every_token
from tests.support.models import IMAGE_TOKEN_ID

EXAMPLES = Path(__file__).parents[2] / "examples"
CONTEXT, TEXT = random_tokens(70), "the answer to all of that is "
ENDS = [[11], [12, 13, 14], [15], [11], *([token] for token in range(100, 140))]
CHAT = [
    {"role": "user", "content": "ab"},
    {"role": "assistant", "content": "cd 世界"},
] * 2
SPANS = [[1, 4], [60, 61], [65, 69]]
ITEMS = [
    {"context": CONTEXT, "continuations": ENDS},
    {"context": [20], "continuations": ENDS[:3]},
    {"context": TEXT, "continuations": ["a", "b", "Paris"]},
    {"token_ids": CONTEXT, "spans": SPANS},
    {"messages": CHAT},
]
OPTIONS = {"top_k": 3, "given_ids": [7, 8], "temperature": 0.7, "entropy": True}


def sequences_of(model):
    """The tokens of each sequence of ITEMS, and the positions to score."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    found = [(CONTEXT + end, range(70, 70 + len(end))) for end in ENDS]
    found += [([20, *end], range(1, 1 + len(end))) for end in ENDS[:3]]
    for end in "a", "b", "Paris":
        whole = tokenizer(TEXT + end, return_offsets_mapping=True)
        ends = enumerate(end for _, end in whole.offset_mapping)
        found.append((whole.input_ids, [i for i, end in ends if end > len(TEXT)]))
    found.append((CONTEXT, [i for span in SPANS for i in range(*span)]))
    ids, said = (
        tokenizer.apply_chat_template(CHAT).input_ids,
        tokenizer.encode(" cd 世界"),
    )
    firsts = [i for i in range(len(ids)) if ids[i : i + len(said)] == said]
    return [*found, (ids, [first + i for first in firsts for i in range(len(said))])]


def assert_items_are_right(scores, model, head, **options):
    offsets, sequences = scores["offsets"], sequences_of(model)
    assert len(sequences) == len(scores["sums"])
    for index, (ids, positions) in enumerate(sequences):
        rows = slice(*offsets[index : index + 2])
        assert scores["positions"][rows].tolist() == list(positions)
        assert scores["sums"][index] == pytest.approx(
            scores["logprobs"][rows, 0].sum().item()
        )
        expected = reference_logprobs(model, ids)[np.array(positions) - 1]
        torch.testing.assert_close(
            head(scores["hidden_states"][rows]), expected, atol=1e-4, rtol=0
        )
        for row, position in {
            rows.start: positions[0],
            rows.stop - 1: positions[-1],
        }.items():
            one = {
                name: np.asarray(a[row : row + 1])
                for name, a in scores.items()
                if len(a) == offsets[-1]
            }
            assert_right(
                one | {"offsets": np.array([0, 1])},
                model,
                [ids[: position + 1]],
                position,
                **options,
            )


def assert_every_kind_is_right(llm, model):
    head = runpy.run_path(EXAMPLES / "exact_kl.py")["head_of"](llm, "cpu")
    for options in {}, OPTIONS:
        scores = admission.prompt_scores(llm, ITEMS, hidden_states=True, **options)
        assert_items_are_right(scores, model, head, **options)


class TestOffline:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, models):
        with guarded(models("gemma2"), policy=SPLITTING) as started:
            reuse_every_token(started)
            yield started

    def test_every_kind_of_item(self, llm, models):
        assert_every_kind_is_right(llm, models("gemma2"))

    @pytest.mark.skipif(not COPIES_PARTIAL_BLOCKS, reason="this vLLM copies no blocks")
    def test_candidates_compute_their_context_once(self, llm):
        ends = [random_tokens(1 + seed % 4, seed) for seed in range(100)]
        before = metric(llm, "prompt_tokens_total", source="computed")
        admission.prompt_scores(
            llm, [{"context": random_tokens(800, 5), "continuations": ends}]
        )
        computed = metric(llm, "prompt_tokens_total", source="computed") - before
        assert computed <= 1.1 * (800 + sum(len(end) - 1 for end in ends))

    def test_what_the_engine_refuses_can_be_skipped(self, llm, monkeypatch):
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        monkeypatch.setattr(scheduler, "_host_bytes", 1000)
        scores = admission.prompt_scores(
            llm, [[5, 6], CONTEXT, [7, 8]], on_error="skip"
        )
        assert scores["offsets"].tolist() == [0, 1, 1, 2]
        assert list(scores["errors"]) == [1]
        assert "host memory" in scores["errors"][1]

    def test_no_rows_of_hidden_states(self, llm):
        assert admission.prompt_scores(llm, [], hidden_states=True)[
            "hidden_states"
        ].shape == (0, 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tensor_parallel_size": 2, "policy": SPLITTING}),
        ("cohere", {"policy": "scoring: {head: model}"}),
        ("granite", {}),
        ("phi", {}),
        ("delta", {}),
        ("llama", {"enable_lora": True}),
    ],
)
def test_other_heads(models, family, options):
    with guarded(models(family), max_model_len=256, **options) as llm:
        assert_every_kind_is_right(llm, models(family))


@pytest.mark.slow
def test_hidden_states_that_the_head_does_not_get_are_refused(models, monkeypatch):
    from vllm.model_executor.models.gemma2 import Gemma2ForCausalLM as Model

    original = Model.compute_logits
    monkeypatch.setattr(
        Model, "compute_logits", lambda self, rows: original(self, rows / 2)
    )
    with (
        guarded(models("gemma2")) as llm,
        pytest.raises(ValueError, match="on the way"),
    ):
        admission.prompt_scores(llm, [CONTEXT], hidden_states=True)


@pytest.mark.slow
def test_images_in_a_conversation(models, tmp_path):
    model = shutil.copytree(models("multimodal"), tmp_path / "model")
    image_token = transformers.AutoTokenizer.from_pretrained(model).decode(
        IMAGE_TOKEN_ID
    )
    processor = transformers.AutoProcessor.from_pretrained(model)
    processor.tokenizer.add_tokens([processor.image_token], special_tokens=True)
    processor.chat_template = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        f"{{{{ part.text or '{image_token}' }}}}"
        "{% endfor %}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    processor.save_pretrained(model)
    images = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue", "green")]
    messages = []
    for image in images:
        image.save(data := io.BytesIO(), "png")
        url = "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
        part = {"type": "image_url", "image_url": {"url": url}}
        messages += [
            {"role": "user", "content": [part]},
            {"role": "assistant", "content": "12"},
        ]
    messages.pop()
    ids = processor.tokenizer.encode
    ask = [*ids("user:"), *[IMAGE_TOKEN_ID] * 16, *ids("</s>")]
    turn = ask + ids("assistant:12</s>")
    tokens = torch.tensor([turn * 2 + ask])
    pixels = processor.image_processor(images, return_tensors="pt").pixel_values
    reference = transformers.AutoModelForImageTextToText.from_pretrained(model)
    rows = reference(input_ids=tokens, pixel_values=pixels).logits[0].log_softmax(-1)
    positions = [end - back for end in (len(turn), 2 * len(turn)) for back in (3, 2, 1)]
    expected = [rows[i - 1, tokens[0, i]].item() for i in positions]

    with server(model, FLAG, "--dtype=float32") as running:
        for _ in range(2):
            reply = running.post(ROUTE, prompts=[{"messages": messages}] * 2)
            assert reply.is_success, reply.text
            scores = safetensors.torch.load(reply.content)
            assert scores["positions"].tolist() == positions * 2
            assert scores["logprobs"][:, 0].tolist() == pytest.approx(
                expected * 2, abs=1e-4
            )


@pytest.mark.slow
def test_hidden_states_over_http_keep_the_model_s_type(models):
    policy, model = "scoring: {serve_hidden_states: true}", models("llama")
    with server(model, FLAG, "--dtype=bfloat16", policy=policy) as running:
        reply = running.post(ROUTE, prompts=[CONTEXT], hidden_states=True)
    scores = safetensors.torch.load(reply.content)
    weight = safetensors.torch.load_file(model / "model.safetensors")["lm_head.weight"]
    logits = scores["hidden_states"] @ weight.bfloat16().T
    rebuilt = logits.float().log_softmax(-1).gather(1, scores["token_ids"].long())
    torch.testing.assert_close(rebuilt, scores["logprobs"], atol=0.05, rtol=0)


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return float(re.search(r"^(?:KL|Mean loss): (\S+)", done.stdout, re.M)[1])


@pytest.mark.slow
def test_the_example_gives_the_exact_kl(models, tmp_path):
    model = models("gemma2")
    coarse = shutil.copytree(model, tmp_path / "coarse")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights = {name: w.to(torch.float8_e5m2).float() for name, w in weights.items()}
    safetensors.torch.save_file(weights, coarse / "model.safetensors", {"format": "pt"})
    (tmp_path / "texts").write_text(TEXT * 30 + "\n")
    ids = transformers.AutoTokenizer.from_pretrained(model).encode((TEXT * 30).strip())
    p, q = (reference_logprobs(folder, ids)[:-1] for folder in (model, coarse))
    found = run_example(
        "exact_kl.py", model, coarse, tmp_path / "texts", "--dtype=float32"
    )
    assert found == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)


@pytest.mark.slow
def test_trl_gets_a_tempered_teacher_with_either_client(models):
    """A student that is its own teacher has nothing to learn, unless it is misled."""
    model, losses = models("llama"), {}
    for tempers, flags in (True, []), (False, []), (False, ["--arrays"]):
        policy = f"scoring: {{apply_temperature: {tempers}}}"
        with server(model, FLAG, "--dtype=float32", policy=policy) as running:
            url = f"--url={running.url}"
            losses[tempers, bool(flags)] = run_example(
                "trl_distill.py", model, url, "--steps=1", *flags
            )
    assert abs(losses[True, False]) < 1e-4 and abs(losses[False, True]) < 1e-4
    assert losses[False, False] > 0.01

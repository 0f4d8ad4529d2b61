"""Which tokens are a continuation's or the assistant's. The templates are TRL's."""

import copy
import importlib.util
import re
from pathlib import Path

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

from admission.engine.frontend.front_end import front_ends
from admission.engine.frontend.scores.items import Reader

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
PIECES = [
    "the",
    " the",
    "re",
    " ",
    "  ",
    "\n",
    "1",
    "23",
    "a",
    "aaa",
    "世界",
    "🙂",
    ".",
]


def trained(kind):
    """A tokenizer of this kind, which puts a BOS before a text and an EOS after it."""
    split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\d{1,3}|\s+(?!\S)|\s+"), "isolated")
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model, trainer, pre_tokenizer = {
        "bytes": (
            models.BPE,
            trainers.BpeTrainer,
            pre_tokenizers.Sequence([split, bytes_]),
        ),
        "pieces": (
            models.BPE,
            trainers.BpeTrainer,
            pre_tokenizers.Metaspace(split=False),
        ),
        "unigram": (
            models.Unigram,
            trainers.UnigramTrainer,
            pre_tokenizers.Metaspace(),
        ),
    }[kind]
    tokenizer = Tokenizer(model())
    tokenizer.pre_tokenizer = pre_tokenizer
    texts = [a + b + c for a in PIECES for b in PIECES for c in PIECES]
    tokenizer.train_from_iterator(
        texts, trainer(vocab_size=60, special_tokens=["<s>", "</s>"])
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    wrapped.max_chars_per_token = 99
    return wrapped


@pytest.fixture
def front(ours):
    return front_ends[ours.engine.input_processor]


def read(front, item, adds=None, tools=None, **template_kwargs):
    return list(Reader(front, False, adds, template_kwargs, tools).read([item], 1))


def texts(fewest, most):
    runs = st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 1, 1, 2, 40]))
    each = runs.map(lambda run: run[0] * run[1])
    return st.lists(each, min_size=fewest, max_size=most).map("".join)


@pytest.mark.parametrize("kind", ["bytes", "pieces", "unigram"])
def test_a_continuation_has_the_tokens_of_the_whole_text(front, monkeypatch, kind):
    monkeypatch.setattr(front.renderer, "tokenizer", tokenizer := trained(kind))

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(texts(0, 3) | texts(15, 30), texts(1, 3))
    def check(context, continuation):
        (found,) = read(front, {"context": context, "continuations": [continuation]})
        whole = tokenizer(context + continuation, return_offsets_mapping=True)
        assert [*found.stem, *found.ending] == whole.input_ids[:-1]
        ends = [end for _, end in whole.offset_mapping]
        scored = [index for index, end in enumerate(ends) if end > len(context)]
        assert found.positions.tolist() == scored

    check()


def test_a_context_is_tokenised_once_and_its_last_space_is_scored(front, monkeypatch):
    tokenize, lengths = front.renderer.tokenize_prompt, []

    def counted(prompt, options):
        lengths.append(len(prompt["prompt"]))
        return tokenize(prompt, options)

    monkeypatch.setattr(front.renderer, "tokenize_prompt", counted)
    context = "The answer is " * 100
    found = read(front, {"context": context, "continuations": ["a", "b"] * 10})
    assert sum(lengths) < 2 * len(context)
    assert scored_texts(front, found[1]) == [" b"]


def test_a_text_can_do_without_special_tokens(front, monkeypatch):
    monkeypatch.setattr(front.renderer, "tokenizer", trained("bytes"))
    assert [
        read(front, "<s>a", adds)[0].stem.tolist().count(0) for adds in (None, False)
    ] == [2, 1]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def scored_texts(front, sequence):
    ids = [*sequence.stem, *sequence.ending]
    return [front.renderer.tokenizer.decode(ids[a:b]) for a, b in sequence.spans]


PLAIN = [user("Hi "), assistant("Hi"), user("你好"), assistant("你好世界"), user("Bye")]
THOUGHTS = [
    user("q"),
    assistant("A", reasoning="R"),
    user("q"),
    assistant("B", reasoning_content="S"),
]
FUNCTION = {"name": "f", "arguments": '{"city": "北京"}'}
CALLS = [
    user("q"),
    assistant(
        None, tool_calls=[{"id": "abcdefghi", "type": "function", "function": FUNCTION}]
    ),
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "sunny"},
    assistant("Sun"),
]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "d", "parameters": {}},
    }
]
CALL = '{"name": "f", "arguments": {"city": "北京"}}'
END, DEEPSEEK_END = "<|im_end|>", "<\uff5cend▁of▁sentence\uff5c>"


@pytest.fixture
def use_template(front, monkeypatch):
    """Its tags become tokens. `stops` are those that the model's config names."""

    def use(template, *stops):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            front.renderer.tokenizer.name_or_path
        )
        tags = re.findall(r"<[|\uff5c][^\s<>'\"]+>|</?\w+>|\[/?[A-Z_]+\]", template)
        tokenizer.add_tokens(sorted(set(tags)))
        tokenizer.chat_template, tokenizer.max_chars_per_token = template, 99
        monkeypatch.setattr(front.renderer, "tokenizer", tokenizer)
        monkeypatch.setattr(front, "vocab_size", len(tokenizer))
        ids = tokenizer.convert_tokens_to_ids(list(stops))
        monkeypatch.setattr(front, "generation_config", {"eos_token_id": ids})
        return tokenizer

    return use


@pytest.mark.parametrize(
    ("family", "stops", "messages", "expected"),
    [
        ("qwen2_5", [], PLAIN, ["Hi" + END, "你好世界" + END]),
        (
            "qwen2_5",
            [],
            CALLS,
            [f"<tool_call>\n{CALL}\n</tool_call>{END}", "Sun" + END],
        ),
        ("qwen3", [END], THOUGHTS, ["A" + END, "<think>\nS\n</think>\n\nB" + END]),
        ("qwen3_5_think", [END], THOUGHTS, ["A" + END, "S\n</think>\n\nB" + END]),
        ("llama3_1", ["<|eot_id|>"], PLAIN, ["Hi<|eot_id|>", "你好世界<|eot_id|>"]),
        (
            "llama3_1",
            ["<|eot_id|>", "<|eom_id|>"],
            CALLS,
            [CALL.replace("arguments", "parameters") + "<|eot_id|>", "Sun<|eot_id|>"],
        ),
        ("gemma3", [], PLAIN, ["Hi<end_of_turn>", "你好世界<end_of_turn>"]),
        ("phi3", ["<|end|>"], PLAIN[:2], ["Hi<|end|>"]),
        ("mistral_7b_v0_3", [], PLAIN, [" Hi</s>", " 你好世界</s>"]),
        (
            "mistral_7b_v0_3",
            [],
            CALLS,
            [f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}]</s>', " Sun</s>"],
        ),
        (
            "deepseek_r1_distill",
            [DEEPSEEK_END],
            PLAIN,
            ["Hi" + DEEPSEEK_END, "你好世界" + DEEPSEEK_END],
        ),
        (
            "gptoss",
            ["<|return|>", "<|call|>"],
            PLAIN[:4],
            [
                "<|channel|>final<|message|>Hi<|end|>",
                "<|channel|>final<|message|>你好世界<|return|>",
            ],
        ),
        (
            "glm4moe",
            ["<|user|>"],
            THOUGHTS,
            ["\n<think></think>\nA<|user|>", "\n<think>S</think>\nB"],
        ),
        ("qwen2_5", [END], [user(END), assistant(f"a{END}b")], [f"a{END}b{END}"]),
    ],
)
def test_the_assistant_s_turns(front, use_template, family, stops, messages, expected):
    tokenizer = use_template((TEMPLATES / f"{family}.jinja").read_text(), *stops)
    sent = copy.deepcopy(messages)
    (found,) = read(
        front, {"messages": sent}, tools=TOOLS if messages is CALLS else None
    )
    assert scored_texts(front, found) == expected
    assert sent == messages
    if messages is PLAIN:
        assert found.stem.tolist() == tokenizer.apply_chat_template(messages).input_ids


@pytest.mark.parametrize(
    "family", ["qwen3", "llama3_1", "gemma3", "deepseekv3", "phi3", "gptoss"]
)
def test_a_template_s_own_tags_give_transformers_mask(front, use_template, family):
    tokenizer = use_template((TEMPLATES / f"{family}_training.jinja").read_text())
    for messages in PLAIN, PLAIN[:4]:
        (found,) = read(front, {"messages": messages})
        whole = tokenizer.apply_chat_template(
            messages, return_assistant_tokens_mask=True
        )
        assert found.stem.tolist() == whole.input_ids
        assert found.positions.tolist() == [
            i for i, m in enumerate(whole.assistant_masks) if m
        ]


def test_template_kwargs_reach_the_template(front, use_template):
    use_template((TEMPLATES / "qwen3.jinja").read_text(), END)
    (found,) = read(front, {"messages": PLAIN[:4]}, enable_thinking=False)
    assert scored_texts(front, found) == ["Hi" + END, "你好世界" + END]


@pytest.mark.parametrize(
    ("each", "cause"),
    [
        ("{{ m.content | reverse }}", "rewrites a message"),
        ("{{ m.content }} {{ m.content }}", "repeats a message"),
        ("{{ m.content if m.role == 'user' or loop.last }}", "drops"),
        ("{{ messages | length }}: {{ m.content }}\n", "does not follow"),
    ],
)
def test_turns_that_are_not_certain_are_refused(front, use_template, each, cause):
    use_template("{% for m in messages %}" + each + "{% endfor %}")
    with pytest.raises(ValueError, match=f"cannot be found for certain.*{cause}"):
        read(front, {"messages": PLAIN})

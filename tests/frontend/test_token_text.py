import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from vllm.v1.engine.logprobs import LogprobsProcessor

from admission.engine.frontend.results.token_text import TokenText
from admission.engine.versions import IS_0_35
from tests.support.model_files import make_tokenizer

TEXT = "a é世界 🙂\nb ไทย \ufffd ab"


def byte_fallback_tokenizer():
    """Llama 2's kind: a token a byte, and "▁" for a space that decoding strips."""
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "a", "b", "▁a", "▁▁", "界", "\ufffd"]
    vocab = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def straddling_tokenizer():
    """Byte-level, with tokens that end or begin inside a character."""
    tokenizer = make_tokenizer(259).backend_tokenizer
    [(spelled, _)] = tokenizer.pre_tokenizer.pre_tokenize_str("世界")
    pieces = [spelled[:2], spelled[2:4], spelled[4:], "a" + spelled[0]]
    vocab = tokenizer.get_vocab() | {p: 259 + i for i, p in enumerate(pieces)}
    tokenizer.model = models.BPE(vocab, [tuple(piece) for piece in pieces])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def unspelled_tokenizer():
    """Byte-level, but its vocabulary does not show the bytes, like Mistral's."""
    tokenizer = straddling_tokenizer()
    tokenizer.convert_ids_to_tokens = lambda ids: [f"piece {i}" for i in ids]
    return tokenizer


def every_token_after(sequence, vocab_size):
    others = np.tile(np.arange(vocab_size), (len(sequence), 1))
    return np.column_stack([sequence, others])


@pytest.mark.parametrize(
    "make", [byte_fallback_tokenizer, straddling_tokenizer, unspelled_tokenizer]
)
def test_every_token_after_every_context_reads_as_in_vllm(make):
    tokenizer = make()
    rng = np.random.default_rng(0)
    text = np.array(tokenizer.encode(TEXT))
    # One more id than the tokenizer has, as a padded model may give: it reads "".
    # vLLM 0.35 itself fails on that one.
    vocab_size = len(tokenizer) + (not IS_0_35)
    broken = rng.choice([*text, vocab_size - 1], 100)
    interrupted = np.insert(text, np.arange(2, len(text), 3), vocab_size - 1)
    sequence = np.concatenate([text, broken, interrupted])
    ids = every_token_after(sequence, vocab_size)
    width = ids.shape[1]
    stock = LogprobsProcessor(tokenizer, None, None, None, None, None)
    expected = stock._decode_rows(ids, [])

    assert TokenText(tokenizer).texts(ids.ravel().tolist(), width) == expected
    token_text = TokenText(tokenizer)
    row_by_row = [
        token_text.texts(ids[row].tolist(), width, sequence[:row][-4:].tolist())
        for row in range(len(ids))
    ]
    assert [text for row in row_by_row for text in row] == expected
    assert "界" in "".join(expected[::width])


@pytest.mark.parametrize("make", [byte_fallback_tokenizer, straddling_tokenizer])
def test_new_text_in_known_tokens_needs_no_tokenizer(make):
    tokenizer = make()
    token_text = TokenText(tokenizer)
    token_text.learn(list(range(len(tokenizer))))
    ids = every_token_after(tokenizer.encode("渡口 🙂 ไทย"), len(tokenizer))

    tokenizer.decode = None
    texts = token_text.texts(ids.ravel().tolist(), ids.shape[1])
    assert "".join(texts[:: ids.shape[1]]).strip() == "渡口 🙂 ไทย"

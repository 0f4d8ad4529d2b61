import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from vllm.v1.engine.logprobs import LogprobsProcessor

from admission.engine.frontend.token_text import TokenText
from admission.engine.versions import IS_0_35
from admission.testbed.models import make_tokenizer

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


@pytest.mark.parametrize("make", [byte_fallback_tokenizer, straddling_tokenizer])
def test_every_token_after_every_context_reads_as_in_vllm(make):
    tokenizer = make()
    rng = np.random.default_rng(0)
    text = np.array(tokenizer.encode(TEXT))
    # One more id than the tokenizer has, as a padded model may give: it reads "".
    # vLLM 0.35 itself fails on that one.
    everything = np.arange(len(tokenizer) + (not IS_0_35))
    broken = rng.choice([*text, everything[-1]], 60)
    sequence = np.concatenate([text, broken])
    ids = np.column_stack([sequence, np.tile(everything, (len(sequence), 1))])
    stock = LogprobsProcessor(tokenizer, None, None, None, None, None)
    expected = stock._decode_rows(ids, [])

    token_text = TokenText(tokenizer)
    assert token_text.rows(ids).ravel().tolist() == expected
    row_by_row = [
        token_text.rows(ids[row : row + 1], sequence[:row][-4:].tolist())
        for row in range(len(ids))
    ]
    assert np.concatenate(row_by_row).ravel().tolist() == expected
    assert "界" in "".join(expected[:: ids.shape[1]])

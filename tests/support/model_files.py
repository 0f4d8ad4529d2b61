"""Seeded random models with a tokenizer, written without a download."""

import itertools
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
SPECIAL_TOKEN_IDS = {f"{name}_id": i for i, name in enumerate(SPECIAL_TOKENS)}
SPACE = "\u0120"  # how byte-level BPE spells a space
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)


def make_tokenizer(vocab_size: int) -> transformers.PreTrainedTokenizerFast:
    """Byte-level BPE: three special tokens, 256 bytes, then ever longer words."""
    tokens = [*SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    if vocab_size < len(tokens):
        raise ValueError(f"vocab_size is {vocab_size}; the least is {len(tokens)}")
    letters = string.ascii_lowercase
    words = (
        "".join(characters)
        for length in itertools.count(1)
        for characters in itertools.product(SPACE + letters, *[letters] * length)
    )
    merged = list(itertools.islice(words, vocab_size - len(tokens)))
    vocab = {token: i for i, token in enumerate(tokens + merged)}
    tokenizer = Tokenizer(models.BPE(vocab, [(w[:-1], w[-1]) for w in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **SPECIAL_TOKENS
    )


def write_model(
    folder: Path,
    config: transformers.PreTrainedConfig,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
    auto_class: Any = transformers.AutoModelForCausalLM,
) -> Path:
    """Write random weights for `config` and a tokenizer for its whole vocabulary."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # left at zero, a dropped bias would not show
                parameter.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer(config.get_text_config().vocab_size).save_pretrained(folder)
    return folder


def write_wide_llama(
    folder: Path,
    vocab_size: int = 128_256,
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
    **overrides: Any,
) -> Path:
    """Write a two-layer Llama whose logits dwarf everything else that it allocates."""
    shape = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16384,
        "initializer_range": 0.1,  # at the default, the logits are nearly flat
    }
    config = transformers.LlamaConfig(
        vocab_size=vocab_size, **SPECIAL_TOKEN_IDS, **shape | overrides
    )
    return write_model(folder, config, dtype, seed)

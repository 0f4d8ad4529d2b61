"""The numbers in a model's config.json that a plan depends on."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from admission.cli.console import CommandError, first_line

MAX_CONFIG_BYTES = 16 << 20
_TEXT_SECTIONS = (
    "thinker_config",
    "text_config",
    "llm_config",
    "language_config",
    "decoder",
)
_SPELLINGS = {
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "hidden_size": ("hidden_size", "n_embd", "d_model", "dim"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "max_model_len": (
        "model_max_length",
        "max_position_embeddings",
        "n_positions",
        "max_seq_len",
        "seq_length",
    ),
}


def read_config(model: str) -> dict[str, Any]:
    """`model` is a folder, a config file or a name on the Hugging Face Hub."""
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            path /= "config.json"
        elif not path.exists():
            path = _download(model)
        if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
            raise CommandError(f"{path}: expected a config file of at most 16 MiB")
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path}: is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise CommandError(f"{path}: expected a JSON object")
    return config


def size_in(config: dict[str, Any], name: str) -> int:
    if (size := find_size(config, name)) is None:
        flag = name.replace("_", "-")
        raise CommandError(f"the model's config gives no {name}; pass --{flag}")
    return size


def find_size(config: dict[str, Any], name: str) -> int | None:
    """The text model's value, where the config nests one inside a larger model."""
    for section in _text_sections(config):
        for key in _SPELLINGS[name]:
            if type(value := section.get(key)) is int and value > 0:
                return value
    return None


def _text_sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name in _TEXT_SECTIONS:
        if isinstance(section := config.get(name), dict):
            yield from _text_sections(section)
    yield config


def _download(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:
        cause = first_line(error)
        raise CommandError(
            f"{model!r} is no file or folder, and the Hub did not give it: {cause}"
        ) from None

"""Small random models of several families, written once and kept under build/."""

import functools
import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

CACHE = Path(__file__).parents[2] / "build" / "test-models"

IMAGE_TOKEN_ID = 2047
SMALL = {
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
}
# Name: transformers' model type, and what sets the family apart.
FAMILIES = {
    "llama": ("llama", {}),
    "padded": ("llama", {"vocab_size": 2003}),
    "qwen": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 32,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "granite": ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.25}),
    "phi": ("phi", {"num_key_value_heads": 4}),
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
    "moe": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    # Its convolution layers keep a Mamba state.
    "hybrid": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "conv_dim": 64, "block_dim": 64},
    ),
    # Qwen3.5. Its recurrent layers make two KV cache groups.
    "delta": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "num_hidden_layers": 3,
            "head_dim": 32,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "multimodal": (
        "llava",
        {
            "image_token_index": IMAGE_TOKEN_ID,
            "image_seq_length": 16,
            "vision_config": {
                "model_type": "clip_vision_model",
                "hidden_size": 32,
                "intermediate_size": 64,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "image_size": 32,
                "patch_size": 8,
            },
        },
    ),
    "pooling": ("bert", {}),
}
AUTO_CLASSES = {"multimodal": "AutoModelForImageTextToText", "pooling": "AutoModel"}


def _finish_llava(folder, config):
    """Add the image processor, and name the weights as published checkpoints do."""
    path = folder / "model.safetensors"
    weights = {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight.clone()
        for name, weight in load_file(path).items()
    }
    save_file(weights, path, metadata={"format": "pt"})
    write_llava_processor(folder, config)


def write_llava_processor(folder, config):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    size = config.vision_config.image_size
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": size}, crop_size=size),
        tokenizer,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy="default",
        image_token=tokenizer.convert_ids_to_tokens(IMAGE_TOKEN_ID),
        num_additional_image_tokens=1,
    ).save_pretrained(folder)


def cached(name, recipe, write):
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]
    folder = CACHE / f"{name}-{digest}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            write(draft := Path(scratch) / name)
            with suppress(OSError):  # another test run wrote it first
                draft.rename(folder)
    return folder


def model_folder(name, dtype=None, seed=0, **overrides):
    """The folder of "wide" or of one of FAMILIES; `overrides` go to its config.

    The wide model is bfloat16 by default and the others are float32.
    """
    import transformers

    from tests.support import model_files

    dtype = getattr(torch, dtype or ("bfloat16" if name == "wide" else "float32"))
    recipe = (Path(model_files.__file__).read_text(), dtype, seed, overrides)
    if name == "wide":
        return cached(
            name,
            recipe,
            lambda to: model_files.write_wide_llama(
                to, dtype=dtype, seed=seed, **overrides
            ),
        )
    model_type, traits = FAMILIES[name]
    settings = SMALL | model_files.SPECIAL_TOKEN_IDS
    if name == "multimodal":
        settings = {"text_config": settings | {"model_type": "llama"}}
    settings = settings | traits | overrides

    def write(folder):
        config = transformers.AutoConfig.for_model(model_type, **settings)
        auto_class = getattr(
            transformers, AUTO_CLASSES.get(name, "AutoModelForCausalLM")
        )
        model_files.write_model(folder, config, dtype, seed, auto_class)
        if name == "multimodal":
            _finish_llava(folder, config)

    return cached(name, (recipe, model_type, settings), write)


@functools.cache
def narrow_model(vocab_size, dtype="float32"):
    """A large vocabulary on a small body, for tests of memory that need no speed."""
    return model_folder(
        "wide", dtype, vocab_size=vocab_size, hidden_size=64, intermediate_size=128
    )


@functools.cache
def fat_model():
    """Its forward pass takes about 50 KiB a token, which is more than the sampler."""
    return model_folder(
        "wide", "float32", vocab_size=32_000, hidden_size=64, intermediate_size=4096
    )


def lora_folder(model, seed=0, rank=8):
    """A random LoRA adapter on the query projections of a Llama-like model."""

    def write(folder):
        generator = torch.Generator().manual_seed(seed)
        adapter = {}
        for name, weight in load_file(model / "model.safetensors").items():
            if name.endswith("q_proj.weight"):
                rows, columns = weight.shape
                stem = f"base_model.model.{name.removesuffix('.weight')}"
                for half, shape in ("A", (rank, columns)), ("B", (rows, rank)):
                    values = 0.2 * torch.randn(shape, generator=generator)
                    adapter[f"{stem}.lora_{half}.weight"] = values
        folder.mkdir()
        save_file(adapter, folder / "adapter_model.safetensors")
        config = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))

    return cached("lora", (model.name, seed, rank), write)

"""Engines of full size with no weights, which size their own KV cache."""

import gc
import json
import os
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file

from tests import phantom
from tests.support import engine
from tests.support.models import IMAGE_TOKEN_ID, cached, write_llava_processor


def _qwen3(hidden, intermediate, layers, heads, **traits):
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": False,
    } | traits


MODELS = {
    "0.6B": _qwen3(1024, 3072, 28, 16, tie_word_embeddings=True),
    "8B": _qwen3(4096, 12_288, 36, 32),
    "14B": _qwen3(5120, 17_408, 40, 40),
    "32B": _qwen3(5120, 25_600, 64, 64),
    "30B-A3B": _qwen3(2048, 6144, 48, 32, num_key_value_heads=4)
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    # Its shared expert runs on a stream of its own.
    "14B-A2.7B": {"architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe"},
    "Qwen3.5-9B": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
    },
    "LLaVA-7B": {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_token_index": IMAGE_TOKEN_ID,
        "text_config": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_key_value_heads": 8,
            "max_position_embeddings": 16_384,
        },
    },
}
OPTIONS = {"load_format": "dummy", "max_model_len": 16_384}
TWO_RANKS = {"tensor_parallel_size": 2, "disable_custom_all_reduce": phantom.IS_ON}
# FlashInfer takes minutes to build its sampler, so most engines do without.
ENV = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # to send functions to the workers
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
FLASHINFER = {"VLLM_USE_FLASHINFER_SAMPLER": "1"}
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def folder_of(name):
    config = MODELS[name] | {"dtype": "bfloat16", "eos_token_id": 2}

    def write(folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        if "text_config" in config:
            from transformers import AutoConfig

            from tests.support.model_files import make_tokenizer

            make_tokenizer(32_000).save_pretrained(folder)
            write_llava_processor(folder, AutoConfig.from_pretrained(folder))

    return cached(name, config, write)


def adapter_of(name, rank=16):
    config = MODELS[name]

    def write(folder):
        folder.mkdir()
        stem = "base_model.model.model.layers.0.self_attn.q_proj"
        outputs = config["num_attention_heads"] * config["head_dim"]
        shapes = {"A": (rank, config["hidden_size"]), "B": (outputs, rank)}
        weights = {f"{stem}.lora_{x}.weight": torch.zeros(shapes[x]) for x in shapes}
        save_file(weights, folder / "adapter_model.safetensors")
        settings = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(settings))

    return cached("adapter", (config, rank), write)


@contextmanager
def full_size(name, plugin=True, env=None, **options):
    """In a process of its own, so that no engine finds what another has left."""
    if options.get("tensor_parallel_size", 1) > torch.cuda.device_count():
        pytest.skip("needs more GPUs")
    gc.collect()
    torch.cuda.empty_cache()  # of what earlier tests had on the card in this process
    defaults = OPTIONS | {
        "enforce_eager": True,
        "skip_tokenizer_init": "text_config" not in MODELS[name],
        "scheduler_cls": "admission.Scheduler" if plugin else None,
    }
    env = ENV | (env or {})
    with engine(folder_of(name), env=env, **defaults | options) as llm:
        yield llm


def free_mib(device=0):
    import pynvml

    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1"
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(int(visible.split(",")[device]))
    return pynvml.nvmlDeviceGetMemoryInfo(card).free >> 20

"""The exact KL from a model to its quantised copy, over the whole vocabulary.

    python examples/exact_kl.py MODEL COPY texts.txt

Both send hidden states, and the logits are rebuilt here a few rows at a time. So
memory does not grow with the file, which has a text on each line. The two must have
the same tokenizer, and heads that are not quantised, as is usual.
"""

import argparse
import itertools
import json
from collections.abc import Callable

import torch
from safetensors import safe_open
from transformers.utils import cached_file
from vllm import LLM

import admission

TEXTS_A_CALL, ROWS_AT_ONCE = 32, 256


def weight_of(model: str, suffix: str) -> torch.Tensor | None:
    """Reads that one tensor, and not the rest of the model."""
    index = "model.safetensors.index.json"
    files = {"model.safetensors"}
    if path := cached_file(model, index, _raise_exceptions_for_missing_entries=False):
        with open(path) as file:
            files = set(json.load(file)["weight_map"].values())
    for name in files:
        with safe_open(cached_file(model, name), "pt") as tensors:
            if keys := [key for key in tensors.keys() if key.endswith(suffix)]:  # noqa: SIM118
                return tensors.get_tensor(keys[0])
    return None


def head_of(llm: LLM, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function from hidden states to logprobs."""
    model, config = llm.model_config.model, llm.model_config.hf_text_config
    weight, bias = weight_of(model, "lm_head.weight"), weight_of(model, "lm_head.bias")
    if weight is None:  # it is tied to the embeddings
        weight = weight_of(model, "embed_tokens.weight")
    weight = weight.to(device, torch.float32)
    bias = None if bias is None else bias.to(weight)
    cap = getattr(config, "final_logit_softcapping", None)  # Gemma
    # Cohere multiplies, and Granite divides.
    scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)

    def logprobs(hidden: torch.Tensor) -> torch.Tensor:
        logits = torch.nn.functional.linear(hidden.to(weight), weight, bias)
        if cap:
            logits = cap * torch.tanh(logits / cap)
        return (scale * logits).log_softmax(-1)

    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=2, help="the model, then its copy")
    parser.add_argument("texts", type=argparse.FileType(encoding="utf-8-sig"))
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()

    options = {"scheduler_cls": "admission.Scheduler", "gpu_memory_utilization": 0.4}
    llms = [LLM(model, dtype=args.dtype, **options) for model in args.models]
    heads = [
        head_of(llm, "cuda" if torch.cuda.is_available() else "cpu") for llm in llms
    ]
    lines, total, tokens = filter(None, map(str.strip, args.texts)), 0.0, 0
    while texts := list(itertools.islice(lines, TEXTS_A_CALL)):
        states = [
            admission.prompt_scores(llm, texts, hidden_states=True, use_tqdm=False)[
                "hidden_states"
            ].split(ROWS_AT_ONCE)
            for llm in llms
        ]
        for original, copy in zip(*states, strict=True):
            p, q = heads[0](original), heads[1](copy)
            total += (p.exp() * (p - q)).sum().item()
            tokens += len(p)
    print(f"KL: {total / tokens:.6f} nats a token, over {tokens} tokens")


if __name__ == "__main__":
    main()

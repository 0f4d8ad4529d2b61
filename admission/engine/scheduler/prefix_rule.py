"""The kinds of model in which a row is known to depend on its prefix alone."""

from collections.abc import Iterable, Iterator
from typing import Any

from vllm.config import ModelConfig

# By the names of vLLM's KV cache managers. The last only serves a drafter.
KNOWN_CACHES = {
    "FullAttentionManager",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
    "MambaManager",
    "DFlashSlidingWindowManager",
}
# Not "dynamic", whose frequencies may follow the longest prompt in the batch.
KNOWN_ROPES = {
    *("default", "linear", "ntk", "llama3", "mllama4", "longrope", "proportional"),
    *("yarn", "deepseek_yarn", "deepseek_llama_scaling"),
    *("mrope", "bailing_mrope", "bailing_mrope_yarn"),
}


def why_unknown(model: ModelConfig, cache_managers: Iterable[type]) -> str | None:
    """None if the model is of a known kind."""
    if model.is_encoder_decoder:
        return "it has an encoder"
    if caches := {manager.__name__ for manager in cache_managers} - KNOWN_CACHES:
        return f"we do not know its kind of attention ({min(caches)})"
    ropes = _rope_types(getattr(model.hf_text_config, "rope_parameters", None))
    if unknown := set(ropes) - KNOWN_ROPES:
        return f"its RoPE ({min(unknown)}) may depend on other prompts"
    return None


def _rope_types(parameters: Any) -> Iterator[str]:
    """A model may have other parameters for each type of layer."""
    if isinstance(parameters, dict):
        yield str(parameters.get("rope_type", "default"))
        for value in parameters.values():
            yield from _rope_types(value)

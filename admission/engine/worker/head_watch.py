"""Tells, in microseconds, whether `compute_logits` still runs only vLLM's own code."""

from typing import Any

import torch
from torch.nn.modules import module as torch_module

# Every method that vLLM goes through between `compute_logits` and the matmul.
_MODEL_METHODS = ("compute_logits",)
_PROCESSOR_METHODS = (
    "__call__",
    "_call_impl",
    "forward",
    "_get_logits",
    "_apply_head",
    "_gather_logits",
)
# What the tiled scorer relies on. The weight, bias, scale and cap it reads afresh.
_PROCESSOR_SETTINGS = ("logits_as_input", "org_vocab_size", "head_dtype")
_LM_HEAD_SETTINGS = ("quant_method", "shard_indices", "tp_size")


class HeadWatch:
    def __init__(self, runner: Any, processor: Any, lm_head: Any) -> None:
        # A model may pass the call on to a part of itself, such as its language model.
        links = _links(runner.model, processor, lm_head)
        methods = [
            (owner, name)
            for owners, names in (
                ({parent for parent, _ in links}, _MODEL_METHODS),
                ([processor], _PROCESSOR_METHODS),
                ([lm_head.quant_method], ("apply",)),
            )
            for owner in owners
            for name in names
            if hasattr(owner, name)
        ]
        # Other code may do nothing today, and something once a flag of its own is set.
        self._is_stock = all(_is_stock(getattr(*method)) for method in methods)
        places = [
            (runner, "model"),
            *links,
            *methods,
            *((processor, name) for name in _PROCESSOR_SETTINGS),
            *((lm_head, name) for name in _LM_HEAD_SETTINGS),
            (torch.nn.functional, "linear"),
        ]
        self._expected = [(owner, name, getattr(owner, name)) for owner, name in places]
        self._hooks = [
            torch_module._global_forward_pre_hooks,
            torch_module._global_forward_hooks,
            *(module._forward_pre_hooks for module in (processor, lm_head)),
            *(module._forward_hooks for module in (processor, lm_head)),
        ]

    def is_unchanged(self) -> bool:
        if not self._is_stock or any(self._hooks):
            return False
        # Not `is`: a method is bound anew each time that it is read.
        return all(
            getattr(owner, name, None) == was for owner, name, was in self._expected
        )


def _links(model: torch.nn.Module, *ends: Any) -> list[tuple[torch.nn.Module, str]]:
    """Each module on any way from `model` to the `ends`, with the next one's name."""
    links = []
    for path, module in model.named_modules(remove_duplicate=False):
        while path and module in ends:
            path, _, name = path.rpartition(".")
            links.append((model.get_submodule(path), name))
    return list(dict.fromkeys(links))


def _is_stock(method: Any) -> bool:
    # By its globals, since a wrapper may have copied the name of what it wraps.
    module = getattr(method, "__globals__", {}).get("__name__", "")
    return module.startswith(("vllm.", "torch.nn."))

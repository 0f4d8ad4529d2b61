"""Checks the arguments of `score`, and puts them in the form that a `Query` has."""

import math

import torch
from torch import Tensor

from admission.scoring.query import COLDEST, HOTTEST

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_tensors(hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    _check_tensor("hidden", hidden, (2,), hidden)
    _check_tensor("weight", weight, (2,), hidden)
    _check_tensor("targets", targets, (1,), hidden)
    if weight.numel() == 0 or weight.shape[1] != hidden.shape[1]:
        raise ValueError(
            f"weight must be [vocabulary, {hidden.shape[1]}] and not empty, "
            f"not {list(weight.shape)}"
        )
    if len(targets) != len(hidden):
        raise ValueError(f"there are {len(targets)} targets for {len(hidden)} rows")
    if hidden.dtype != weight.dtype or hidden.dtype not in _FLOATS:
        raise TypeError(
            "hidden and weight must both be bfloat16, float16 or float32, "
            f"not {hidden.dtype} and {weight.dtype}"
        )
    _check_ids("targets", targets)


def top_k_within(top_k: int, vocab_size: int) -> int:
    if type(top_k) is not int or not -1 <= top_k <= vocab_size:
        raise ValueError(
            f"top_k must be an integer from 0 to the vocabulary size ({vocab_size}), "
            f"or -1 for all of it, not {top_k!r}"
        )
    return vocab_size if top_k == -1 else top_k


def given_ids_for_rows(given_ids: Tensor | None, targets: Tensor) -> Tensor | None:
    if given_ids is None:
        return None
    _check_tensor("given_ids", given_ids, (1, 2), targets)
    _check_ids("given_ids", given_ids)
    if given_ids.dim() == 2 and len(given_ids) != len(targets):
        raise ValueError(f"given_ids has {len(given_ids)} rows, not {len(targets)}")
    return given_ids.long().contiguous().expand(len(targets), -1)


def temperatures_for_rows(
    temperature: float | Tensor, targets: Tensor
) -> Tensor | None:
    if isinstance(temperature, Tensor):
        if temperature.shape not in ((), targets.shape):
            raise ValueError(
                f"temperature must be one number or [{len(targets)}], "
                f"not {list(temperature.shape)}"
            )
        if not ((temperature > 0) & temperature.isfinite()).all():
            raise ValueError("every temperature must be finite and above 0")
        temperatures = temperature.to(targets.device, torch.float32)
        return temperatures.expand(len(targets)).contiguous()
    if not isinstance(temperature, int | float):
        raise TypeError(
            f"temperature must be a number or a tensor, not {temperature!r}"
        )
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be finite and above 0, not {temperature}")
    if temperature == 1:
        return None
    temperature = min(max(temperature, COLDEST), HOTTEST)
    return targets.new_full(targets.shape, temperature, dtype=torch.float32)


def checked_entropy(entropy: bool) -> bool:
    if not isinstance(entropy, bool):
        raise TypeError(f"entropy must be True or False, not {entropy!r}")
    return entropy


def _check_tensor(
    name: str, tensor: Tensor, dimensions: tuple[int, ...], beside: Tensor
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() not in dimensions:
        wanted = " or ".join(map(str, dimensions))
        raise ValueError(
            f"{name} must be {wanted}-dimensional, not {list(tensor.shape)}"
        )
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, hidden on {beside.device}")


def _check_ids(name: str, ids: Tensor) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {ids.dtype}")

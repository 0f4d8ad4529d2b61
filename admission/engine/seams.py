"""Wrapping vLLM's functions, and checking that the ones we rely on are there."""

import inspect
import pkgutil
from collections.abc import Iterable

import vllm

from admission.engine.patches import wrap as wrap


def missing(seams: Iterable[str]) -> list[str]:
    """Those of these "module:Class.attribute" names that vLLM does not have."""
    return [seam for seam in seams if not _exists(seam)]


def require(seams: Iterable[str]) -> None:
    if absent := missing(seams):
        raise RuntimeError(
            f"vllm-admission relies on "
            f"{', '.join(absent)}, which vLLM {vllm.__version__} does not have"
        )


def _exists(seam: str) -> bool:
    owner_name, dot, attribute = seam.rpartition(".")
    if not dot or ":" in attribute:
        owner_name, _, attribute = seam.rpartition(":")
    try:
        owner = pkgutil.resolve_name(owner_name)
    except (ImportError, AttributeError):
        return False
    # An instance's attributes show only as names in a constructor's code.
    constructors = (
        inspect.unwrap(cls.__init__) for cls in getattr(owner, "__mro__", ())
    )
    return (
        hasattr(owner, attribute)
        or any(
            inspect.isfunction(init) and attribute in init.__code__.co_names
            for init in constructors
        )
        or attribute in getattr(owner, "__annotations__", ())
    )

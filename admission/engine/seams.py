"""Wrapping vLLM's functions."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function.

    It is called with the original first, then the original's arguments.
    """
    original = getattr(owner, name)

    def install(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install

"""One side of a comparison: stock vLLM or the plugin, in a process of its own.

So none of the plugin's patches reaches stock, and neither side's death ends the other.
"""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from admission.cli.console import CommandError, first_line

# In a side's own process.
_stack = ExitStack()
_llm: Any = None


class SideError(CommandError):
    """The engine died, or a call to it failed."""


class Side:
    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool

    def run[T](self, work: Callable[..., T], *args: Any) -> T:
        """`work(llm, *args)`, in the side's process."""
        try:
            return self._pool.submit(_run, work, *args).result()
        except BrokenProcessPool as error:
            raise SideError("its process was killed") from error


@contextmanager
def side(
    start: Callable[[], AbstractContextManager[Any]], method: str = "spawn"
) -> Iterator[Side]:
    """`start()` yields an `LLM`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        running = Side(pool)
        try:
            running.run(_start, start)
            yield running
        finally:
            with suppress(SideError):
                running.run(_stop)


def _run[T](work: Callable[..., T], *args: Any) -> T:
    try:
        return work(_llm, *args)
    except Exception as error:  # vLLM's own do not all survive pickling
        traceback.print_exc()
        raise SideError(first_line(error)) from None


def _start(_: None, start: Callable[[], AbstractContextManager[Any]]) -> None:
    global _llm
    _llm = _stack.enter_context(start())


def _stop(_: Any) -> None:
    _stack.close()

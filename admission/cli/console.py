"""What a command shows: progress, a table or an error, and not vLLM's log."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

Say = Callable[[str], None]


class CommandError(Exception):
    """A command cannot go on. The message is one line that names the cause."""


@contextmanager
def progress(command: str) -> Iterator[Say]:
    """Yield a function that prints to stderr, while all else goes to a file."""
    started, output, errors = time.monotonic(), os.dup(1), os.dup(2)
    log, path = tempfile.mkstemp(prefix=f"admission-{command}-", suffix=".log")

    def say(text: str) -> None:
        os.write(errors, f"[{time.monotonic() - started:3.0f} s] {text}\n".encode())

    say(f"vLLM logs to {path}")
    for descriptor in (1, 2):  # and not sys.stdout, so that vLLM's processes follow
        os.dup2(log, descriptor)
    try:
        yield say
    except Exception as error:
        raise CommandError(f"{first_line(error)} (see {path})") from error
    finally:
        sys.stdout.flush()
        os.dup2(output, 1)
        os.dup2(errors, 2)


def first_line(error: Exception) -> str:
    kind = "" if isinstance(error, CommandError) else f"{type(error).__name__}: "
    return kind + str(error).strip().partition("\n")[0]


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str | None]], caption: str = ""
) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, caption=caption)
    for row in rows:
        table.add_row(*row)
    Console(width=88, markup=False, highlight=False).print(table)

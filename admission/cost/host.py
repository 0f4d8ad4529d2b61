"""Host memory that logprobs take, from their shape alone.

The constants are peaks measured by `python -m benchmarks.rendering --memory`,
rounded up.
"""

from typing import NamedTuple

from admission.cost.scoring import result_bytes


class _Cost(NamedTuple):
    row_bytes: int
    entry_bytes: int


# A dict a row and a `Logprob` an entry, beside the engine's arrays.
_OBJECTS = _Cost(row_bytes=220, entry_bytes=200)
# The arrays and the response's text, which `echo` makes hold each entry twice.
_WRITTEN = _Cost(row_bytes=250, entry_bytes=160)
# The objects, pydantic's models of them, their dump and two copies of the text.
_DUMPED = _Cost(row_bytes=1300, entry_bytes=1300)


def host_bytes(rows: int, top_k: int, http: bool, *, dumped: bool = False) -> int:
    """The front end's peak for `rows` positions, each with `top_k` more tokens.

    Over HTTP the plugin writes prompt rows straight from the engine's arrays.
    `dumped` is for the rows that go through vLLM's response models instead:
    generated ones, and the prompt's in a stream.
    """
    cost = _OBJECTS if not http else _DUMPED if dumped else _WRITTEN
    return rows * (cost.row_bytes + (top_k + 1) * cost.entry_bytes)


def engine_host_bytes(rows: int, top_k: int) -> int:
    """The least that any front end needs: the engine's arrays, and its own copy."""
    return 2 * result_bytes(rows, top_k)

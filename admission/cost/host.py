"""Host memory that logprobs take, from their shape and the form that they are in.

The constants are peaks measured by `python -m benchmarks.rendering --memory`,
rounded up. An entry is one token's score in one row.
"""

from typing import NamedTuple

from admission.cost.scoring import result_bytes


class Form(NamedTuple):
    row_bytes: int
    entry_bytes: int

    def size(self, rows: int, entries_a_row: int) -> int:
        return rows * (self.row_bytes + entries_a_row * self.entry_bytes)


# A dict a row and a `Logprob` an entry, beside the engine's arrays.
OBJECTS = Form(row_bytes=220, entry_bytes=200)
# `flat_logprobs`: columns of ids and logprobs, and then a list of texts too.
FLAT = Form(row_bytes=24, entry_bytes=12)
FLAT_DECODED = Form(row_bytes=24, entry_bytes=24)
# The arrays and the response's text, which `echo` makes hold each entry twice.
WRITTEN = Form(row_bytes=250, entry_bytes=160)
# Generated rows: their arrays, and their text unless a stream has sent it.
SAMPLED_WRITTEN = Form(row_bytes=400, entry_bytes=160)
SAMPLED_STREAMED = Form(row_bytes=400, entry_bytes=12)
# The objects, pydantic's models of them, their dump and two copies of the text.
DUMPED = Form(row_bytes=1300, entry_bytes=1300)
# `prompt_logprob_token_ids`: the ids and their scores, and over HTTP their base64.
GIVEN = Form(row_bytes=0, entry_bytes=12)
GIVEN_ENCODED = Form(row_bytes=0, entry_bytes=32)


def host_bytes(rows: int, top_k: int, http: bool, *, dumped: bool = False) -> int:
    """The front end's peak for a prompt's logprobs, asked for in the usual way."""
    form = OBJECTS if not http else DUMPED if dumped else WRITTEN
    return form.size(rows, top_k + 1)


def engine_host_bytes(rows: int, top_k: int) -> int:
    """The least that any front end needs: the engine's arrays, and its own copy."""
    return 2 * result_bytes(rows, top_k)

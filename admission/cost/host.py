"""Host memory that logprobs take, from their shape and the form that they are in.

An entry is one token's score in one row. The constants are the peaks that
`python -m benchmarks.rendering --memory` measures, plus about a fifth: room for
the allocator's rounding, and for tokens with longer texts than English has.
"""

import functools
import sys
from dataclasses import dataclass

from admission.cost.step import Output


@dataclass(frozen=True)
class Form:
    row_bytes: int
    entry_bytes: int
    # More for each entry, but only while a prompt's rows are put in this form.
    passing_entry_bytes: int = 0

    def size(self, rows: int, entries_a_row: int) -> int:
        return rows * (self.row_bytes + entries_a_row * self.entry_bytes)


class _Objects(Form):
    def size(self, rows: int, entries_a_row: int) -> int:
        # Python shares the integers up to 256. A higher rank is one more object.
        ranks_bytes = 32 * max(entries_a_row - 256, 0)
        row_bytes = _dict_bytes(entries_a_row) + ranks_bytes
        return super().size(rows, entries_a_row) + rows * row_bytes


@functools.lru_cache
def _dict_bytes(entries: int) -> int:
    """A dict doubles as it grows, so its size is no straight line."""
    return sys.getsizeof(dict.fromkeys(range(entries)))


# Results in Python.

# A dict a row and a `Logprob` an entry, made from the engine's arrays.
OBJECTS = _Objects(row_bytes=56, entry_bytes=132, passing_entry_bytes=9)
# `flat_logprobs`: columns of ids and logprobs, and then a list of texts too.
FLAT = Form(row_bytes=24, entry_bytes=9, passing_entry_bytes=9)
FLAT_DECODED = Form(row_bytes=24, entry_bytes=19, passing_entry_bytes=18)
# The same for generated rows, whose columns are copied as they grow.
SAMPLED_FLAT = Form(row_bytes=64, entry_bytes=13)
SAMPLED_FLAT_DECODED = Form(row_bytes=84, entry_bytes=22)
# `prompt_logprob_token_ids`: the ids as an array, their scores, and a copy to send.
GIVEN = Form(row_bytes=12, entry_bytes=9, passing_entry_bytes=5)

# A prompt's rows over HTTP: their arrays and their JSON.

# The `prompt_logprobs` field.
PROMPT_JSON = Form(row_bytes=80, entry_bytes=110)
# With `echo`, a completion has each entry in its `logprobs` field as well.
ECHO_JSON = Form(row_bytes=125, entry_bytes=144)
# A stream has only the `logprobs` field, and sends one prompt at a time.
ECHO_EVENT = Form(row_bytes=180, entry_bytes=9, passing_entry_bytes=36)
# The ids as the request's JSON gave them, and the scores' base64.
GIVEN_JSON = Form(row_bytes=220, entry_bytes=70)

# Generated rows over HTTP.

# Kept as bytes while the request runs. A stream needs no more.
PACKED = Form(row_bytes=450, entry_bytes=10)
# Joined into arrays at the end, which then make way for one of the next three.
STACKED = Form(row_bytes=450, entry_bytes=18)
COMPLETION_JSON = Form(row_bytes=140, entry_bytes=44)
CHAT_JSON = Form(row_bytes=140, entry_bytes=100)
TOKENS_JSON = Form(row_bytes=200, entry_bytes=92)

# Rows that the plugin does not write: vLLM's objects, pydantic's models of them,
# their dump, and two copies of the text. One emoji makes that four bytes a character.
PROMPT_DUMPED = Form(row_bytes=1000, entry_bytes=1100)
SAMPLED_DUMPED = Form(row_bytes=2800, entry_bytes=1850)
# A stream from /v1/responses ends with events that hold all its rows again.
RESPONSE_EVENTS = Form(row_bytes=2800, entry_bytes=2150)


def host_bytes(rows: int, top_k: int, http: bool) -> int:
    """The front end's peak for a prompt's logprobs, asked for as lm-eval does."""
    return (ECHO_JSON if http else OBJECTS).size(rows, top_k + 1)


def engine_host_bytes(rows: int, output: Output) -> int:
    """The least that any front end needs: the engine's arrays, and its own copy."""
    return 2 * output.result_bytes(rows)


def sequences_bytes(count: int, tokens: int, requests: int, sent_tokens: int) -> int:
    """What `prompt_scores` keeps for its sequences, beside their rows.

    Each has its JSON and an array. A request in flight has vLLM's objects and a list.
    """
    return 700 * count + 20 * tokens + 8000 * requests + 44 * sent_tokens

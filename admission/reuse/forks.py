"""Where a hybrid model's prompt should stop and save its state for other prompts.

A recurrent state exists only where a cut ends. So a prompt must know its forks
before it runs, from the prompts that have arrived and not yet started.
"""

from bisect import bisect_left, insort
from collections import Counter

import numpy as np

from admission.reuse.run import Prompt

# The steps that a prompt's first forks cost are shared with other prompts' forks.
SHARED_FORKS = 2
_KEY_BYTES = 8


class Arrivals:
    """In sorted order, so that prompts which share a prefix are neighbours."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, prompt: Prompt, last_position: int) -> bytes:
        """For a prompt that could resume there at the latest. Returns its entry."""
        entry = _head(prompt) + prompt.keys[: last_position + 1].astype("<i8").tobytes()
        insort(self._keys, entry)
        return entry

    def remove(self, entry: bytes) -> None:
        del self._keys[bisect_left(self._keys, entry)]

    def partings(self, prompt: Prompt, own_entry: bytes, after: int) -> Counter[int]:
        """How many others would resume from this prompt at each later position."""
        keys, head = self._keys, _head(prompt)
        whole = head + prompt.keys.astype("<i8").tobytes()
        tokens = np.frombuffer(whole, "<i8", offset=len(head))

        def sharing(position: int) -> tuple[int, int]:
            prefix = whole[: len(head) + _KEY_BYTES * (position + 1)]
            return bisect_left(keys, prefix), bisect_left(keys, prefix + b"\xff" * 8)

        def last_shared(entry: bytes) -> int:
            theirs = np.frombuffer(entry, "<i8", offset=len(head))[: len(tokens)]
            differs = np.flatnonzero(theirs != tokens[: len(theirs)])
            return (int(differs[0]) if len(differs) else len(theirs)) - 1

        partings: Counter[int] = Counter()
        first, end = sharing(after + 1) if after < prompt.end_row else (0, 0)
        while first < end:
            # Those that share least are at either end of the range.
            position = min(last_shared(keys[first]), last_shared(keys[end - 1]))
            partings[position] = end - first
            first, end = sharing(position + 1) if position < prompt.end_row else (0, 0)
            partings[position] -= end - first
        partings[last_shared(own_entry)] -= 1
        return +partings


def worthwhile_forks(
    partings: Counter[int], start: int, wait_cost: float, step_cost: float
) -> list[int]:
    """A fork is taken once those that lack it would recompute what its step costs.

    And only if it saves each of them more than `wait_cost`, or none would wait for it.
    """
    forks: list[int] = []
    wasted_tokens = 0
    for position in sorted(partings):
        gap = position - (forks or [start])[-1]
        wasted_tokens += partings[position] * gap
        pays = len(forks) < SHARED_FORKS or wasted_tokens > step_cost
        if pays and gap > wait_cost:
            forks.append(position)
            wasted_tokens = 0
    return forks


def _head(prompt: Prompt) -> bytes:
    return hash(prompt.scope).to_bytes(8, "little", signed=True)

"""Which of a text's tokens are its continuation's."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import takewhile
from operator import eq, itemgetter
from typing import NamedTuple

# A continuation is tokenised with the last three times this many tokens of its context.
# If the middle third is as the context has it, no earlier token has changed.
_THIRD = 8


class Encoding(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # each token's characters

    def before(self, character: int) -> int:
        """How many tokens cover nothing from there on."""
        return bisect_right(self.offsets, character, key=itemgetter(1))

    def covering(self, start: int, end: int) -> tuple[int, int]:
        return self.before(start), bisect_left(self.offsets, end, key=itemgetter(0))


# Gives a text's tokens, with or without the special ones that begin a prompt.
Encode = Callable[[str, bool | None], Encoding]


class Context:
    """Tokenised once. Each continuation gets the tokens that the whole text would."""

    def __init__(self, encode: Encode, text: str, adds_special: bool | None) -> None:
        self._encode, self._text, self._adds = encode, text, adds_special
        self.ids, offsets = whole = encode(text, adds_special)
        self._cut = offsets[-3 * _THIRD][0] if len(offsets) > 6 * _THIRD else 0
        self._seam = offsets[-_THIRD][0] if self._cut else 0
        self._kept = whole.before(self._seam)

    def followed_by(self, continuation: str) -> tuple[int, list[int], int]:
        """How many of its tokens stay, those that follow, and the first to score."""
        kept, cut, text = self._kept, self._cut, self._text
        if cut:
            tail = self._encode(text[cut:] + continuation, False)
            seam = tail.before(self._seam - cut)
            is_alike = tail.ids[:seam][-_THIRD:] == self.ids[kept - _THIRD : kept]
            if is_alike and tail.offsets[seam][0] == self._seam - cut:
                return kept, tail.ids[seam:], kept - seam + tail.before(len(text) - cut)
        whole = self._encode(text + continuation, self._adds)
        first = whole.before(len(text))
        kept = sum(takewhile(bool, map(eq, whole.ids[:first], self.ids)))
        return kept, whole.ids[kept:], first

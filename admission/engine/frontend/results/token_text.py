"""The text that vLLM gives each logprob entry, with each token decoded only once.

A *partial* token ends inside a UTF-8 character. vLLM gives it the empty text,
unless it completes a character that the tokens before it began: then it gets
that character. vLLM finds out by decoding again for each entry. Here it is
worked out from the tokens' bytes, wherever the tokenizer spells them.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.logprobs import LogprobsProcessor

# vLLM completes a character from this many tokens before it.
CONTEXT_TOKENS = 4
_REPAIRS_KEPT = 2**16

_REPLACEMENT = "\ufffd"
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# The two ways in which vocabularies spell bytes: GPT-2's and SentencePiece's.
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class TokenText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._texts: dict[int, str] = {}
        # Tokens that are partial or have no text. Any other ends on a character
        # boundary, so neither it nor anything before it changes a later text.
        self._open: set[int] = set()
        # Each partial token is in one of these two.
        self._bytes: dict[int, bytes] = {}
        self._unspelled: set[int] = set()
        # Only a token made of continuation bytes alone can complete a character.
        self._continuations: dict[int, bytes] = {}
        stock = LogprobsProcessor(tokenizer, None, None, None, None, None)
        self._ask_vllm = functools.lru_cache(_REPAIRS_KEPT)(
            lambda token, context: stock._correct_decoded_token(token, list(context))
        )

    def unseen(self, token_ids: Iterable[int]) -> list[int]:
        """The distinct ids among these that have yet to be decoded."""
        return list(set(token_ids).difference(self._texts))

    def learn(self, unseen: list[int]) -> None:
        texts = convert_ids_list_to_tokens(self._tokenizer, unseen)
        for token, text in zip(unseen, texts, strict=True):
            if text.endswith(_REPLACEMENT):
                self._learn_partial(token)
                text = ""
            if not text:
                self._open.add(token)
            self._texts[token] = text

    def texts(
        self, token_ids: list[int], width: int, before: Sequence[int] = ()
    ) -> list[str]:
        """The texts of rows of `width` ids, whose first ids go on from `before`."""
        sequence = [*before, *token_ids[::width]]
        try:
            texts = list(map(self._texts.__getitem__, token_ids))
        except KeyError:
            self.learn(self.unseen(token_ids))
            texts = list(map(self._texts.__getitem__, token_ids))
        if before and (unseen := self.unseen(before)):
            self.learn(unseen)
        if self._open.isdisjoint(sequence):
            return texts

        for place in range(max(len(before), 1), len(sequence)):
            if sequence[place - 1] in self._open:
                start = (place - len(before)) * width
                context = sequence[max(place - CONTEXT_TOKENS, 0) : place]
                self._complete(texts, start, token_ids[start : start + width], context)
        return texts

    def _complete(
        self, texts: list[str], start: int, row: list[int], context: list[int]
    ) -> None:
        """Fill in the characters that a row's tokens complete, from `texts[start]`."""
        begun = self._begun_character(context)
        if begun is None or not self._unspelled.isdisjoint(row):
            for place, token in enumerate(row, start):
                if token in self._bytes or token in self._unspelled:
                    texts[place] = self._ask_vllm(token, tuple(context))
        elif begun:
            for place, rest in enumerate(map(self._continuations.get, row), start):
                if rest:
                    text = (begun + rest).decode("utf-8", "replace")
                    if text[-1] != _REPLACEMENT:
                        texts[place] = text

    def _begun_character(self, context: list[int]) -> bytes | None:
        """The bytes since the token that began an unfinished character.

        Empty if there is no such character, and None if the bytes are not known.
        """
        begun = b""
        for token in reversed(context):
            if token not in self._open:
                break
            if token not in self._bytes:
                return None
            begun = self._bytes[token] + begun
            if token not in self._continuations:
                unfinished = begun.decode("utf-8", "replace").endswith(_REPLACEMENT)
                return begun if unfinished else b""
        return b""

    def _learn_partial(self, token: int) -> None:
        [piece] = self._tokenizer.convert_ids_to_tokens([token])
        spelled = _spelled_bytes(piece) if isinstance(piece, str) else b""
        if spelled.decode("utf-8", "replace") != self._tokenizer.decode([token]):
            self._unspelled.add(token)
            return
        self._bytes[token] = spelled
        if not spelled.strip(_CONTINUATION_BYTES):
            self._continuations[token] = spelled


def _spelled_bytes(piece: str) -> bytes:
    """The bytes that a piece of the vocabulary stands for, if it is of a known kind."""
    if found := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(found[1])
    if _BYTE_OF_LETTER.keys() >= set(piece):
        return bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
    return piece.encode()

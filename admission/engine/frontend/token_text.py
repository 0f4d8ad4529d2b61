"""The text that vLLM gives each logprob entry, with each token decoded only once."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.logprobs import LogprobsProcessor

SEAMS = (
    "vllm.tokenizers.detokenizer_utils:convert_ids_list_to_tokens",
    "vllm.v1.engine.logprobs:LogprobsProcessor._correct_decoded_token",
)

# vLLM completes a partial UTF-8 character from this many tokens before it.
CONTEXT_TOKENS = 4
_REPAIRS_KEPT = 2**16

_UNSEEN, _WHOLE, _EMPTY, _PARTIAL = range(4)


class TokenText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._texts = np.empty(0, dtype=object)
        self._kinds = np.empty(0, dtype=np.int8)
        self.forget_repairs()

    def forget_repairs(self) -> None:
        tokenizer, remember = self._tokenizer, functools.lru_cache(_REPAIRS_KEPT)
        decode = remember(lambda ids: tokenizer.decode(list(ids)))
        remembering = SimpleNamespace(decode=lambda ids: decode(tuple(ids)))
        repairer = LogprobsProcessor(remembering, None, None, None, None, None)
        self._repair = remember(
            lambda token, context: repairer._correct_decoded_token(token, list(context))
        )

    def unseen(self, token_ids: np.ndarray) -> np.ndarray:
        """The distinct ids among these that have yet to be decoded."""
        missing = int(token_ids.max(initial=0)) + 1 - len(self._kinds)
        if missing > 0:
            self._texts = np.append(self._texts, np.empty(missing, dtype=object))
            self._kinds = np.append(self._kinds, np.full(missing, _UNSEEN, np.int8))
        return np.unique(token_ids[self._kinds[token_ids] == _UNSEEN])

    def learn(self, unseen: np.ndarray) -> None:
        texts = convert_ids_list_to_tokens(self._tokenizer, unseen.tolist())
        for token, text in zip(unseen.tolist(), texts, strict=True):
            self._texts[token] = text
            self._kinds[token] = (
                _PARTIAL if text.endswith("\ufffd") else _WHOLE if text else _EMPTY
            )

    def rows(self, token_ids: np.ndarray, before: Sequence[int] = ()) -> np.ndarray:
        """Texts for `[rows, width]` ids, whose first column goes on from `before`."""
        self.learn(self.unseen(token_ids))
        texts = self._texts[token_ids]
        partial = self._kinds[token_ids] == _PARTIAL
        if not partial.any():
            return texts

        texts[partial] = ""
        sequence = np.append(np.array(before, np.int64), token_ids[:, 0])
        self.learn(self.unseen(sequence))
        # A whole token ends on a character boundary, so neither it nor anything
        # before it can complete a later piece. That settles most pieces as "",
        # and leaves the rest a short context that tends to come up again.
        whole = self._kinds[sequence] == _WHOLE
        last_whole = np.maximum.accumulate(np.where(whole, np.arange(len(whole)), -1))
        open_from = np.append(0, last_whole + 1)[len(before) : -1]
        positions = np.arange(len(before), len(sequence))
        for row in np.flatnonzero(partial.any(axis=1) & (open_from < positions)):
            start = max(open_from[row], positions[row] - CONTEXT_TOKENS)
            context = tuple(sequence[start : positions[row]].tolist())
            texts[row, partial[row]] = [
                self._repair(token, context)
                for token in token_ids[row, partial[row]].tolist()
            ]
        return texts

"""vLLM's logprobs processor, without the work that it repeats for every entry."""

import dataclasses
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from vllm.logprobs import Logprob
from vllm.v1.engine.logprobs import LogprobsProcessor

from admission.engine.frontend import writer
from admission.engine.frontend.body import Body, PromptStandIn
from admission.engine.frontend.rows import Rows
from admission.engine.frontend.token_text import CONTEXT_TOKENS, TokenText

SEAMS = (
    "vllm.v1.engine.logprobs:LogprobsProcessor._decode_rows",
    "vllm.v1.engine.logprobs:LogprobsProcessor._get_sampled_context_ids",
    "vllm.v1.engine.logprobs:LogprobsProcessor._update_prompt_logprobs",
)

_FIELDS = [field.name for field in dataclasses.fields(LogprobsProcessor)]
# Bounds the temporary lists, whatever the prompt's length.
_SLICE_ENTRIES = 2**16


class BulkLogprobs(LogprobsProcessor):
    """With a `body`, prompt rows stay as arrays until the response is written."""

    def __init__(
        self,
        stock: LogprobsProcessor,
        token_text: TokenText | None,
        body: Body | None,
        prompt_token_ids: list[int] | None,
    ) -> None:
        super().__init__(*(getattr(stock, name) for name in _FIELDS))
        self._token_text = None if stock.tokenizer is None else token_text
        self._body = body
        self._prompt_token_ids = prompt_token_ids or []

    def _decode_rows(self, token_ids: np.ndarray, logprobs_source: Any) -> list[str]:
        assert self._token_text is not None
        before = self._get_sampled_context_ids(logprobs_source, CONTEXT_TOKENS)
        return self._token_text.rows(token_ids, before).ravel().tolist()

    def _update_prompt_logprobs(self, prompt_logprobs_tensors: Any) -> None:
        positions: Any = self.prompt_logprobs  # type: ignore[has-type]
        ids, logprobs, ranks = (t.numpy() for t in prompt_logprobs_tensors[:3])
        # Flat results, or a prompt that comes in pieces.
        if not isinstance(positions, list) or any(positions) or ids.size == 0:
            super()._update_prompt_logprobs(prompt_logprobs_tensors)
            return

        rows = Rows(ids, logprobs, ranks, self._token_text)
        if self.num_prompt_logprobs != -1:
            rows = rows.narrowed(self.num_prompt_logprobs + 1)
        if (
            self._body is not None
            and positions
            and ids[:, 0].tolist() == self._prompt_token_ids[len(positions) :]
            and writer.can_write(rows)
        ):
            self.prompt_logprobs = [PromptStandIn(self._body, rows, len(positions))]
            return
        with _collector_paused():
            for part in rows.slices(_SLICE_ENTRIES):
                positions += part.dicts(Logprob, part.logprobs.ravel().tolist())


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The new objects hold no cycles, yet each few hundred would start a search."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

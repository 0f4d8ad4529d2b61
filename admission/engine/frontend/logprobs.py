"""vLLM's logprobs processor, without the work that it repeats for every entry."""

import dataclasses
from typing import Any

import numpy as np
from vllm.v1.engine.logprobs import LogprobsProcessor

from admission.engine.frontend import spelling
from admission.engine.frontend.body import Body, PromptStandIn
from admission.engine.frontend.rows import Rows
from admission.engine.frontend.sampled import Generation
from admission.engine.frontend.token_text import CONTEXT_TOKENS, TokenText

SEAMS = (
    "vllm.v1.engine.logprobs:LogprobsProcessor._append_rows",
    "vllm.v1.engine.logprobs:LogprobsProcessor._decode_rows",
    "vllm.v1.engine.logprobs:LogprobsProcessor._get_sampled_context_ids",
)

_FIELDS = [field.name for field in dataclasses.fields(LogprobsProcessor)]
# For fewer entries, vLLM's loop is quicker than setting up numpy's.
_BULK_ENTRIES = 64


class BulkLogprobs(LogprobsProcessor):
    """With a `body`, rows stay as arrays until the response is written."""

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
        sampled_text = self._token_text if stock.detokenize_sample_logprobs else None
        self._generation = None if body is None else Generation(body, sampled_text)

    def _append_rows(
        self,
        container: Any,
        num_logprobs: int,
        token_ids: np.ndarray,
        logprobs: np.ndarray,
        ranks: np.ndarray,
        detokenize: bool,
    ) -> None:
        if num_logprobs != -1:
            token_ids = token_ids[:, : num_logprobs + 1]
            logprobs = logprobs[:, : num_logprobs + 1]
        # Not a list means `flat_logprobs`, which has no objects to save.
        if isinstance(container, list) and token_ids.size:
            if self._generation is not None and container is self.logprobs:
                container += self._generation.pack(token_ids, logprobs, ranks)
                return
            token_text = self._token_text if detokenize else None
            rows = Rows(token_ids, logprobs, ranks, token_text)
            if self._body is not None and self._is_whole_prompt(container, rows):
                container[:] = [PromptStandIn(self._body, rows, len(container))]
                return
            if token_ids.size >= _BULK_ENTRIES:
                rows.before = tuple(self._context(container))
                container += rows.objects()
                return
        super()._append_rows(
            container, num_logprobs, token_ids, logprobs, ranks, detokenize
        )

    def _decode_rows(self, token_ids: np.ndarray, logprobs_source: Any) -> list[str]:
        assert self._token_text is not None
        ids, width = token_ids.ravel().tolist(), token_ids.shape[1]
        return self._token_text.texts(ids, width, self._context(logprobs_source))

    def _context(self, container: Any) -> list[int]:
        return self._get_sampled_context_ids(container, CONTEXT_TOKENS)

    def _is_whole_prompt(self, unscored: list[Any], rows: Rows) -> bool:
        """Whether `rows` are all the rest of the prompt, and can be written."""
        return (
            len(unscored) > 0
            and not any(unscored)
            and rows.token_ids[:, 0].tolist() == self._prompt_token_ids[len(unscored) :]
            and spelling.can_write(rows)
        )

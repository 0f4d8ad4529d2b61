"""vLLM's logprobs processor, without the work that it repeats for every entry."""

import dataclasses
from typing import Any

import numpy as np
from vllm.logprobs import Logprob
from vllm.v1.engine.logprobs import LogprobsProcessor

from admission.engine.frontend.results.completion_json import Entry
from admission.engine.frontend.results.generated_rows import Generation
from admission.engine.frontend.results.logprob_arrays import SLICE_ENTRIES, Rows
from admission.engine.frontend.results.stand_ins import PromptStandIn, StandIns
from admission.engine.frontend.results.token_text import CONTEXT_TOKENS, TokenText

# Whether vLLM's `Logprob` has just the fields that the plugin fills in.
KNOWN_ENTRIES = Entry.__struct_fields__ == tuple(
    field.name for field in dataclasses.fields(Logprob)
)

_FIELDS = [field.name for field in dataclasses.fields(LogprobsProcessor)]
# For fewer entries, vLLM's loop is quicker than setting up numpy's.
_BULK_ENTRIES = 64


class BulkLogprobs(LogprobsProcessor):
    """With `stand_ins`, rows stay as arrays until the response is written."""

    def __init__(
        self,
        stock: LogprobsProcessor,
        token_text: TokenText | None,
        stand_ins: StandIns | None,
        prompt_token_ids: list[int] | None,
    ) -> None:
        super().__init__(*(getattr(stock, name) for name in _FIELDS))
        self._token_text = None if stock.tokenizer is None else token_text
        self._stand_ins = stand_ins
        self._prompt_token_ids = prompt_token_ids or []
        sampled_text = self._token_text if stock.detokenize_sample_logprobs else None
        self._generation = None
        if stand_ins and stand_ins.for_generated:
            self._generation = Generation(stand_ins, sampled_text)

    def _append_rows(
        self,
        container: Any,
        num_logprobs: int,
        token_ids: np.ndarray,
        logprobs: np.ndarray,
        ranks: np.ndarray,
        detokenize: bool,
    ) -> None:
        # `flat_logprobs` are arrays already, and vLLM can write sampled ones itself.
        flat, sampled = not isinstance(container, list), container is self.logprobs
        if token_ids.size and not (flat and sampled):
            if num_logprobs != -1:
                token_ids = token_ids[:, : num_logprobs + 1]
                logprobs = logprobs[:, : num_logprobs + 1]
            if sampled and self._generation is not None:
                container += self._generation.pack(token_ids, logprobs, ranks)
                return
            token_text = self._token_text if detokenize else None
            rows = Rows(token_ids, logprobs, ranks, token_text)
            if self._stand_ins is not None and self._is_whole_prompt(container, rows):
                stand_in = PromptStandIn(self._stand_ins, rows, len(container), flat)
                self.prompt_logprobs = [stand_in]
                return
            if not flat and token_ids.size >= _BULK_ENTRIES:
                rows.before = tuple(self._context(container))
                container += rows.objects()
                return
        super()._append_rows(
            container, num_logprobs, token_ids, logprobs, ranks, detokenize
        )

    def _decode_rows(self, token_ids: np.ndarray, logprobs_source: Any) -> list[str]:
        assert self._token_text is not None
        before, texts = self._context(logprobs_source), []
        count, width = token_ids.shape
        step = max(SLICE_ENTRIES // width, 1)
        for start in range(0, count, step):
            ids = token_ids[start : start + step].ravel().tolist()
            texts += self._token_text.texts(ids, width, before)
            before = (before + ids[::width])[-CONTEXT_TOKENS:]
        return texts

    def _context(self, container: Any) -> list[int]:
        return self._get_sampled_context_ids(container, CONTEXT_TOKENS)

    def _is_whole_prompt(self, unscored: Any, rows: Rows) -> bool:
        """Whether `rows` are all the rest of the prompt."""
        return (
            len(unscored) > 0
            and not any(unscored)
            and rows.token_ids[:, 0].tolist() == self._prompt_token_ids[len(unscored) :]
        )

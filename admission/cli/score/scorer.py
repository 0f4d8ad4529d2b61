"""A batch of a file's rows, scored into a table."""

import argparse
import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa

from admission.cli.score.backends import Engine, Server
from admission.cli.score.source import Batch

_PASSED_ON = "top_k entropy temperature add_special_tokens chat_template_kwargs"
# A prompt's place in its call means nothing to the file's owner.
_PLACE = re.compile(r"^(vllm-admission: )?prompt \d+ (of prompts )?| for prompt \d+")


class BatchScorer:
    def __init__(self, backend: Engine | Server, args: argparse.Namespace) -> None:
        self._backend, self._args = backend, args
        self.options = {name: vars(args)[name] for name in _PASSED_ON.split()}
        # The lists that a sequence gets, each with its array and its columns there.
        self._lists: dict[str, tuple[str, Any]] = {}
        if args.rows or args.top_k or args.entropy:
            for name in "positions", "ranks", *["entropy"] * args.entropy:
                self._lists[name] = name, ...
            for name in "token_ids", "logprobs":
                self._lists[name] = name, 0
                if args.top_k:
                    self._lists[f"top_{name}"] = name, slice(1, None)

    async def call(self, prompts: list[Any]) -> dict[str, Any]:
        return await self._backend.score(prompts, on_error="skip", **self.options)

    async def table(self, batch: Batch) -> pa.Table:
        """A row for each sequence."""
        table = await self._score(batch.prompts, 0)
        rows = table["line"]
        table = table.set_column(0, "line", pa.array(batch.lines).take(rows))
        for own_name in batch.others.column_names:
            name = own_name
            while name in table.column_names:
                name = f"input_{name}"
            table = table.append_column(name, batch.others[own_name].take(rows))
        return table

    async def _score(self, prompts: list[Any], first: int) -> pa.Table:
        """Its column `line` counts these rows, from `first`."""
        windows = [await self._windows(prompt) for prompt in prompts]
        rows = np.repeat(np.arange(len(prompts)), list(map(len, windows)))
        begins, items = zip(*itertools.chain(*windows), strict=True)
        try:
            scores = await self.call(list(items))
        except ValueError as error:  # too much for one call
            if half := len(prompts) // 2:
                halves = (prompts[:half], first), (prompts[half:], first + half)
                return pa.concat_tables([await self._score(*each) for each in halves])
            if isinstance(prompts[0], Exception):
                raise
            return await self._score([error], first)
        return self._table(scores, prompts, rows, begins, first)

    def _table(
        self, scores: Any, prompts: list[Any], rows: Any, begins: Any, first: int
    ) -> pa.Table:
        item, offsets = scores["prompt_index"], scores["offsets"]
        begin = np.array(begins, np.int32)[item]
        scores["positions"] = scores["positions"] + begin.repeat(np.diff(offsets))
        (kept,) = np.nonzero(begin == 0)  # a text's later windows join its first
        offsets, rows = offsets[[*kept, -1]], rows[item[kept]]
        errors = np.full(len(kept), None)
        for sequence, cause in scores["errors"].items():
            place = np.searchsorted(kept, sequence, "right") - 1
            if isinstance(prompts[rows[place]], Exception):
                cause = str(prompts[rows[place]])
            errors[place] = _PLACE.sub("", cause)
        is_bad = errors.astype(bool)
        is_whole = np.array([type(p) is not dict or "messages" in p for p in prompts])
        number = np.arange(len(rows)) - np.searchsorted(rows, rows)
        columns = {
            "line": first + rows,
            "continuation": pa.array(number, mask=is_whole[rows]),
            "sum": pa.array(np.add.reduceat(scores["sums"], kept), mask=is_bad),
            "num_tokens": pa.array(np.diff(offsets), mask=is_bad),
            "error": pa.array(errors, pa.string()),
        }
        for name, (array, part) in self._lists.items():
            values = scores[array][:, part]
            flat = pa.array(values.ravel())
            if values.ndim > 1:
                flat = pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
            columns[name] = pa.ListArray.from_arrays(offsets, flat)
        return pa.table(columns)

    async def _windows(self, prompt: Any) -> list[tuple[int, Any]]:
        """Each item to send for a row, with the token at which it begins."""
        if isinstance(prompt, Exception):
            return [(0, None)]  # which is skipped, and so keeps its place
        window, args = self._backend.window, self._args
        may_split = args.too_long == "window" and isinstance(prompt, str)
        # A token has at least a byte, but for the few that the tokenizer adds.
        if not may_split or len(prompt.encode()) + 8 < window:
            return [(0, prompt)]
        ids = await self._backend.tokenize(prompt, args.add_special_tokens is not False)
        stride, windows = window // 2, []
        for begin in range(0, max(len(ids) - (window - stride), 1), stride):
            part = ids[begin : begin + window]
            span = [window - stride if begin else 1, len(part)]
            windows.append((begin, {"token_ids": part, "spans": [span]}))
        return windows

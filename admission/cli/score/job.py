"""Scoring a file's batches, a few at a time so that the engine always has work."""

import argparse
import asyncio
import hashlib
import re
import time
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from admission.cli.console import CommandError, Say
from admission.cli.score.backends import Engine, Server
from admission.cli.score.folder import Folder
from admission.cli.score.source import Batch, open_source

BATCHES_IN_FLIGHT = 3
_OPTIONS = (
    "top_k",
    "entropy",
    "temperature",
    "add_special_tokens",
    "chat_template_kwargs",
)
# A prompt's place in its call means nothing to the file's owner.
_PLACE = re.compile(r"^(vllm-admission: )?prompt \d+ (of prompts )?| for prompt \d+")


async def score_file(args: argparse.Namespace, say: Say) -> str:
    if not args.file.is_file():
        raise CommandError(f"{args.file} is not a file")
    backend = (
        Server(args.url)
        if args.url
        else Engine(args.model, args.engine_flags, args.top_k)
    )
    with closing(backend), args.file.open("rb") as file:
        scorer, source = Scorer(backend, args), open_source(args.file)
        job = {name: vars(args)[name] for name in (*_OPTIONS, "rows", "too_long")}
        job |= {"file": hashlib.file_digest(file, "sha256").hexdigest()}
        folder = Folder(args.out, job | backend.identity)
        backend.start()
        # A bad option fails here, and is not blamed on every row.
        await scorer.call([])
        batches, reading = enumerate(source), asyncio.Lock()
        done, failed, said_at = 0, 0, 0.0

        async def work() -> None:
            nonlocal done, failed, said_at
            while True:
                async with reading:
                    index, batch = await asyncio.to_thread(next, batches, (0, None))
                if batch is None:
                    return
                if not folder.shard(index).exists():
                    await asyncio.to_thread(
                        folder.write, index, await scorer.table(batch)
                    )
                errors = pq.ParquetFile(folder.shard(index)).read(["error"])[0]
                done, failed = (
                    done + len(batch.lines),
                    failed + len(errors) - errors.null_count,
                )
                if time.monotonic() > said_at + 2 or done == source.num_rows:
                    say(f"{done:,} of {source.num_rows:,} rows")
                    said_at = time.monotonic()

        say(f"Scoring {source.num_rows:,} rows")
        await asyncio.gather(*(work() for _ in range(BATCHES_IN_FLIGHT)))
    return f"{done:,} rows are in {args.out}, with {failed:,} errors"


class Scorer:
    def __init__(self, backend: Engine | Server, args: argparse.Namespace) -> None:
        self._backend, self._args = backend, args
        # The lists that a sequence gets, each with its array and its columns there.
        self._lists: dict[str, tuple[str, Any]] = {}
        if args.rows or args.top_k or args.entropy:
            self._lists = {
                name: (name, ...)
                for name in ("positions", "ranks", *["entropy"] * args.entropy)
            }
            for name in "token_ids", "logprobs":
                self._lists[name] = name, 0
                self._lists |= (
                    {f"top_{name}": (name, slice(1, None))} if args.top_k else {}
                )

    async def call(self, prompts: list[Any]) -> dict[str, Any]:
        options = {name: vars(self._args)[name] for name in _OPTIONS}
        return await self._backend.score(prompts, on_error="skip", **options)

    async def table(self, batch: Batch) -> pa.Table:
        """A row for each sequence."""
        table = await self._score(batch.prompts, 0)
        rows = table["line"]
        table = table.set_column(0, "line", pa.array(batch.lines).take(rows))
        for name, column in zip(
            batch.others.column_names, batch.others.columns, strict=True
        ):
            while name in table.column_names:
                name = f"input_{name}"
            table = table.append_column(name, column.take(rows))
        return table

    async def _score(self, prompts: list[Any], first: int) -> pa.Table:
        windows = [await self._windows(prompt) for prompt in prompts]
        rows = np.repeat(np.arange(len(prompts)), list(map(len, windows)))
        begins, items = zip(
            *(window for each in windows for window in each), strict=True
        )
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
        # A token has at least a byte, but for the few that the tokenizer adds.
        if (
            args.too_long == "skip"
            or not isinstance(prompt, str)
            or len(prompt.encode()) + 8 < window
        ):
            return [(0, prompt)]
        ids = await self._backend.tokenize(prompt, args.add_special_tokens is not False)
        stride, windows = window // 2, []
        for begin in range(0, max(len(ids) - (window - stride), 1), stride):
            part = ids[begin : begin + window]
            span = [window - stride if begin else 1, len(part)]
            windows.append((begin, {"token_ids": part, "spans": [span]}))
        return windows

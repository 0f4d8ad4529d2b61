"""The file to score, in batches that are the same each time that it is read."""

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from admission.cli.console import CommandError

# A batch becomes a shard, so a change to these must change the folder's format.
BATCH_ROWS, BATCH_BYTES = 1024, 4 << 20
# Each kind of row, by the columns that make its prompt. The first that it has decides.
KINDS = ("messages", "tools"), ("continuations", "context"), ("text",)
_NO_KIND = ValueError("has no text, messages, or context and continuations")
_UNTYPED = pa.ArrowException, OverflowError


class Batch(NamedTuple):
    lines: list[int]
    prompts: list[Any]  # an item for `prompt_scores`, or why the row has none
    others: pa.Table


class JsonLines:
    """Reads the file beforehand, as all shards must have the same columns and types."""

    def __init__(self, path: Path) -> None:
        self._path, self.num_rows, used = path, 0, set[str]()
        # None for a column that has no one type. Its values are kept as JSON.
        self._types: dict[str, pa.DataType | None] = {}
        for _, rows, _ in self._read():
            self.num_rows += len(rows)
            used.update(*map(_kind, rows))
            for name in {
                name: None for row in rows for name in row if name not in used
            }:
                self._widen(name, [row.get(name) for row in rows])
        if not used:
            raise CommandError(f"no line of {path} is UTF-8 JSON with a prompt in it")
        self._types = {n: kind for n, kind in self._types.items() if n not in used}
        # A later batch may have widened a type, to one that an earlier value lacks.
        for _, rows, _ in self._read() if self._types else ():
            for name in self._types:
                self._widen(name, [row.get(name) for row in rows], is_final=True)

    def __iter__(self) -> Iterator[Batch]:
        for lines, rows, errors in self._read():
            prompts = [e or _prompt(row) for row, e in zip(rows, errors, strict=True)]
            others = {n: self._column(n, [r.get(n) for r in rows]) for n in self._types}
            yield Batch(lines, prompts, pa.table(others))

    def _column(self, name: str, values: list[Any]) -> pa.Array:
        if (kind := self._types[name]) is not None:
            return pa.array(values, kind)
        texts = [v if v is None else json.dumps(v, ensure_ascii=False) for v in values]
        return pa.array(texts, pa.string())

    def _widen(self, name: str, values: list[Any], is_final: bool = False) -> None:
        if (kind := self._types.get(name, pa.null())) is None:
            return
        try:
            kinds = kind, pa.array(values, kind if is_final else None).type
            schemas = [pa.schema({name: kind}) for kind in kinds]
            kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        except _UNTYPED:
            kind = None
        # Parquet has no empty struct.
        self._types[name] = None if is_final and "struct<>" in str(kind) else kind

    def _read(self) -> Iterator[Iterable[Any]]:
        batch, size = [], 0
        with self._path.open("rb") as file:
            for line, text in enumerate(file, 1):
                if text := text.removeprefix(codecs.BOM_UTF8).strip():
                    batch.append((line, *_parse(text)))
                    size += len(text)
                if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
                    yield zip(*batch, strict=True)
                    batch, size = [], 0
        if batch:
            yield zip(*batch, strict=True)


class Parquet:
    def __init__(self, path: Path) -> None:
        self._file = file = pq.ParquetFile(
            path, buffer_size=BATCH_BYTES, pre_buffer=False
        )
        self.num_rows, names = file.metadata.num_rows, file.schema_arrow.names
        self._used = [
            n for kind in KINDS if kind[0] in names for n in kind if n in names
        ]
        if not self._used or not self.num_rows:
            raise CommandError(f"{path} {_NO_KIND}")

    def __iter__(self) -> Iterator[Batch]:
        file, line = self._file, 1
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        rows = BATCH_BYTES * self.num_rows // sum(g.total_byte_size for g in groups)
        for batch in file.iter_batches(min(1 + rows, BATCH_ROWS)):
            table = pa.table(batch).replace_schema_metadata()
            prompts = [
                _prompt(_present(row)) for row in table.select(self._used).to_pylist()
            ]
            lines = list(range(line, line := line + len(table)))
            yield Batch(lines, prompts, table.drop_columns(self._used))


def open_source(path: Path) -> JsonLines | Parquet:
    with path.open("rb") as file:
        return Parquet(path) if file.read(4) == b"PAR1" else JsonLines(path)


def _parse(text: bytes) -> tuple[dict[str, Any], Exception | None]:
    try:
        row = json.loads(text.decode())
        if b"\\ud" in text or b"\\uD" in text:  # half of a surrogate pair is no text
            json.dumps(row, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        return {}, ValueError(f"is not valid JSON: {error}")
    return (row, None) if isinstance(row, dict) else ({}, _NO_KIND)


def _kind(row: dict[str, Any]) -> tuple[str, ...]:
    return next((kind for kind in KINDS if row.get(kind[0]) is not None), ())


def _prompt(row: dict[str, Any]) -> Any:
    item = {name: row[name] for name in _kind(row) if row.get(name) is not None}
    return item.get("text", item) if item else _NO_KIND


def _present(value: Any) -> Any:
    """A struct has every field that any row has, and a template would print them."""
    if isinstance(value, dict):
        return {key: _present(v) for key, v in value.items() if v is not None}
    return list(map(_present, value)) if isinstance(value, list) else value

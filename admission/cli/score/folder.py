"""A job's folder. A shard is there whole or not at all, so any kill can be resumed."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from admission.cli.console import CommandError

FORMAT = 1


class Folder:
    """Its other files begin with a dot, so pandas and `datasets` pass them over."""

    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        self._path, job = path, {"format": FORMAT} | job
        path.mkdir(parents=True, exist_ok=True)
        has_files = any(path.glob("[!.]*"))
        if has_files and not (path / ".job.json").exists():
            raise CommandError(f"{path} is not empty; choose another --out")
        # The lock lasts for as long as this file is open.
        self._record = record = (path / ".job.json").open("a+")
        try:
            fcntl.lockf(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise CommandError(f"another run is writing to {path}") from None
        record.seek(0)
        if not has_files:
            record.truncate()
            print(json.dumps(job, indent=1), file=record, flush=True)
            os.fsync(record.fileno())
        elif (theirs := json.load(record)) != job:
            keys = sorted(
                key for key in job | theirs if job.get(key) != theirs.get(key)
            )
            raise CommandError(
                f"{path} holds another job, with another {', '.join(keys)}"
            )

    def shard(self, index: int) -> Path:
        return self._path / f"part-{index:06}.parquet"

    def num_errors(self, index: int) -> int:
        (errors,) = pq.ParquetFile(self.shard(index)).read(["error"])
        return len(errors) - errors.null_count

    def write(self, index: int, table: pa.Table) -> None:
        draft = self._path / f".part-{index:06}.draft"
        with draft.open("wb") as file:
            pq.write_table(table, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.shard(index))

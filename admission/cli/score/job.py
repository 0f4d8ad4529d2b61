"""Scoring a file's batches, a few at a time so that the engine always has work."""

import argparse
import asyncio
import hashlib
import time
from contextlib import closing

from admission.cli.console import CommandError, Say
from admission.cli.score.backends import Engine, Server
from admission.cli.score.folder import Folder
from admission.cli.score.scorer import BatchScorer
from admission.cli.score.source import open_source

BATCHES_IN_FLIGHT = 3


async def score_file(args: argparse.Namespace, say: Say) -> str:
    if not args.file.is_file():
        raise CommandError(f"{args.file} is not a file")
    flags = args.model, args.engine_flags, args.top_k
    backend = Server(args.url) if args.url else Engine(*flags)
    with closing(backend), args.file.open("rb") as file:
        scorer, source = BatchScorer(backend, args), open_source(args.file)
        job = scorer.options | {"rows": args.rows, "too_long": args.too_long}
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
                    table = await scorer.table(batch)
                    await asyncio.to_thread(folder.write, index, table)
                done += len(batch.lines)
                failed += folder.num_errors(index)
                if time.monotonic() > said_at + 2 or done == source.num_rows:
                    say(f"{done:,} of {source.num_rows:,} rows")
                    said_at = time.monotonic()

        say(f"Scoring {source.num_rows:,} rows")
        await asyncio.gather(*(work() for _ in range(BATCHES_IN_FLIGHT)))
    return f"{done:,} rows are in {args.out}, with {failed:,} errors"

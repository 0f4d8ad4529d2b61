"""`admission score`: a JSONL or Parquet file in, a folder of Parquet shards out."""

import argparse
import asyncio
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from admission.cli.console import CommandError, progress


def add_parser(subparsers: Any) -> None:
    summary = "score a JSONL or Parquet file of texts, chats or continuations"
    parser = subparsers.add_parser(
        "score", help=summary, description=summary, allow_abbrev=False
    )
    add, where = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add(
        "file", type=Path, help="rows with text, messages, or context and continuations"
    )
    add("--out", type=Path, required=True, metavar="DIR", help="run again to resume")
    where.add_argument("--model", help="start this model, with vLLM's engine flags")
    where.add_argument("--url", help="use this server, with the key in VLLM_API_KEY")
    add(
        "--too-long", choices=["skip", "window"], default="skip", help="for a long text"
    )
    add("--rows", action="store_true", help="give each token's scores too")
    add("--top-k", type=int, default=0, help="with this many of the likeliest tokens")
    add("--entropy", action="store_true", help="with each token's entropy")
    add("--temperature", type=float, default=1.0)
    add("--add-special-tokens", action=argparse.BooleanOptionalAction)
    add("--chat-template-kwargs", type=json.loads, metavar="JSON")
    parser.set_defaults(run=run, engine_flags=[])


def run(args: argparse.Namespace) -> int:
    if not find_spec("pyarrow"):
        raise CommandError("this needs pyarrow: install the package's `files` extra")
    if args.url and args.engine_flags:
        raise CommandError(f"unrecognized arguments: {' '.join(args.engine_flags)}")
    from admission.cli.score.job import score_file

    with progress("score") as say:
        summary = asyncio.run(score_file(args, say))
    print(summary)
    return 0

"""`admission score`, against a real server and with an engine of its own."""

import codecs
import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

from admission.cli import main
from tests.operator.prometheus import eventually
from tests.support import FLAG, reference_logprobs, server

WINDOW = 64
CHAT = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cd 世界"}]
ROWS = [
    {"id": 1, "text": "one text", "sum": "mine"},
    {"id": 2, "messages": CHAT, "tags": ["a"]},
    {"id": 3, "context": "it is ", "continuations": ["a", "", "Paris"]},
    {"id": 4, "text": "far too long, " * 20},
    {"id": 5},
]


@pytest.fixture(scope="module")
def running(models):
    flags = FLAG, "--dtype=float32", f"--max-model-len={WINDOW}"
    with server(
        models("llama"), *flags, policy="memory: {host_budget: 1MiB}"
    ) as started:
        yield started


@pytest.fixture
def score(running, tmp_path, monkeypatch):
    monkeypatch.setattr("admission.cli.score.source.BATCH_ROWS", 2)

    def run(content, *flags, out="out"):
        (file := tmp_path / "rows").write_bytes(content)
        status = main(
            [
                "score",
                str(file),
                f"--out={tmp_path / out}",
                f"--url={running.url}/v1",
                *flags,
            ]
        )
        return None if status else pd.read_parquet(tmp_path / out)

    return run


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def true_logprobs(model, text):
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(text)
    return [
        reference_logprobs(model, ids[:i])[-1, ids[i]].item()
        for i in range(1, len(ids))
    ]


def test_each_sequence_gets_its_sum_or_its_cause(score, models, tmp_path):
    table = score(
        lines(ROWS) + b"{broken\n\xff\n" + b'{"text": "\\ud83d"}', "--top-k=2"
    )
    assert table["line"].tolist() == [1, 2, 3, 3, 3, 4, 5, 6, 7, 8]
    assert table["id"].tolist()[:7] == [1, 2, 3, 3, 3, 4, 5]
    assert table["continuation"].dropna().tolist() == [0, 1, 2]
    assert (table["input_sum"][0], list(table["tags"][1])) == ("mine", ["a"])
    expected = true_logprobs(models("llama"), "one text")
    assert table["logprobs"][0] == pytest.approx(expected, abs=1e-4)
    assert table["sum"][0] == pytest.approx(sum(expected), abs=1e-3)
    assert table["num_tokens"][0] == len(expected) == len(table["top_token_ids"][0])
    causes = ["continuation 1", "64", "has no text", "JSON", "JSON", "JSON"]
    for cause, error in zip(causes, table["error"].dropna(), strict=True):
        assert cause in error
    assert (table["sum"].isna() == table["error"].notna()).all()
    loaded = datasets.load_dataset(
        str(tmp_path / "out"), split="train", cache_dir=tmp_path / "cache"
    )
    assert list(loaded["line"]) == table["line"].tolist()


def test_a_file_as_people_save_it_and_parquet_read_as_a_clean_one(score, tmp_path):
    clean = score(lines(ROWS))
    saved = codecs.BOM_UTF8 + lines(ROWS).replace(b"\n", b"\r\n\r\n")
    pq.write_table(pa.Table.from_struct_array(pa.array(ROWS)), tmp_path / "in.parquet")
    for out, content in ("a", saved), ("b", (tmp_path / "in.parquet").read_bytes()):
        table = score(content, out=out).drop(columns="line")
        pd.testing.assert_frame_equal(
            table, clean.drop(columns="line"), check_like=True, atol=1e-4
        )


def test_columns_keep_one_type_through_all_shards(score):
    values = {
        "late": [None, None, 1.5],
        "mixed": [1, 2, "a"],
        "wide": [2**60 + 1, 1, 0.5],
        "empty": [{}] * 3,
    }
    rows = [
        {"text": "ab cd"} | {name: values[name][i] for name in values} for i in range(3)
    ]
    table = score(lines(rows))
    assert table["late"][2] == 1.5
    for name in "mixed", "wide", "empty":
        assert list(map(json.loads, table[name])) == values[name]


def test_windows_score_every_token_of_a_long_text_once(score, models):
    text = "far too long, " * 20
    table = score(
        lines([{"text": "ab cd"}, {"text": text}, ROWS[2]]),
        "--too-long=window",
        "--rows",
    )
    ids = transformers.AutoTokenizer.from_pretrained(models("llama")).encode(text)
    assert table["line"].tolist() == [1, 2, 3, 3, 3]
    assert table["positions"][1].tolist() == list(range(1, len(ids)))
    expected = []
    for index in range(1, len(ids)):
        begin = max((index - WINDOW) // 32 + 1, 0) * 32
        expected.append(
            reference_logprobs(models("llama"), ids[begin:index])[-1, ids[index]].item()
        )
    assert table["logprobs"][1] == pytest.approx(expected, abs=1e-4)
    assert table["sum"][1] == pytest.approx(sum(expected), abs=1e-2)


def test_a_batch_that_is_too_large_for_one_call_loses_only_what_is_alone(score):
    rows = [
        {"context": "it is", "continuations": [" ab cd"] * count}
        for count in (70, 70, 900, 1)
    ]
    table = score(lines(rows))
    assert table.groupby("line")["sum"].count().tolist() == [70, 70, 0, 1]
    assert "host memory" in table["error"].dropna().item()


def test_it_resumes_its_own_job_and_no_other(score, tmp_path, capfd):
    first, shards = score(lines(ROWS)), sorted((tmp_path / "out").glob("part-*"))
    written = shards[0].stat().st_mtime_ns
    shards[1].unlink()
    pd.testing.assert_frame_equal(score(lines(ROWS)), first, atol=1e-4)
    assert shards[0].stat().st_mtime_ns == written
    for content, flags, out, words in [
        (lines(ROWS[1:]), [], "out", "another file"),
        (lines(ROWS), ["--temperature=2"], "out", "another temperature"),
        (lines(ROWS), [], ".", "is not empty"),
        (lines(ROWS), ["--top-k=99"], "new", "--max-logprobs allows 20"),
        (lines(ROWS).decode().encode("utf-16"), [], "new", "no line of"),
    ]:
        assert score(content, *flags, out=out) is None
        assert words in capfd.readouterr().err
    assert len(score(lines(ROWS), out="new")) == len(first)


@pytest.mark.slow
def test_killed_at_random_it_ends_as_an_unbroken_run_does(models, tmp_path):
    rng, count = random.Random(0), 12_000
    rows = [
        {"id": i, "messages": [CHAT[0], CHAT[1] | {"content": f"it is {i}"}]}
        for i in range(count)
    ]
    (file := tmp_path / "chats.jsonl").write_bytes(lines(rows))
    command = [
        Path(sys.executable).with_name("admission"),
        "score",
        file,
        f"--model={models('llama')}",
        "--dtype=float32",
    ]
    subprocess.run([*command, f"--out={tmp_path / 'whole'}"], check=True)
    broken = tmp_path / "broken"
    for shards in 1, 5:
        process = psutil.Popen([*command, f"--out={broken}"])
        while len(list(broken.glob("part-*"))) < shards:
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(rng.random())
        engines = process.children(recursive=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        eventually(lambda: not any(map(is_alive, engines)))  # noqa: B023
    subprocess.run([*command, f"--out={broken}", "--max-num-seqs=99"], check=True)
    table = pd.read_parquet(broken)
    assert np.array_equal(table["id"], np.arange(count))
    pd.testing.assert_frame_equal(table, pd.read_parquet(tmp_path / "whole"), atol=1e-3)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

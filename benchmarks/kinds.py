"""What candidates and `admission score` cost. `benchmarks.host` has the labels."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchmarks.pairs  # noqa: F401  # isort: skip
import psutil

import admission
from benchmarks.harness import Report, Row, Samples, argument_parser
from tests.support import FLAG, MIB, guarded, model_folder, random_tokens, server
from tests.support.engines import OWN_PROCESS

WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()


def candidates(report: Report) -> None:
    """Through HTTP, with a model that is large enough for a copy of KV to pay."""
    ends = [random_tokens(1 + seed % 5, seed) for seed in range(1000)]
    prompts = [{"context": random_tokens(8000, -1), "continuations": ends}]
    sizes = {
        "hidden_size": 512,
        "num_hidden_layers": 4,
        "max_position_embeddings": 8192,
    }
    with server(model_folder("llama", **sizes), FLAG, "--dtype=float32") as running:
        sent = (
            running.post("/v1/prompt_scores", prompts=prompts)
            .raise_for_status()
            .request
        )
        computed = running.metric("admission_prompt_tokens_total", source="computed")
    fewest = 8000 + len({tuple(end[:n]) for end in ends for n in range(1, len(end))})
    case, size = "1,000 candidates after 8,000 tokens", len(sent.content) / 1000
    report.add(
        Row(case, Samples([computed]), "the fewest", Samples([fewest]), " tokens")
    )
    report.add(
        Row(f"{case}, sent", Samples([size]), "the limit", Samples([200]), " KB")
    )


def chats(count: int) -> list[dict]:
    rng, roles = random.Random(count), ["user", "assistant"] * 2
    return [
        {
            "messages": [
                {"role": r, "content": " ".join(rng.choices(WORDS, k=3))} for r in roles
            ]
        }
        for _ in range(count)
    ]


def command(count: int) -> tuple[float, float]:
    """Seconds a chat from its engine's start, and the command's own peak in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "chats.jsonl")
        with file.open("w") as lines:
            for number, chat in enumerate(chats(count)):
                print(json.dumps(chat | {"id": number}), file=lines)
        program = Path(sys.executable).with_name("admission"), "score", file
        flags = (
            f"--out={folder}/out",
            f"--model={model_folder('llama')}",
            "--dtype=float32",
        )
        times, peak = [], 0
        with psutil.Popen([*program, *flags], stderr=subprocess.PIPE) as process:
            for line in process.stderr:
                if line.endswith(b" rows\n"):
                    times.append(time.perf_counter())
                    peak = max(peak, process.memory_info().rss)
        assert process.returncode == 0
    return (times[-1] - times[0]) / count, peak / MIB


def file(report: Report) -> None:
    """The model is tiny, so that any time which the command loses shows."""
    prompts = chats(20_000)
    with guarded(model_folder("llama"), env=OWN_PROCESS) as llm:
        admission.prompt_scores(llm, chats(10), use_tqdm=False)
        start = time.perf_counter()
        admission.prompt_scores(llm, prompts, use_tqdm=False)
        one_call = Samples([(time.perf_counter() - start) / len(prompts) * 1e3])
    peaks = []
    for count in 20_000, 200_000:
        seconds, peak = command(count)
        peaks.append(Samples([peak]))
        report.add(
            Row(
                f"{count:,} chats",
                Samples([seconds * 1e3]),
                "one call",
                one_call,
                " ms a chat",
            )
        )
    report.add(Row("200,000 chats, memory", peaks[1], "20,000", peaks[0], " MiB"))


PARTS = {"candidates": candidates, "file": file}

if __name__ == "__main__":
    args = argument_parser(__doc__, parts=list(PARTS)).parse_args()
    report = Report("kinds")
    for part in args.parts:
        PARTS[part](report)
    report.write(args.out)

"""Real engines and servers: the CPU time that the front end spends on an evaluation.

The front end is the caller's process with `LLM`, and the API server's with
`vllm serve`. The engine core has a process of its own and is not counted, so
the model is tiny. The requests are those that lm-eval makes for 5-shot MMLU.
"""

import gc
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import benchmarks.pairs  # noqa: F401  # isort: skip
import httpx
import jinja2
import psutil
import transformers

from benchmarks.harness import Report, Row, argument_parser, interleave
from benchmarks.tasks import LETTERED, Question, read_questions
from tests.support import FLAG, engine, guarded, model_folder, server
from tests.support.engines import OWN_PROCESS

VOCAB_SIZE = 4096
PROMPTS_A_CALL = 32
SHOTS = 5
Prompts = list[list[int]]


def questions(mmlu: Path | None) -> list[Question]:
    """The examples, then the questions to score."""
    if mmlu is not None:
        splits = (read_questions(mmlu, "anatomy", split) for split in ("dev", "test"))
        return [question for split in splits for question in split]
    # About as long as anatomy's, in the licence's words.
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    rng = random.Random(0)

    def text(length: int) -> str:
        return " ".join(rng.choices(words, k=length))

    return [
        {"question": text(14), "choices": [text(4) for _ in "ABCD"], "answer": 0}
        for _ in range(SHOTS + 135)
    ]


def prompt_texts(questions: list[Question]) -> list[str]:
    asked = list(map(jinja2.Template(LETTERED).render, questions))
    opening = "The following are multiple choice questions (with answers) about "
    opening += "anatomy.\n\n"
    for text, question in zip(asked[:SHOTS], questions, strict=False):
        opening += f"{text} {'ABCD'[question['answer']]}\n\n"
    return [f"{opening}{text} {letter}" for text in asked[SHOTS:] for letter in "ABCD"]


def write_model(folder: Path, texts: list[str]) -> Prompts:
    """A random model whose tokenizer suits `texts`. Gives them in lm-eval's order."""
    body = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = model_folder("llama", vocab_size=VOCAB_SIZE, num_hidden_layers=1, **body)
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = tokenizer.train_new_from_iterator(
        texts, VOCAB_SIZE, show_progress=False
    )
    tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), VOCAB_SIZE)])
    tokenizer.save_pretrained(folder)
    prompts = tokenizer(texts)["input_ids"]
    return sorted(prompts, key=lambda prompt: (-len(prompt), prompt))


def caller_seconds(llm: Any, prompts: Prompts) -> float:
    """As lm-eval's `vllm` backend scores `prompts`, and reads each row."""
    from lm_eval.models.vllm_causallms import VLLM
    from vllm import SamplingParams

    params = SamplingParams(
        temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False
    )
    llm.reset_prefix_cache()
    gc.collect()
    start = time.process_time()
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.generate(requests, params, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        VLLM._parse_logprobs(prompt, output, len(prompt) - 1)
    del outputs
    return time.process_time() - start


def server_seconds(running: Any, prompts: Prompts) -> float:
    """As lm-eval's `local-completions` backend scores `prompts`."""
    options = {
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "temperature": 0,
        "seed": 1,
    }
    process = psutil.Process(running.pid)
    with httpx.Client(base_url=running.url, timeout=None) as client:
        start = sum(process.cpu_times()[:2])
        for first in range(0, len(prompts), PROMPTS_A_CALL):
            body = options | {"prompt": prompts[first : first + PROMPTS_A_CALL]}
            client.post("/v1/completions", json=body).raise_for_status()
        return sum(process.cpu_times()[:2]) - start


def compare(
    case: str, seconds: Callable[..., float], pair: Any, prompts: Prompts, rounds: int
) -> Row:
    for side in pair.values():
        seconds(side, prompts[:PROMPTS_A_CALL])
    runs = {name: partial(seconds, side, prompts) for name, side in pair.items()}
    taken = interleave(runs, rounds, warm_ups=0)
    case += f", {len(prompts)} prompts, {sum(map(len, prompts)):,} tokens"
    return Row(case, taken["ours"], "stock", taken["stock"])


def offline(model: Path, prompts: Prompts, rounds: int) -> Row:
    with (
        engine(model, env=OWN_PROCESS) as stock,
        guarded(model, env=OWN_PROCESS) as ours,
    ):
        gc.unfreeze()  # `engine` freezes the heap, which a user's process does not
        pair = {"ours": ours, "stock": stock}
        return compare("the caller's CPU time", caller_seconds, pair, prompts, rounds)


def http(model: Path, prompts: Prompts, rounds: int) -> Row:
    with server(model) as stock, server(model, FLAG) as ours:
        pair = {"ours": ours, "stock": stock}
        return compare("the server's CPU time", server_seconds, pair, prompts, rounds)


def start_up(model: Path, prompts: Prompts, rounds: int) -> Row:
    def seconds(scheduler_cls: str | None) -> float:
        program = f"""
import time
from vllm import LLM
start = time.perf_counter()
LLM({str(model)!r}, scheduler_cls={scheduler_cls!r})
print(time.perf_counter() - start)
"""
        command = [sys.executable, "-c", program]
        printed = subprocess.check_output(command, stderr=subprocess.DEVNULL)
        return float(printed.split()[-1])

    runs = {
        "ours": partial(seconds, "admission.Scheduler"),
        "stock": partial(seconds, None),
    }
    taken = interleave(runs, rounds, warm_ups=0)
    return Row("starting `LLM`", taken["ours"], "stock", taken["stock"])


def main() -> None:
    parts = {"offline": offline, "http": http, "start-up": start_up}
    parser = argument_parser(__doc__, rounds=3, parts=list(parts))
    parser.set_defaults(parts=["offline", "http"])
    parser.add_argument(
        "--mmlu",
        type=Path,
        help="a folder with MMLU's files; without it, questions are made up",
    )
    args = parser.parse_args()
    report = Report("serving")
    with tempfile.TemporaryDirectory() as folder:
        prompts = write_model(Path(folder), prompt_texts(questions(args.mmlu)))
        for name in args.parts:
            report.add(parts[name](Path(folder), prompts, args.rounds))
    report.write(args.out)


if __name__ == "__main__":
    main()

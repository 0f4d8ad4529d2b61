"""The demo's engines and prompts."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from vllm import LLM, SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine.exceptions import EngineDeadError

from admission.headroom import HostProbe
from admission.testbed.memory import HEADROOM_VARIABLE

PASSAGE_TOKENS = 1000
# As in an evaluation, each choice is scored after the passage and its question.
QUESTIONS = {
    "\n\nThe text above is about the language": ("Python", "Java", "French", "Latin"),
    "\n\nAn error at run time raises an": ("exception", "apple", "army", "issue"),
}


class Outcome(NamedTuple):
    logprobs: list[float]
    # The choice with the highest logprob, for each question.
    answers: list[str]
    computed_tokens: int
    seconds: float
    peak_bytes: int


class PeakMeter:
    """A worker extension that measures the sampling stage, whoever runs it."""

    sample_tokens: Any
    sampling_peak = 0

    def start_meter(self) -> None:
        probe, sample = HostProbe(), self.sample_tokens

        def measured(*args: Any) -> Any:
            probe.reset_peak()
            output = sample(*args)
            self.sampling_peak = max(self.sampling_peak, probe.peak_bytes() or 0)
            return output

        self.sample_tokens = measured

    def read_meter(self) -> int:
        return self.sampling_peak


def prompts_for(model: str) -> list[list[int]]:
    """A page of Python's own manual, then each question on it with each choice."""
    tokenizer = get_tokenizer(model)
    passage = tokenizer.encode(" ".join(topics["execmodel"].split()))[:PASSAGE_TOKENS]
    return [
        passage + tokenizer.encode(f"{question} {choice}")
        for question, choices in QUESTIONS.items()
        for choice in choices
    ]


@contextmanager
def engine(model: str, headroom_bytes: int | None, guarded: bool) -> Iterator[LLM]:
    os.environ[HEADROOM_VARIABLE] = str(headroom_bytes or "")
    llm = LLM(
        model,
        max_model_len=2048,
        max_num_batched_tokens=1024,
        distributed_executor_backend="mp",
        worker_extension_cls=f"{__name__}.{PeakMeter.__name__}",
        scheduler_cls="admission.Scheduler" if guarded else None,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def score(llm: LLM, prompts: list[list[int]]) -> Outcome | None:
    """None if the engine died."""
    llm.collective_rpc("start_meter")
    started = time.perf_counter()
    try:
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=1))
    except EngineDeadError:
        return None
    seconds = time.perf_counter() - started
    scores = [
        [
            row[token].logprob
            for token, row in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        ]
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    # Every choice is one token, so a prompt's last score is its choice's.
    last_scores = (rows[-1] for rows in scores)
    answers = [
        max((next(last_scores), choice) for choice in choices)[1]
        for choices in QUESTIONS.values()
    ]
    cached_tokens = sum(output.num_cached_tokens or 0 for output in outputs)
    return Outcome(
        [score for rows in scores for score in rows],
        answers,
        sum(map(len, prompts)) - cached_tokens,
        seconds,
        *llm.collective_rpc("read_meter"),
    )

"""The demo's engine and prompts, in a side's own process."""

import os
import time
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from admission.cli import engines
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


def engine(
    model: str, headroom_bytes: int | None, has_plugin: bool
) -> AbstractContextManager[Any]:
    os.environ[HEADROOM_VARIABLE] = str(headroom_bytes or "")
    flags = [
        "--max-model-len=2048",
        "--max-num-batched-tokens=1024",
        "--distributed-executor-backend=mp",
        f"--worker-extension-cls={__name__}.{PeakMeter.__name__}",
    ]
    return engines.engine(model, flags, has_plugin)


def score(llm: Any) -> Outcome:
    """A page of Python's own manual, then each question on it with each choice."""
    passage = engines.manual_tokens(llm, "execmodel")[:PASSAGE_TOKENS]
    prompts = [
        passage + llm.get_tokenizer().encode(f"{question} {choice}")
        for question, choices in QUESTIONS.items()
        for choice in choices
    ]
    llm.collective_rpc("start_meter")
    started = time.perf_counter()
    scores = engines.score(llm, prompts, {"prompt_logprobs": 1})
    seconds = time.perf_counter() - started
    logprobs = [[next(iter(r.values())) for r in rows if r] for rows in scores.rows]
    # Every choice is one token, so a prompt's last score is its choice's.
    last_scores = (rows[-1] for rows in logprobs)
    answers = [
        max((next(last_scores), choice) for choice in choices)[1]
        for choices in QUESTIONS.values()
    ]
    return Outcome(
        [logprob for rows in logprobs for logprob in rows],
        answers,
        sum(map(len, prompts)) - scores.reused_tokens,
        seconds,
        *llm.collective_rpc("read_meter"),
    )

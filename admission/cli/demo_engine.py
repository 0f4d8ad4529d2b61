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
QUESTION = "\n\nThe text above is about the language"
CHOICES = (" Python", " Java", " French", " Latin")


class Outcome(NamedTuple):
    logprobs: list[float]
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
            self.sampling_peak = max(self.sampling_peak, probe.peak_bytes())
            return output

        self.sample_tokens = measured

    def read_meter(self) -> int:
        return self.sampling_peak


def prompts_for(model: str) -> list[list[int]]:
    """A page of Python's own manual, and a question on it with each choice."""
    tokenizer = get_tokenizer(model)
    passage = tokenizer.encode(" ".join(topics["execmodel"].split()))[:PASSAGE_TOKENS]
    return [passage + tokenizer.encode(QUESTION + choice) for choice in CHOICES]


@contextmanager
def engine(model: str, headroom_bytes: int | None, guarded: bool) -> Iterator[LLM]:
    os.environ[HEADROOM_VARIABLE] = str(headroom_bytes or "")
    llm = LLM(
        model,
        dtype="float32",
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
    logprobs = [
        row[token].logprob
        for prompt, output in zip(prompts, outputs, strict=True)
        for token, row in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
    ]
    return Outcome(logprobs, seconds, *llm.collective_rpc("read_meter"))

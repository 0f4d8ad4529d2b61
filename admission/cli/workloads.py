"""Traffic to time an engine with. Each call's prompts are new to its caches."""

import random
import time
from typing import Any, NamedTuple

from admission.cli import engines
from admission.cli.engines import Facts, Prompts


class Workload(NamedTuple):
    # The prompts fork: each level gives a number of branches, and their length.
    levels: tuple[tuple[int, int], ...]
    options: dict[str, Any]  # of `SamplingParams`

    def prompts(self, seed: int, facts: Facts) -> Prompts:
        """Shortened, if they must be, to fit the model's window."""
        room = facts.max_model_len - self.options.get("max_tokens", 1)
        share = min(room / sum(length for _, length in self.levels), 1)
        # Special tokens are at either end of a vocabulary.
        tokens = range(facts.vocab_size // 10, facts.vocab_size // 2)
        generator = random.Random(f"{self} {seed}")
        prompts: Prompts = [[]]
        for branches, length in self.levels:
            prompts = [
                stem + generator.choices(tokens, k=max(int(share * length), 1))
                for stem in prompts
                for _ in range(branches)
            ]
        return prompts


def workload(*levels: tuple[int, int], **options: Any) -> Workload:
    return Workload(levels, options)


def usual_workloads(facts: Facts) -> dict[str, Workload]:
    """A CPU gets less of each, so that it finishes in a minute or two."""
    is_small, top_k = facts.is_on_cpu, min(facts.max_logprobs, 1)
    questions = (3 if is_small else 135, 60)  # the larger is a subject of MMLU
    streams = (8 if is_small else 256, 8)
    return {
        "Scoring": workload((2, 400) if is_small else (6, 4000), prompt_logprobs=top_k),
        "Few-shot batch": workload((1, 300), questions, (4, 1), prompt_logprobs=top_k),
        "Plain traffic": workload(streams, max_tokens=48, temperature=1.0),
    }


def seconds_for(llm: Any, calls: list[Prompts], options: dict[str, Any]) -> float:
    """The mean time of a call, with its scores read as lm-eval reads them."""
    is_read = "prompt_logprobs" in options and not options.get("flat_logprobs")
    started = time.perf_counter()
    for prompts in calls:
        for output in engines.generate(llm, prompts, options):
            for row in output.prompt_logprobs if is_read else ():
                _ = row and max(entry.logprob for entry in row.values())
    return (time.perf_counter() - started) / len(calls)

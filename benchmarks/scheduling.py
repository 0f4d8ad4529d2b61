"""The scheduler's own CPU time, with a scripted worker."""

import gc
import time
from functools import partial
from typing import Any

import benchmarks.pairs  # noqa: F401  # isort: skip
from admission.engine.patches import wrap
from benchmarks.harness import Report, Row, argument_parser, interleave
from tests.support import plain, random_tokens, scoring
from tests.support.bare import BareEngine

OPTIONS = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "blocks": 20_000}


class CountingEngine(BareEngine):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **OPTIONS | kwargs)
        self.seconds = 0.0
        for name in ("add_request", "schedule", "update_from_output"):
            wrap(self.scheduler, name)(self._timed)
        gc.collect()
        gc.freeze()  # as an engine core does

    def _timed(self, function: Any, *args: Any) -> Any:
        start = time.thread_time()
        result = function(*args)
        self.seconds += time.thread_time() - start
        return result


def decoding(plugin: bool) -> Any:
    """A measurement of microseconds a step, with 256 requests running."""
    engine = CountingEngine(plugin=plugin, blocks=70_000)
    for number in range(256):
        engine.add(str(number), random_tokens(8, number), plain(4000))

    def measure() -> float:
        engine.seconds = 0.0
        for _ in range(64):
            engine.step()
        return engine.seconds / 64 * 1e6

    return measure


def queued(count: int, policy: str = "", siblings: int = 4) -> float:
    """Microseconds a request, with all queued at once as an evaluation does."""
    engine, params = CountingEngine(policy), scoring(1)
    examples = random_tokens(64)
    for number in range(count):
        question = random_tokens(20, seed=1 + number // siblings)
        engine.add(str(number), [*examples, *question, number % 4], params)
    engine.run(most_steps=count)
    return engine.seconds / count * 1e6


def prefixes(count: int, order: int = 1) -> float:
    """Nanoseconds for each token sent, with one token scored after every prefix."""
    engine, document = long_engine(count), random_tokens(count)
    for end in range(1, count + 1)[::order]:
        params = scoring(1, prompt_logprob_start=end - 1)
        engine.add(str(end), [*document[:end], 5], params, "call")
    engine.run(most_steps=10 * count)
    return engine.seconds / (count * (count + 3) / 2) * 1e9


def long_engine(tokens: int) -> CountingEngine:
    engine = CountingEngine(max_model_len=4096)
    scheduler = engine.scheduler
    scheduler.max_model_len = scheduler.kv_cache_manager.max_model_len = 2 * tokens
    return engine


def long_prompt(tokens: int) -> float:
    """Microseconds a row, scored once and then read from the cache."""
    engine = long_engine(tokens)
    for req_id in "ab":
        engine.add(req_id, random_tokens(tokens), scoring(20))
    engine.run()
    return engine.seconds / tokens * 1e6


def main() -> None:
    args = argument_parser(__doc__, rounds=2).parse_args()
    report = Report("scheduling")
    taken = interleave({"ours": decoding(True), "stock": decoding(False)}, 41)
    case = "256 decodes, no scoring"
    report.add(Row(case, taken["ours"], "stock", taken["stock"], " µs a step"))

    splitting = "scoring: {max_rows_per_step: 512}"
    for case, run, baseline_name, baseline, unit in [
        (
            "50,000 queued",
            partial(queued, 50_000),
            "5,000",
            partial(queued, 5000),
            "µs a request",
        ),
        (
            "50,000 queued, all alike, in small steps",
            partial(queued, 50_000, splitting, siblings=50_000),
            "5,000",
            partial(queued, 5000, splitting, siblings=5000),
            "µs a request",
        ),
        (
            "a full cache",
            partial(queued, 5000, "cache: {size: 1MiB}"),
            "room to spare",
            partial(queued, 5000),
            "µs a request",
        ),
        *(
            (
                f"10,000 prefixes, {name} first",
                partial(prefixes, 10_000, order=order),
                "1,000",
                partial(prefixes, 1000, order=order),
                "ns a token",
            )
            for name, order in (("shortest", 1), ("longest", -1))
        ),
        (
            "131,072 tokens",
            partial(long_prompt, 131_072),
            "13,107",
            partial(long_prompt, 13_107),
            "µs a row",
        ),
    ]:
        taken = interleave({"large": run, "small": baseline}, args.rounds, warm_ups=0)
        report.add(Row(case, taken["large"], baseline_name, taken["small"], f" {unit}"))
    report.write(args.out)


if __name__ == "__main__":
    main()

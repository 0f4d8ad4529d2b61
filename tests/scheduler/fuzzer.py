"""Seeded scenarios that cross every feature of the scheduler. See test_fuzzer.py."""

import functools
import random
from typing import NamedTuple

import numpy as np
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from admission.engine.versions import IS_0_35
from tests.support import plain, random_tokens, scoring
from tests.support.bare import BareEngine, TimedEngine
from tests.support.bare_worker import HIDDEN_BYTES, NAN_TOKEN

WINDOW, MOST_NEW_TOKENS, STEPS = 256, 20, 80
STEMS = [random_tokens(WINDOW, seed=seed) for seed in range(3)]


class Ask(NamedTuple):
    prompt: list[int]
    top_k: int | None  # None for a plain request
    first_row: int
    max_tokens: int
    priority: int
    # More targets for its one row, and whether it wants hidden states.
    labels: tuple[int, ...] = ()
    hidden: bool = False

    def params(self):
        if self.top_k is None:
            return plain(self.max_tokens)
        start = self.first_row
        return scoring(
            self.top_k, max_tokens=self.max_tokens, prompt_logprob_start=start
        )


class Scenario(NamedTuple):
    options: dict  # of `BareEngine`
    step_tokens: int
    # What happens before each step: a method of `Player`, and its arguments.
    events: list[list[tuple]]


def scenario(seed):
    rng = random.Random(seed)
    family = rng.choice(["llama", "llama", "gemma2", "hybrid", "delta"])
    options = {
        "family": family,
        "drafts": 0 if IS_0_35 else rng.choice([0, 0, 2]),
        "max_model_len": WINDOW,
        "max_num_seqs": rng.choice([4, 32]),
        "max_num_batched_tokens": rng.choice([64, 128, 1024]),
        "long_prefill_token_threshold": rng.choice([0, 0, 64]),
        "async_scheduling": rng.random() < 0.7,
        "scheduling_policy": rng.choice(["fcfs", "priority"]),
    }
    least = least_blocks(**options)
    options["blocks"] = least + rng.choice([0, 0, 3, least, 1000])
    options |= {"policy": _policy(rng), "sealed": rng.random() < 0.5}
    # Each scenario has only some kinds of trouble, or none would get far.
    troubles = [kind for kind in TROUBLES if rng.random() < 0.35]
    has_nan, events = rng.random() < 0.25, []
    for _ in range(STEPS):
        events.append([("call", _call(rng, has_nan))] * (rng.random() < 0.25))
        if troubles and rng.random() < 0.1:
            kind = rng.choice(troubles)
            events[-1].append((kind, *TROUBLES[kind](rng)))
    return Scenario(options, rng.choice([0, 25, 400]), events)


@functools.cache
def least_blocks(**options):
    """The smallest KV cache with which vLLM starts: the window, and a null block."""
    scheduler = BareEngine(plugin=False, blocks=1000, **options).scheduler
    configs = scheduler.vllm_config, scheduler.kv_cache_config
    return round(1000 / get_max_concurrency_for_kv_cache_config(*configs)) + 1


def _policy(rng):
    return f"""
memory: {{budget: {rng.choice(["auto", "auto", "2MiB", "4MiB"])}}}
scoring: {{max_rows_per_step: {rng.choice(["null", "null", "null", 40, 70])}}}
cache: {{size: {rng.choice([0, "20KiB", "1MiB", "1MiB", "1MiB"])}}}
latency: {{max_token_gap: {rng.choice(["null", "null", 0.0108, 0.012, 0.02])}}}
queue: {{order: {rng.choice(["arrival", "arrival", "fair"])}}}
"""


TROUBLES = {
    "abort": lambda rng: [rng.random()],
    "edit_policy": lambda rng: [_policy(rng)],
    "fail": lambda rng: [[rng.choice(["scoring", "sampling"])] * rng.randint(1, 3)],
    "set_headroom": lambda rng: [rng.choice([0, 1 << 20, 1 << 30])],
    "change_weights": lambda rng: [rng.random() < 0.5],
    "reset_prefix_cache": lambda rng: [rng.random() < 0.5],
    "lose_a_step": lambda rng: [],
    "pause": lambda rng: [rng.choice([PauseState.PAUSED_NEW, PauseState.PAUSED_ALL])],
}


def _call(rng, has_nan):
    length = rng.choice([2, 16, 17, 33, 49, WINDOW - 3, rng.randint(2, WINDOW)])
    prompts = _tree(rng, rng.choice(STEMS)[:length])
    if has_nan and rng.random() < 0.3:
        prompts.insert(rng.choice([0, len(prompts)]), [*prompts[0][:99], NAN_TOKEN, 5])
    top_k, asks = rng.choice([None, None, 0, 1, 1, 5, 300]), []
    if NAN_TOKEN in prompts[0] + prompts[-1]:
        top_k = top_k or 1
    share_skipped, priority = rng.choice([0, 0, 0, 0.5, 0.95]), rng.randrange(3)
    for prompt in (prompt[: WINDOW - 1] for prompt in prompts):
        first_row = int(share_skipped * (len(prompt) - 1))
        max_tokens = min(rng.choice([1, 1, MOST_NEW_TOKENS]), WINDOW - len(prompt))
        ask = Ask(
            prompt, top_k, first_row, max_tokens, priority, hidden=rng.random() < 0.1
        )
        if top_k is not None and rng.random() < 0.1:
            ask = ask._replace(first_row=len(prompt) - 2, labels=(prompt[-1], 20, 21))
        asks.append(ask)
    return asks


def _tree(rng, stem):
    def tail():
        return rng.choices(range(10, 14), k=rng.choice([0, 1, 1, 2, 20]))

    count = rng.choice([2, 4, 9])
    match rng.choice(["lone", "lone", "repeated", "wide", "deep", "nested"]):
        case "repeated":
            return [stem] * 2 * count
        case "wide":
            return [stem + tail() for _ in range(count)]
        case "deep":
            ends = sorted(rng.randint(2, len(stem)) for _ in range(count))
            return [stem[:end] + tail() for end in ends[:: rng.choice([1, -1])]]
        case "nested":
            branches = [stem + tail() for _ in range(1 + count // 3)]
            return [branch + tail() for branch in branches for _ in range(3)]
    return [stem + tail()]


class Player:
    """Plays a scenario on one engine. Stock ignores what only the plugin has."""

    def __init__(self, scenario, plugin):
        self.engine = TimedEngine(plugin=plugin, **scenario.options)
        self._scheduler, self._worker = self.engine.scheduler, self.engine.worker
        self._has_plugin = plugin
        if plugin:
            self._scheduler.lender.step_tokens = scenario.step_tokens
        self._events = scenario.events
        # Each request, with the weights that were there when it came.
        self.asked, self.aborted, self.was_short_of_memory = {}, set(), False

    def play(self):
        for events in self._events:
            for name, *args in events:
                getattr(self, name)(*args)
            self.engine.step()
        self._worker.headroom = 1 << 30
        self.engine.run()

    def call(self, asks):
        call = f"call {len(self.asked)}"
        for ask in asks:
            req_id = str(len(self.asked))
            self.asked[req_id] = ask, self._worker.weights
            labels = np.array(ask.labels, np.int32).tobytes()
            tags = {"labels": labels, "hidden_bytes": HIDDEN_BYTES * ask.hidden}
            self.engine.add(
                req_id, ask.prompt, ask.params(), call, tags, priority=ask.priority
            )

    def abort(self, share):
        if req_ids := list(self._scheduler.requests):
            self.aborted.add(victim := req_ids[int(share * len(req_ids))])
            self._scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)

    def edit_policy(self, text):
        if self._has_plugin:
            self.engine.set_policy(text)

    def fail(self, failures):
        self._worker.failures += failures
        self.was_short_of_memory = True

    def set_headroom(self, num_bytes):
        self._worker.headroom, self.was_short_of_memory = num_bytes, True

    def change_weights(self, is_announced):
        self._worker.weights += 1
        # Only a call to the workers can change a sealed engine's model.
        if self._has_plugin and (
            is_announced or self._scheduler.lender.trust.is_sealed
        ):
            self._scheduler.model_changed()

    def reset_prefix_cache(self, preempts):
        self._scheduler.reset_prefix_cache(reset_running_requests=preempts)

    def lose_a_step(self):
        self.engine.lose_a_step()

    def pause(self, state):
        self._worker.headroom = 1 << 30
        self._scheduler.set_pause_state(state)
        self.engine.run()
        self.change_weights(is_announced=True)
        self._scheduler.set_pause_state(PauseState.UNPAUSED)

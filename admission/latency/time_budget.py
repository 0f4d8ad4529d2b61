"""How much prefill a step may take while requests are decoding."""

import logging
from bisect import bisect_left
from functools import reduce
from typing import NamedTuple

from admission.latency.step_time import StepTimes
from admission.latency.work import Work, prefill_work

logger = logging.getLogger("vllm.admission")

# Prefill goes on under a target that cannot be met: a step may always take this
# many tokens, and as many more as make it only this much longer.
FLOOR_TOKENS = 16
FLOOR_SLACK = 1.1
# A target counts as out of reach once this many steps in a row have missed it.
MAX_MISSES = 32
# Steps that only decode are all alike, and would crowd the others out of the model.
DECODE_SAMPLE_INTERVAL = 16


class Cut(NamedTuple):
    """The prefill tokens that a request wants in one step."""

    position: int
    num_tokens: int
    # The prompt's rows that are to be scored, in this cut or not.
    rows: range = range(0)
    top_k: int = 0
    borrowed_rows: int = 0

    def work(self, num_tokens: int) -> Work:
        return prefill_work(self.position, num_tokens, *self[2:])


class Allowance:
    """Grants one step's time to prefill cuts, first come first served."""

    def __init__(self, times: StepTimes, decodes: Work, target_seconds: float) -> None:
        times.refresh(target_seconds)
        # Whether a cut has been cut short, so that none after it will fit.
        self.is_spent = False
        self._times = times
        self._work = decodes
        self._seconds = target_seconds / times.margin

    def tokens_for(self, cut: Cut, min_tokens: int = 1) -> int:
        """The tokens that the cut could have; 0 if it must wait for a later step.

        `min_tokens` is the smallest cut that the model can take.
        """
        if self.is_spent or not cut.num_tokens:
            return 0
        times, before, wanted = self._times, self._work, cut.num_tokens
        assured = 0
        if not before.prefill_tokens:
            assured = min(wanted, max(min_tokens, FLOOR_TOKENS))
            floor = before.plus(cut.work(min(wanted, FLOOR_TOKENS)))
            self._seconds = max(self._seconds, FLOOR_SLACK * times.seconds(floor))

        def is_too_much(num_tokens: int) -> bool:
            work = before.plus(cut.work(num_tokens))
            return not times.knows(work) or times.seconds(work) > self._seconds

        if not is_too_much(wanted):
            return wanted
        fitting = bisect_left(range(1, wanted), True, key=is_too_much)
        return max(assured, fitting if fitting >= min_tokens else 0)

    def grant(self, cut: Cut, num_tokens: int, took_the_rest: bool) -> None:
        self.is_spent |= took_the_rest
        if num_tokens:
            self._work = self._work.plus(cut.work(num_tokens))


class TimeBudget:
    """Keeps the gap between decoding requests' tokens under a target.

    A step is `allowance` if it has prefill to limit, then `launch`, then `finish`.
    Only steps that run while some request is decoding are limited or timed.
    """

    def __init__(
        self, target_seconds: float, enforcing: bool = True, steps_per_token: int = 1
    ) -> None:
        self.target_seconds = target_seconds
        self._enforcing = enforcing
        # A token passes through each stage of a pipeline, which takes a step each.
        self._steps_per_token = steps_per_token
        self._times = StepTimes()
        self._in_flight: dict[int, Work] = {}
        self._finished_at: float | None = None
        self._last_cut = Cut(0, 0)
        self._decode_steps = self._misses = 0
        self._warned_of_target: float | None = None

    @property
    def is_out_of_reach(self) -> bool:
        return self._misses >= MAX_MISSES

    def allowance(self, decodes: Work) -> Allowance:
        return Allowance(self._times, decodes, self._step_seconds)

    def token_limit(self, decodes: Work, most_tokens: int) -> int:
        """What a step would now allow a long prompt like the last one."""
        position, _, rows, top_k, _ = self._last_cut
        rows = range(position + most_tokens if position in rows else 0)
        cut = Cut(position, most_tokens, rows, top_k)
        return self.allowance(decodes).tokens_for(cut)

    def launch(self, step_id: int, decodes: Work, cuts: list[Cut]) -> None:
        works = (cut.work(cut.num_tokens) for cut in cuts)
        self._in_flight[step_id] = reduce(Work.plus, works, decodes)
        if cuts:
            self._last_cut = cuts[-1]

    def finish(self, step_id: int, now: float) -> float | None:
        """Any step's output has arrived. Returns the gap that decodes saw, if any."""
        if (returned := self._in_flight.pop(step_id, None)) is None:
            self._finished_at = None
            return None
        since, self._finished_at = self._finished_at, now
        if since is None or now <= since:
            return None
        launched = next(reversed(self._in_flight.values()), returned)
        only_decodes = not (returned.prefill_tokens or launched.prefill_tokens)
        self._decode_steps += only_decodes
        if not only_decodes or self._decode_steps % DECODE_SAMPLE_INTERVAL == 1:
            self._times.observe(returned, launched, now - since)

        if now - since <= self._step_seconds:
            self._misses = 0
        elif self._enforcing or only_decodes:  # unlimited prefill proves nothing
            self._count_miss(now - since)
        return (now - since) * self._steps_per_token

    def note_nobody_decoding(self) -> None:
        self._misses = 0

    @property
    def _step_seconds(self) -> float:
        return self.target_seconds / self._steps_per_token

    def _count_miss(self, seconds: float) -> None:
        self._misses += 1
        if self.is_out_of_reach and self._warned_of_target != self.target_seconds:
            self._warned_of_target = self.target_seconds
            logger.warning(
                "vllm-admission: latency.max_token_gap is %g s, but tokens come %.3g s "
                "apart with the least prefill that keeps prompts moving; raise it, or "
                "lower --max-num-seqs",
                self.target_seconds,
                seconds * self._steps_per_token,
            )

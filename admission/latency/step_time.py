"""Seconds for a step, learnt from the steps that an engine has run."""

from collections import deque
from operator import mul

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from admission.latency.work import Work

# A small amount of each kind of work. A step may do this much before any step
# has been timed, and prices are fitted in these units.
SMALL_WORK = Work(1, 1, 64, 64 * 2048, 64, 64, 64 * 8192, 64 * 256, 16, 64 * 2048)
# Prices hold only near the steps that they came from: small steps all take about
# the same time, which says nothing of large ones. But twice the work never takes
# over twice the time, so a step may grow as far as that keeps it on target.
MIN_GROWTH, MAX_GROWTH = 1.05, 2.0

WINDOW_STEPS = 256
HALF_LIFE_STEPS = 64
REFIT_INTERVAL_STEPS = 8
# How firmly a price stays as it was when recent steps say little about it.
INERTIA = 0.003
# The median of this many steps follows a device that slows, but not one stall.
PACE_STEPS = 5
# A smaller change of pace is noise, and following it would only shake the limit.
PACE_NOISE = 0.1
# Steps whose prefill differs by less than this factor count as alike.
ALIKE = 1.4
# The margin covers this share of steps.
COVERED_SHARE = 0.98
MAX_MARGIN = 1.5

_UNITS = np.array(SMALL_WORK, float)
_WEIGHTS = 0.5 ** (np.arange(WINDOW_STEPS)[::-1] / HALF_LIFE_STEPS)


class StepTimes:
    """A linear model of a step's time, fitted to the gaps between steps' outputs.

    Under async scheduling a gap has two steps in it: the one that returns, and a
    later one that is launched. The first sets the gap where the device is the
    bottleneck, and the second where the host is. Both are fitted, and the better
    fit is used.
    """

    def __init__(self) -> None:
        # Nearly all steps take less than this many times their `seconds`.
        self.margin = 1.0
        self._prices = [0.0] * len(SMALL_WORK)
        self._pace = 1.0
        self._most_work = SMALL_WORK
        self._fits = np.zeros((2, len(SMALL_WORK)))
        self._best_fit = 0
        self._works = np.zeros((2, WINDOW_STEPS, len(SMALL_WORK)))
        self._gaps = np.zeros(WINDOW_STEPS)
        self._recent: deque[tuple[int, tuple[Work, Work]]] = deque(maxlen=PACE_STEPS)
        self._num_seen = self._num_fitted = 0
        self._has_outgrown_fit = False

    def seconds(self, work: Work) -> float:
        """The usual time of such a step, as of the last `refresh`."""
        return self._pace * self._priced(work)

    def knows(self, work: Work, share: float = 1.0) -> bool:
        """Whether steps with nearly this much prefill have been timed lately."""
        most = self._most_work
        return (
            work.plain_tokens <= share * most.plain_tokens
            and work.scored_tokens <= share * most.scored_tokens
            and work.attended <= share * most.attended
            and work.top_logprobs <= share * most.top_logprobs
            and work.cuts <= share * most.cuts
            and work.borrowed_logprobs <= share * most.borrowed_logprobs
        )

    def observe(self, returned: Work, launched: Work, gap_seconds: float) -> None:
        slot = self._num_seen % WINDOW_STEPS
        self._works[:, slot] = returned, launched
        self._gaps[slot] = gap_seconds
        self._recent.append((slot, (returned, launched)))
        self._num_seen += 1
        self._has_outgrown_fit |= not self.knows(returned, share=0.9)

    def refresh(self, target_seconds: float) -> None:
        """Take in what has been observed. Steps with no prefill need not pay for it."""
        self._read_pace()
        if abs(self._pace - 1) > 2 * PACE_NOISE and self._recent_steps_are_alike():
            self._restate_at_new_pace()
        unfitted = self._num_seen - self._num_fitted
        is_learning = self._has_outgrown_fit or self._num_seen < HALF_LIFE_STEPS
        if unfitted >= (1 if is_learning else REFIT_INTERVAL_STEPS):
            self._fit(target_seconds)

    def _priced(self, work: Work) -> float:
        return sum(map(mul, self._prices, work))

    def _read_pace(self) -> None:
        if len(self._recent) == PACE_STEPS:
            ratios = sorted(
                self._gaps[slot] / max(self._priced(works[self._best_fit]), 1e-6)
                for slot, works in self._recent
            )
            pace = float(ratios[PACE_STEPS // 2])
            self._pace = pace if abs(pace - 1) > PACE_NOISE else 1.0

    def _recent_steps_are_alike(self) -> bool:
        tokens = [returned.prefill_tokens for _, (returned, _) in self._recent]
        return max(tokens) <= ALIKE * min(tokens)

    def _restate_at_new_pace(self) -> None:
        """The same work has begun to take another time, so the device has changed.

        Left as they were, the older steps would pass for an effect of their size.
        """
        is_older = np.ones(WINDOW_STEPS, bool)
        is_older[[slot for slot, _ in self._recent][PACE_STEPS // 2 :]] = False
        self._gaps[is_older] *= self._pace
        self._fits *= self._pace
        self._prices = [price * self._pace for price in self._prices]
        self._pace = 1.0

    def _fit(self, target_seconds: float) -> None:
        count = min(self._num_seen, WINDOW_STEPS)
        slots = np.arange(self._num_seen - count, self._num_seen) % WINDOW_STEPS
        works, gaps = self._works[:, slots] / _UNITS, self._gaps[slots]
        weights = _WEIGHTS[-count:]

        errors, ratios = [], []
        for amounts, prices in zip(works, self._fits, strict=True):
            prices[:] = _refitted(prices, amounts, gaps, weights)
            ratios.append(gaps / np.maximum(amounts @ prices, 1e-6))
            errors.append(weights @ np.minimum(abs(ratios[-1] - 1), 1))
        self._best_fit = int(errors[1] < errors[0])
        self._prices = (self._fits[self._best_fit] / _UNITS).tolist()
        self.margin = _margin(ratios[self._best_fit])
        self._read_pace()

        usual = gaps / np.minimum(ratios[self._best_fit] / self._pace, 1) * self.margin
        growth = np.clip(target_seconds / usual, MIN_GROWTH, MAX_GROWTH) * weights
        most = np.maximum((works[0] * growth[:, None]).max(axis=0), 1) * _UNITS
        self._most_work = Work._make(most.astype(int).tolist())
        self._num_fitted, self._has_outgrown_fit = self._num_seen, False


def _refitted(
    prices: np.ndarray, amounts: np.ndarray, gaps: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Weighted least squares that stays near `prices`, with no price below zero."""
    # Relative to the larger of gap and prediction, an error is at most 1, so
    # neither a stall nor the burst of outputs after it can pull the fit far.
    weights = weights / np.maximum(gaps, amounts @ prices) ** 2
    inertia = INERTIA * weights.sum()
    weighted = amounts.T * weights
    matrix = weighted @ amounts + inertia * np.eye(len(prices))
    wanted = weighted @ gaps + inertia * prices
    while (fitted := np.linalg.solve(matrix, wanted)).min() < 0:
        worst = fitted.argmin()  # pin it to zero, and solve for the others again
        matrix[worst] = matrix[:, worst] = wanted[worst] = 0
        matrix[worst, worst] = 1
    return fitted


def _margin(ratios: np.ndarray) -> float:
    """From each step's time over its prediction, at the pace of the steps before."""
    if len(ratios) < 2 * PACE_STEPS:
        return 1.0
    paces = np.sort(sliding_window_view(ratios[:-1], PACE_STEPS))[:, PACE_STEPS // 2]
    paces[abs(paces - 1) <= PACE_NOISE] = 1
    surprises = np.sort(ratios[PACE_STEPS:] / paces)
    # Never the largest, which may be a stall that no limit would have prevented.
    covered = min(int(COVERED_SHARE * len(surprises)), len(surprises) - 2)
    return min(max(float(surprises[covered]), 1.0), MAX_MARGIN)

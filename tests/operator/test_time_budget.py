"""The time budget, in a seeded simulation whose step times follow an H100's."""

import functools
import logging
from dataclasses import replace

import numpy as np
import pytest

from admission.latency.time_budget import FLOOR_TOKENS, Cut, TimeBudget, logger
from admission.latency.work import decode_work
from benchmarks.simulation import (
    FLOODS,
    H100_06B,
    H100_8B,
    Flood,
    best_fixed_rate,
    simulate,
    sweep,
)

SCORED = FLOODS["scored"]
DECODES = decode_work(16, 16_000)
CASES = [(H100_8B, target) for target in (0.03, 0.05, 0.1)] + [
    (H100_06B, target) for target in (0.02, 0.025, 0.04)
]
cached_sweep = functools.cache(sweep)


@pytest.mark.parametrize(
    ("tokens", "p50", "rate"),
    [
        (112, 0.020, 5600),
        (240, 0.023, 10_300),
        (496, 0.024, 19_600),
        (1024, 0.037, 27_500),
        (8176, 0.230, 35_800),
    ],
)
def test_the_simulated_device_matches_the_measured_one(tokens, p50, rate):
    run = simulate(H100_8B, SCORED, tokens, steps=200)
    assert np.median(run.gaps) == pytest.approx(p50, rel=0.05)
    assert run.tokens_per_second == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize("flood", [*FLOODS.values(), Flood(100_000, 0)], ids=str)
@pytest.mark.parametrize(("device", "target"), CASES, ids=[*"abcdef"])
def test_the_gap_is_held_at_the_best_fixed_limits_throughput(device, target, flood):
    run = simulate(device, flood, TimeBudget(target))
    assert run.p99 <= 1.2 * target
    best = best_fixed_rate(cached_sweep(device, flood), run.p99)
    assert run.tokens_per_second >= 0.9 * best


@pytest.mark.parametrize("at", [0, 3, 200])
def test_one_stall_costs_no_throughput_after_it(at):
    calm = simulate(H100_8B, SCORED, TimeBudget(0.05), 300)
    stalled = simulate(
        H100_8B, SCORED, TimeBudget(0.05), 300, slowdown=lambda s: 1 + 99 * (s == at)
    )
    after = slice(max(at + 3, 30), at + 80)
    assert stalled.tokens[after].sum() >= 0.9 * calm.tokens[after].sum()
    assert stalled.gaps[after].max() <= 1.2 * 0.05


def test_a_card_that_slows_is_followed_down_and_up_again():
    def slowdown(step):
        return 1.6 if 200 <= step < 500 else 1

    run = simulate(H100_8B, SCORED, TimeBudget(0.06), 900, slowdown=slowdown)
    assert run.gaps[206:].max() <= 1.2 * 0.06
    assert run.tokens[800:].mean() == pytest.approx(run.tokens[100:200].mean(), rel=0.1)


def test_plain_steps_do_not_make_costly_scoring_look_cheap():
    budget = TimeBudget(0.05)
    device = replace(H100_8B, scored_row=100e-6)
    simulate(device, FLOODS["plain"], budget, 300)
    run = simulate(device, SCORED, budget, 300)
    # At the plain prompts' limit, the first scored steps would take 180 ms.
    assert run.gaps.max() <= 1.5 * 0.05
    assert run.p99 <= 1.2 * 0.05


def test_a_new_target_applies_within_a_few_steps():
    budget = TimeBudget(0.1)
    simulate(H100_8B, SCORED, budget, 200)
    budget.target_seconds = 0.04
    assert simulate(H100_8B, SCORED, budget, 200).gaps[5:].max() <= 1.2 * 0.04


def test_an_impossible_target_is_logged_once_and_prefill_moves(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.WARNING, logger.name)
    budget = TimeBudget(0.005)
    run = simulate(H100_8B, SCORED, budget, 300)
    assert run.tokens.min() >= FLOOR_TOKENS
    assert budget.is_out_of_reach
    (message,) = caplog.messages
    assert "latency.max_token_gap is 0.005 s" in message

    budget.target_seconds = 0.05
    simulate(H100_8B, SCORED, budget, 50)
    assert not budget.is_out_of_reach


def test_observing_learns_the_limit_from_steps_that_have_none():
    budget, cut = TimeBudget(0.05, enforcing=False), Cut(0, 4000, range(4000), 1)
    for step in range(100):
        budget.launch(step, DECODES, [cut])
        budget.finish(step, 0.117 * step)
    assert 1000 < budget.token_limit(DECODES, 8192) < 2000  # the truth is 1,500
    assert not budget.is_out_of_reach


def test_a_cut_is_never_cut_below_what_the_model_can_take():
    allowance = TimeBudget(0.05).allowance(DECODES)
    assert allowance.tokens_for(Cut(0, 1000), min_tokens=500) == 500
    allowance.grant(Cut(0, 1000), 500, took_the_rest=False)
    assert allowance.tokens_for(Cut(0, 1000), min_tokens=500) == 0


def test_only_what_is_granted_is_charged():
    allowance, cut = TimeBudget(0.05).allowance(DECODES), Cut(0, 1000)
    assert [allowance.tokens_for(cut) for _ in range(2)] == [64, 64]
    allowance.grant(cut, 40, took_the_rest=False)
    assert allowance.tokens_for(cut) == 24
    allowance.grant(cut, 24, took_the_rest=True)
    assert allowance.is_spent

import random

import pytest

from admission.controller.host_gate import PATIENCE_SECONDS, Booking, HostGate
from admission.metrics.tally import Tally
from admission.policy import Policy

LATE = PATIENCE_SECONDS + 1
MIB = 2**20


def policy(budget=None, max_wait=None, mode="enforce"):
    memory = {} if budget is None else {"host_budget": budget * MIB}
    return Policy.model_validate(
        {"mode": mode, "memory": memory, "queue": {"max_wait": max_wait}}
    )


def make_gate(servers=1, **keys):
    """On a machine with 400 MiB free, so that `auto` is 100."""
    tally = Tally()
    return HostGate(policy(**keys), 400 * MIB, tally, servers), tally


def enter(gate, mib, now=0.0, expected=0, priority=0):
    booking = Booking(mib * MIB, expected * MIB, priority)
    gate.enter(booking, now)
    return booking


def drained(tally):
    return {(name, *labels): values for name, labels, values in tally.drain()}


def test_a_call_waits_for_room_and_is_counted_once():
    gate, tally = make_gate()
    first, second = enter(gate, 60), enter(gate, 60, now=1)
    gate.review(2)
    assert gate.waiting == [second]
    gate.leave(first, 4)
    assert gate.holds(second)
    assert drained(tally) == {
        ("decisions", "defer", "enforce"): [1],
        ("defer_seconds",): [3],
        ("host_bytes",): [60 * MIB],
    }


def test_auto_is_divided_among_servers():
    gate, _ = make_gate(servers=2)
    assert [gate.holds(enter(gate, 25)) for _ in range(3)] == [True, True, False]


def test_above_auto_a_call_runs_alone_and_above_the_machine_it_is_refused():
    gate, _ = make_gate()
    small, large = enter(gate, 1), enter(gate, 400)
    assert not gate.holds(large)
    gate.leave(small, 1)
    assert gate.holds(large)
    assert not gate.holds(enter(gate, 1, now=1))

    refusal = enter(gate, 401).refusal
    assert not refusal.retryable
    assert f"({401 * MIB} bytes)" in refusal.message
    assert f"({400 * MIB} bytes) is available" in refusal.message


def test_a_guess_refuses_only_against_a_budget_that_was_set():
    assert enter(make_gate()[0], 1, expected=900).refusal is None
    refusal = enter(make_gate(budget=50)[0], 1, expected=51).refusal
    assert "memory.host_budget" in refusal.message


def test_others_pass_a_waiter_until_they_would_delay_it():
    gate, _ = make_gate()
    holder, waiter = enter(gate, 40), enter(gate, 80, now=0.1)
    early = enter(gate, 30, now=1)
    assert gate.holds(early)
    gate.leave(early, 2)
    harmless, harmful = enter(gate, 20, now=LATE), enter(gate, 20, now=LATE)
    assert (gate.holds(harmless), gate.holds(harmful)) == (True, False)
    gate.leave(holder, LATE)
    assert gate.holds(waiter)


def test_priority_comes_before_age():
    gate, _ = make_gate()
    holder, old = enter(gate, 60), enter(gate, 90, priority=1)
    urgent, idle = enter(gate, 90, now=1), enter(gate, 30, now=1, priority=2)
    assert gate.waiting == [urgent, old, idle]
    gate.leave(holder, 2)
    assert gate.waiting == [old, idle]


def test_a_wait_ends_at_max_wait():
    gate, tally = make_gate(max_wait=2)
    enter(gate, 70)
    waiter = enter(gate, 70)
    gate.review(1.9)
    assert waiter.refusal is None
    gate.review(2)
    assert waiter.refusal.retryable
    assert f"({30 * MIB} bytes) is available" in waiter.refusal.message
    assert not gate.waiting
    assert drained(tally)["refusals", "wait_limit", "enforce"] == [1]


def test_a_new_policy_reaches_the_waiters():
    gate, _ = make_gate()
    enter(gate, 70)
    large, small = enter(gate, 300), enter(gate, 70)
    gate.policy = policy(budget=200)
    gate.review(LATE)
    assert large.refusal.reason == "host_memory"
    assert gate.holds(small)


def test_growth_overdraws_the_budget_but_not_the_machine():
    gate, _ = make_gate()
    first, second = enter(gate, 10), enter(gate, 10)
    first.needed_bytes = second.needed_bytes = 300 * MIB
    gate.grow(first)
    gate.grow(second)
    assert (first.refusal, second.refusal.retryable) == (None, True)
    assert gate.held_bytes == 310 * MIB


def test_observing_holds_everything_and_counts():
    gate, tally = make_gate(budget=50, mode="observe")
    assert all(gate.holds(enter(gate, mib)) for mib in (40, 40, 90))
    assert drained(tally) == {
        ("decisions", "defer", "observe"): [1],
        ("decisions", "refuse", "observe"): [1],
        ("refusals", "host_memory", "observe"): [1],
        ("host_bytes",): [170 * MIB],
    }


@pytest.mark.parametrize("seed", range(5))
def test_under_endless_arrivals_the_budget_holds_and_nothing_starves(seed):
    rng, (gate, _) = random.Random(seed), make_gate()
    ends, longest_wait = {}, 0
    for now in range(2000):
        if len(gate.waiting) < 4:
            ends[enter(gate, rng.choice([1, 1, 1, 5, 30, 90, 350]), now)] = None
        for booking, end in list(ends.items()):
            if end == now or (not gate.holds(booking) and rng.random() < 0.01):
                gate.leave(booking, now)
                del ends[booking]
        held = [booking for booking in ends if gate.holds(booking)]
        ends |= {t: now + rng.randint(1, 10) for t in held if ends[t] is None}
        assert gate.held_bytes == sum(booking.needed_bytes for booking in held)
        assert gate.held_bytes <= 100 * MIB or len(held) == 1
        longest_wait = max([longest_wait, *(now - t.arrived_at for t in gate.waiting)])
    assert 0 < longest_wait <= PATIENCE_SECONDS + 4 * 11
    for booking in ends:
        gate.leave(booking, 2000)
    assert (gate.held_bytes, gate.waiting) == (0, [])

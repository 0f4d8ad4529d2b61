import random
from dataclasses import dataclass

import pytest

from admission.controller.host_gate import STALL_SECONDS, HostGate
from admission.metrics.tally import Tally
from admission.policy import Policy

MIB = 2**20


@dataclass(eq=False)
class Call:
    needed_bytes: int
    priority: int = 0
    sending_since: float | None = None
    refusal = None
    disconnected = False

    def wake(self):
        pass

    def disconnect(self):
        self.disconnected = True


def policy(budget=None, max_wait=None, mode="enforce"):
    memory = {} if budget is None else {"host_budget": budget * MIB}
    return Policy.model_validate(
        {"mode": mode, "memory": memory, "queue": {"max_wait": max_wait}}
    )


def make_gate(servers=1, free=lambda: 400 * MIB, **keys):
    """On a machine with 400 MiB free, so that `auto` is 100."""
    tally = Tally()
    return HostGate(policy(**keys), free, tally, servers), tally


def enter(gate, mib, now=0.0, priority=0):
    call = Call(mib * MIB, priority)
    gate.enter(call, now)
    return call


def drained(tally):
    return {(name, *labels): values for name, labels, values in tally.drain()}


def test_a_call_waits_for_room_and_is_counted_once():
    gate, tally = make_gate(budget=100)
    first, second = enter(gate, 60), enter(gate, 60, now=1)
    gate.review(2)
    assert drained(tally) == {
        ("decisions", "defer", "enforce"): [1],
        ("waiting_calls",): [1],
        ("host_bytes",): [60 * MIB],
    }
    gate.leave(first, 4)
    assert gate.holds(second)
    assert drained(tally) == {
        ("defer_seconds",): [3],
        ("waiting_calls",): [0],
        ("host_bytes",): [60 * MIB],
    }


def test_a_budget_is_divided_among_servers_and_one_call_may_take_it_all():
    gate, _ = make_gate(servers=2, budget=100)
    assert [gate.holds(enter(gate, 25)) for _ in range(3)] == [True, True, False]
    gate, _ = make_gate(servers=2, budget=100)
    assert [gate.holds(enter(gate, mib)) for mib in (100, 1)] == [True, False]


def test_one_large_call_runs_beside_small_ones_and_the_machine_is_the_limit():
    gate, _ = make_gate()
    held = [gate.holds(enter(gate, mib)) for mib in (1, 290, 101, 99, 1)]
    assert held == [True, True, False, True, False]
    refusal = enter(gate, 401).refusal
    assert not refusal.retryable
    assert "401 MiB of host memory, and 400 MiB is available" in refusal.message
    assert "host_budget" not in refusal.message
    assert "memory.host_budget" in enter(make_gate(budget=50)[0], 51).refusal.message


@pytest.mark.parametrize("budget", [None, 100])
def test_a_waiting_call_never_blocks_one_that_fits(budget):
    gate, _ = make_gate(budget=budget)
    enter(gate, 27)
    waiters = [enter(gate, budget or 400, priority=-1) for _ in range(200)]
    gate.review(3600)
    assert gate.holds(enter(gate, 50, now=3600))
    assert gate.waiting == waiters


def test_priority_comes_before_age():
    gate, _ = make_gate(budget=100)
    holder, old = enter(gate, 60), enter(gate, 90, priority=1)
    urgent, idle = enter(gate, 90, now=1), enter(gate, 50, now=1, priority=2)
    assert gate.waiting == [urgent, old, idle]
    gate.leave(holder, 2)
    assert gate.waiting == [old, idle]


def test_a_wait_ends_at_max_wait():
    gate, tally = make_gate(budget=100, max_wait=2)
    enter(gate, 70)
    waiter = enter(gate, 70)
    gate.review(1.9)
    assert waiter.refusal is None
    gate.review(2)
    assert waiter.refusal.retryable
    assert "other calls hold 70 MiB of the 100 MiB" in waiter.refusal.message
    assert not gate.waiting
    assert drained(tally)["refusals", "wait_limit", "enforce"] == [1]


def test_a_new_policy_reaches_the_waiters():
    gate, _ = make_gate(budget=300)
    enter(gate, 250)
    large, small = enter(gate, 300), enter(gate, 70)
    gate.policy = policy(budget=290)
    gate.review(1)
    assert (large.refusal.reason, gate.waiting) == ("host_memory", [small])
    gate.policy = policy(budget=320)
    gate.review(2)
    assert gate.holds(small)


def test_the_gate_follows_the_machine_but_not_what_its_own_calls_take():
    readings = iter([400, 100, 50, 800])
    gate, _ = make_gate(free=lambda: next(readings) * MIB)
    first = enter(gate, 300)
    assert gate.holds(enter(gate, 100, now=2))  # `first` has filled its 300
    gate.leave(first, 3)
    assert "150 MiB is available" in enter(gate, 200, now=4).refusal.message
    assert gate.holds(enter(gate, 600, now=6))


def test_growth_overdraws_the_budget_but_not_the_machine():
    gate, _ = make_gate()
    first, second = enter(gate, 10), enter(gate, 10)
    first.needed_bytes = second.needed_bytes = 300 * MIB
    gate.grow(first, 0)
    gate.grow(second, 0)
    assert (first.refusal, second.refusal.retryable) == (None, True)
    assert gate.held_bytes == 310 * MIB


def test_a_stalled_reader_is_disconnected_only_if_that_lets_a_call_in():
    gate, _ = make_gate(budget=100)
    small, large, reading = (enter(gate, mib) for mib in (1, 40, 50))
    small.sending_since = large.sending_since = 0
    enter(gate, 60)
    gate.review(STALL_SECONDS)
    assert not large.disconnected
    waiter = enter(gate, 45)
    gate.review(STALL_SECONDS - 1)
    assert not large.disconnected
    gate.review(STALL_SECONDS)
    gate.leave(large, STALL_SECONDS)
    gate.review(STALL_SECONDS + 1)
    assert gate.holds(waiter)
    assert [c.disconnected for c in (small, large, reading)] == [False, True, False]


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
def test_under_endless_arrivals_auto_holds_and_nothing_starves(seed):
    rng, (gate, _) = random.Random(seed), make_gate()
    ends, longest_wait = {}, 0
    for now in range(2000):
        if len(gate.waiting) < 4:
            ends[enter(gate, rng.choice([1, 1, 1, 5, 30, 90, 300]), now)] = None
        for call, end in list(ends.items()):
            if end == now or (not gate.holds(call) and rng.random() < 0.01):
                gate.leave(call, now)
                del ends[call]
        held = [call for call in ends if gate.holds(call)]
        ends |= {call: now + rng.randint(1, 10) for call in held if ends[call] is None}
        sizes = sorted(call.needed_bytes for call in held)
        assert gate.held_bytes == sum(sizes) <= 400 * MIB
        assert sum(sizes[:-1]) <= 100 * MIB
        longest_wait = max([longest_wait, *(now - c.arrived_at for c in gate.waiting)])
    # Each of the three calls ahead, and the one that holds, stays at most 10.
    assert 0 < longest_wait <= 4 * 11
    for call in ends:
        gate.leave(call, 2000)
    assert (gate.held_bytes, gate.waiting) == (0, [])

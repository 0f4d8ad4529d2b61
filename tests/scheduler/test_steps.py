"""Step tables: the tokens that each request gets, on vLLM's real scheduler."""

import pytest
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.v1.request import Request, RequestStatus

from tests.support import plain, random_tokens, scoring
from tests.support.bare import BareEngine, scheduler_for
from tests.support.bare_worker import true_scores

ROWS_100 = "scoring: {max_rows_per_step: 100}\n"
A, B = random_tokens(250, seed=1), random_tokens(120, seed=2)


def run(engine):
    steps = engine.run()
    engine.assert_at_rest()
    return steps


def test_a_prompt_is_split_while_others_pass():
    engine = BareEngine(ROWS_100)
    engine.add("a", A, scoring())
    engine.add("b", B, scoring())
    engine.add("plain", A[::-1], plain(2))
    assert run(engine) == [
        {"a": 100, "plain": 250},
        {"a": 100, "plain": 1},
        {"a": 50},
        {"b": 100},
        {"b": 20},
    ]
    assert engine.scores == {"a": (true_scores(A), 1), "b": (true_scores(B), 1)}
    counts = engine.counts()
    assert [counts["decisions", act] for act in ("admit", "split", "defer")] == [
        3,
        2,
        1,
    ]


def test_prompts_of_one_call_finish_in_turn():
    engine = BareEngine(ROWS_100)
    for req_id, prompt in ("a", A), ("b", B):
        engine.add(req_id, prompt, scoring(), arrival_time=1.0)
    assert [list(step) for step in run(engine)] == [["a"]] * 3 + [["b"]] * 2


def test_rows_that_nobody_asked_for_do_not_count():
    engine = BareEngine(ROWS_100)
    engine.add("a", A, scoring(prompt_logprob_start=140))
    assert run(engine) == [{"a": 240}, {"a": 10}]
    assert engine.scores["a"][0] == true_scores(A)[140:]


def test_a_higher_priority_takes_the_rows_from_a_running_prompt():
    engine = BareEngine(ROWS_100, scheduling_policy="priority")
    engine.add("low", A, scoring(), priority=5)
    assert engine.step() == {"low": 100}
    engine.add("high", B, scoring(), priority=0)
    assert run(engine) == [{"low": 100}, {"high": 100}, {"low": 50, "high": 20}]


def test_a_stream_of_higher_priorities_starves_nobody():
    engine = BareEngine(ROWS_100, scheduling_policy="priority")
    engine.add("low", A, scoring(), priority=5)
    for step in range(20):
        engine.add(f"high {step}", random_tokens(101, seed=step + 9), scoring())
        engine.step()
    assert "low" in engine.finished


def test_a_prompt_that_cannot_be_split_is_deferred_whole_or_refused():
    options = {"enable_chunked_prefill": False, "max_model_len": 512}
    engine = BareEngine("memory: {budget: 1MiB}", **options)
    engine.add("a", A, scoring(100))
    engine.add("b", A[::-1], scoring(100))
    engine.add("wide", B, scoring(2000))
    assert run(engine) == [{"a": 250}, {"b": 250}]
    error = engine.errors["wide"]
    assert (error.code, error.retryable) == ("validation_error", False)
    assert "1 MiB is available" in error.message
    assert "raise memory.budget" in error.message


def test_a_result_larger_than_the_machine_is_refused_with_no_gate(monkeypatch):
    monkeypatch.setattr("admission.headroom.free_host_bytes", lambda: 2 << 20)
    engine = BareEngine()
    engine.add("wide", A, scoring(1000))
    engine.add("narrow", A, scoring(100))
    assert run(engine) == [{"narrow": 250}]
    assert "host memory, and 2 MiB is available" in engine.errors["wide"].message
    assert engine.counts()["refusals", "host_memory"] == 1


def test_waiting_past_the_limit_is_a_503_before_any_prefill():
    engine = BareEngine(ROWS_100 + "queue: {max_wait: 0}")
    engine.add("a", A, scoring())
    engine.add("b", B, scoring())
    assert run(engine) == [{"a": 100}, {"a": 100}, {"a": 50}]
    assert engine.errors["b"].retryable
    assert "scoring.max_rows_per_step" in engine.errors["b"].message
    assert "memory" not in engine.errors["b"].message


def test_waiting_too_long_for_memory_says_so():
    engine = BareEngine("memory: {budget: 1MiB}\nqueue: {max_wait: 0}")
    engine.add("a", A, scoring(1000))
    engine.add("b", B, scoring(1000))
    run(engine)
    assert "of the 1 MiB that a step may use" in engine.errors["b"].message


def test_siblings_in_one_step_compute_their_prefix_once():
    engine = BareEngine()
    for choice in range(3):
        engine.add(str(choice), [*A, choice], scoring())
    assert run(engine) == [{"0": 251, "1": 11, "2": 11}]
    assert engine.counts()["scored_rows", "computed"] == 250 + 2


def test_a_sibling_waits_without_a_503_and_lets_others_pass():
    engine = BareEngine(ROWS_100 + "queue: {max_wait: 0}")
    engine.add("first", [*A, 1], scoring())
    engine.add("second", [*A, 2], scoring())
    engine.add("plain", B, plain(1))
    assert run(engine) == [
        {"first": 100, "plain": 120},
        {"first": 100},
        {"first": 51},
        {"second": 11},
    ]
    assert engine.scores["second"][0] == true_scores([*A, 2])


@pytest.mark.parametrize(
    "change", [{"params": scoring(2)}, {"cache_salt": "s"}, {"priority": -1}], ids=str
)
def test_it_does_not_wait_for_a_sibling_that_is_no_use(change):
    engine = BareEngine(long_prefill_token_threshold=32, scheduling_policy="priority")
    engine.add("first", A, scoring())
    engine.add("other", B, plain(1))
    engine.step()
    engine.add("second", A, **{"params": scoring()} | change)
    assert "second" in engine.step()


@pytest.mark.parametrize("fate", ["aborted", "preempted"])
def test_it_goes_on_when_the_sibling_does_not(fate):
    engine = BareEngine(ROWS_100)
    engine.add("first", A, scoring())
    engine.add("second", A, scoring())
    assert engine.step() == {"first": 100}
    if fate == "aborted":
        engine.scheduler.finish_requests("first", RequestStatus.FINISHED_ABORTED)
    else:
        engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0.0)
    run(engine)
    assert engine.scores["second"][0] == true_scores(A)
    assert engine.computed_tokens < 1.2 * len(A)


def test_a_step_looks_at_few_of_many_waiting_siblings():
    engine, looks = BareEngine(ROWS_100), []
    for number in range(2000):
        engine.add(str(number), A, scoring())
    look = engine.scheduler._handle_blocked_waiting_request
    engine.scheduler._handle_blocked_waiting_request = lambda r: (
        looks.append(r) or look(r)
    )
    engine.step()
    assert len(looks) < 300


def test_plain_steps_carry_no_plan():
    engine = BareEngine()
    engine.add("a", B, plain(100))
    while engine.step():
        assert engine.last_plan is None


def test_a_hand_made_config_with_no_worker_is_bounded_by_the_budget(
    models, tmp_path, monkeypatch
):
    (tmp_path / "policy.yaml").write_text("memory: {budget: 1MiB}")
    monkeypatch.setenv("ADMISSION_POLICY", str(tmp_path / "policy.yaml"))
    config = VllmConfig(
        ModelConfig(str(models("llama")), skip_tokenizer_init=True, dtype="float32"),
        cache_config=CacheConfig(block_size=16),
        scheduler_config=SchedulerConfig(
            max_model_len=4096,
            is_encoder_decoder=False,
            scheduler_cls="admission.Scheduler",
        ),
        device_config=DeviceConfig("cpu"),
    )
    scheduler = scheduler_for(config)
    scheduler.add_request(Request("a", A, scoring(1000), None))
    assert 0 < scheduler.schedule().num_scheduled_tokens["a"] * 8000 < 1 << 20

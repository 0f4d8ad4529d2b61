"""What is borrowed and who waits, on vLLM's real scheduler and KV cache manager."""

import random
import tracemalloc

import pytest
from vllm.v1.metrics.stats import PrefixCacheStats

from admission.engine.versions import COPIES_PARTIAL_BLOCKS
from tests.support import plain, random_tokens, scoring
from tests.support.bare import BLOCK_SIZE, BareEngine
from tests.support.bare_worker import true_scores

STEM = random_tokens(300, seed=1)
to_the_token = pytest.mark.skipif(not COPIES_PARTIAL_BLOCKS, reason="whole blocks only")


def run(engine, prompts, params=None, **options):
    """One call. Checks the answers, and gives the steps."""
    params, first = params or scoring(), len(engine.finished)
    names = [str(first + index) for index in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        engine.add(name, prompt, params, **options)
    steps = engine.run()
    for name, prompt in zip(names, prompts, strict=True):
        if params.prompt_logprobs is not None:
            start = params.prompt_logprob_start or 0
            assert (
                engine.scores[name][0]
                == true_scores(prompt, engine.worker.weights)[start:]
            )
    engine.assert_at_rest()
    return steps


def tokens_in(steps):
    return sum(sum(step.values()) for step in steps)


def questions(count, stem=STEM):
    """Each has four choices, which differ in their last token."""
    return [
        [*stem, *random_tokens(30 + number % 23, seed=100 + number), choice]
        for number in range(count)
        for choice in range(4)
    ]


def tree_nodes(prompts):
    return len({tuple(p[: n + 1]) for p in prompts for n in range(len(p))})


@to_the_token
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_prompt_resumes_one_token_before_it_parts(async_scheduling):
    engine = BareEngine(sealed=True, async_scheduling=async_scheduling)
    engine.scheduler.lender.step_tokens = 0
    run(engine, [STEM[:70]])
    for common in range(2, 71):
        assert tokens_in(run(engine, [[*STEM[:common], 1, 2]])) == 3


@to_the_token
@pytest.mark.parametrize("stem", [STEM, STEM[:3]], ids=["few-shot", "zero-shot"])
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("blocks", [1000, 150])
def test_an_evaluation_computes_its_prefix_tree(stem, async_scheduling, blocks):
    prompts = questions(60, stem)
    options = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "blocks": blocks}
    engine = BareEngine(async_scheduling=async_scheduling, **options)
    # A KV cache this small goes with a large model, whose tokens outweigh a step.
    engine.scheduler.lender.step_tokens = 400 if blocks == 1000 else 25
    steps = run(engine, prompts)
    assert tokens_in(steps) <= 1.1 * (tree_nodes(prompts) + len(prompts))
    assert len(steps) <= (3 if blocks == 1000 else 12)


def few_shot(questions=100):
    """410 shared tokens, then 30 to 90, then one of four."""
    stem, rng = random_tokens(410, seed=1), random.Random(0)
    return [
        [*stem, *question, choice]
        for number in range(questions)
        for question in [random_tokens(rng.randint(30, 90), seed=100 + number)]
        for choice in range(4)
    ]


@to_the_token
@pytest.mark.parametrize("sealed", [False, True], ids=["script", "server"])
@pytest.mark.parametrize(
    ("family", "block_size", "most"),
    [
        ("llama", 16, 1.1),
        ("gemma2", 16, 1.1),
        ("hybrid", 528, 1.25),
        ("delta", 320, 1.25),
        ("delta", 1056, 1.25),
    ],
)
def test_few_shot_prompts_cost_little_more_than_their_tree(
    family, block_size, most, sealed
):
    options = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "blocks": 3000}
    engine = BareEngine(family=family, block_size=block_size, sealed=sealed, **options)
    prompts = few_shot()
    steps = run(engine, prompts, call="one")
    assert tokens_in(steps) <= most * (tree_nodes(prompts) + len(prompts))
    assert len(steps) <= 10


def test_a_few_short_choices_do_not_wait_a_step_for_each_other():
    assert len(run(BareEngine(), questions(1, stem=[]))) == 1


def test_a_lone_request_copies_no_block_to_save_a_few_tokens():
    engine = BareEngine(sealed=True)
    run(engine, [STEM])
    assert run(engine, [STEM]) == [{"1": len(STEM) % BLOCK_SIZE}]


def test_unrelated_prompts_take_the_steps_that_they_take_with_reuse_off():
    prompts = [[7, *random_tokens(60, seed=seed)] for seed in range(100)]
    off = run(BareEngine("cache: {size: 0}"), prompts)
    assert list(map(list, run(BareEngine(), prompts))) == list(map(list, off))


def test_an_open_engine_reuses_within_a_call_and_not_across_calls():
    engine = BareEngine()
    for call in "ab":
        assert tokens_in(run(engine, [STEM], call=call)) == len(STEM)
        # A later prompt of the call, which reaches an idle engine.
        assert tokens_in(run(engine, [STEM], call=call)) <= BLOCK_SIZE
        engine.worker.weights += 1


def test_a_start_row_in_an_open_engine_takes_no_kv_from_before_its_call():
    engine, tail = BareEngine(), scoring(prompt_logprob_start=200)
    run(engine, [STEM], plain(1))
    engine.worker.weights += 1
    steps = run(engine, [[*STEM[:201], choice] for choice in range(8)], tail)
    assert 202 < tokens_in(steps) <= 202 + 7 * BLOCK_SIZE


def test_rows_on_kv_that_a_client_vouched_for_are_not_lent():
    engine = BareEngine()
    run(engine, [STEM], plain(1))
    engine.worker.weights += 1
    trusting = scoring(prompt_logprob_start=200, skip_reading_prefix_cache=False)
    engine.add("trusting", STEM, trusting)
    engine.add("wary", STEM, scoring(prompt_logprob_start=200))
    assert engine.run() == [{"trusting": 300 - 192, "wary": 300}]
    assert engine.scores["wary"][0] == true_scores(STEM, 1)[200:]


def test_a_block_that_was_handed_out_again_is_not_borrowed():
    engine = BareEngine(sealed=True, blocks=30)
    run(engine, [STEM])
    run(engine, [random_tokens(20 * BLOCK_SIZE, seed=5)], plain(1))
    engine.counts()
    computed = tokens_in(run(engine, [STEM]))
    assert BLOCK_SIZE < computed < len(STEM)
    counts = engine.counts()
    assert counts["scored_rows", "cache"] == len(STEM) - 1
    assert counts["prompt_tokens", "computed"] == computed
    assert counts["prompt_tokens", "reuse"] == len(STEM) - computed


@pytest.mark.parametrize("family", ["llama", "hybrid"])
@pytest.mark.parametrize("step_tokens", [25, 400, 2048])
@pytest.mark.parametrize("stem", [STEM, STEM[:3]], ids=["few-shot", "zero-shot"])
def test_observing_counts_what_reuse_would_have_saved(stem, step_tokens, family):
    prompts, saved = questions(20, stem), {}
    for mode in "enforce", "observe":
        engine = BareEngine(f"mode: {mode}", family=family, max_num_seqs=256)
        engine.scheduler.lender.step_tokens = step_tokens
        for name, prompt in enumerate(prompts):
            engine.add(str(name), prompt, scoring(), "one")
        engine.run()
        counts, sent = engine.counts(), sum(map(len, prompts))
        saved[mode] = counts["prompt_tokens", "reuse"]
        assert saved[mode] + counts["prompt_tokens", "computed"] == sent
    assert engine.computed_tokens == sent
    assert saved["observe"] == pytest.approx(saved["enforce"], abs=0.02 * sent)


def test_vllm_s_hit_rate_counts_the_misses_too():
    engine = BareEngine(sealed=True)
    manager = engine.scheduler.kv_cache_manager
    manager.collect_stats = True
    stats = manager.prefix_cache_stats = PrefixCacheStats()
    manager.make_prefix_cache_stats = lambda: None  # which would start them anew
    prompts = [random_tokens(200, seed=seed) for seed in range(20)]
    run(engine, prompts)
    run(engine, prompts[:1])
    assert (stats.hits, stats.queries) == (192, 21 * 200)


def test_the_cache_keeps_nothing_of_large_extra_args():
    engine = BareEngine()
    run(engine, [[1, 2, 3]])
    tracemalloc.start()
    for number in range(50):
        run(engine, [[1, 2, 3]], scoring(extra_args={"a": f"{number:1000000}"}))
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held_bytes < 5_000_000

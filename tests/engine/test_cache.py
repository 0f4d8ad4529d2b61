"""Reused scores against an uncached float32 run, and the counts that go with them."""

import shutil

import pytest
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest

from tests.support import (
    assert_matches_transformers,
    assert_same_outputs,
    core_of,
    engine,
    generate,
    guarded,
    lora_folder,
    metric,
    plain,
    random_tokens,
    scoring,
    set_policy,
)
from tests.support.extensions import EmptyPromises

BLOCK = 16
PROMPT = random_tokens(10 * BLOCK + 5)


def score(llm, prompts, top_k=1, salt=None, **options):
    """Checks each answer, and gives its cached tokens."""
    inputs = [
        {"prompt_token_ids": p} | ({"cache_salt": salt} if salt else {})
        for p in prompts
    ]
    outputs = generate(llm, inputs, scoring(top_k, **options))
    model, first_row = llm.model_config.model, options.get("prompt_logprob_start", 0)
    for output in outputs:
        assert_matches_transformers(output, model, top_k, first_row)
    return [output.num_cached_tokens for output in outputs]


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def shared(models):
        options = {"num_gpu_blocks_override": 100, "max_model_len": 1200}
        with guarded(models("llama"), block_size=BLOCK, **options) as llm:
            yield llm

    @pytest.fixture
    def llm(self, shared):
        set_policy(shared, "")
        assert shared.reset_prefix_cache()
        return shared

    @pytest.mark.parametrize(
        ("length", "cached"),
        [(BLOCK - 1, 0), (BLOCK, 0), (BLOCK + 1, BLOCK), (2 * BLOCK + 1, 2 * BLOCK)],
    )
    def test_block_edges_and_a_wider_then_a_narrower_k(self, llm, length, cached):
        hits = [score(llm, [PROMPT[:length]], k)[0] for k in (1, 1, 2, 1, 0, 2)]
        assert hits == [0, cached, 0, cached, cached, cached]

    def test_prompts_that_part_at_a_boundary_back_off_one_block(self, llm):
        stem = PROMPT[: 4 * BLOCK]
        prompts = [[*stem, 5, 7], [*stem, 6, 7], [*stem, 5, 8]]
        assert score(llm, prompts) == [0, 3 * BLOCK, 4 * BLOCK]

    @pytest.mark.parametrize("together", [False, True])
    def test_ten_choices_compute_their_context_about_once(self, llm, together):
        prompts = [[*random_tokens(1024), choice] for choice in range(20, 30)]
        hits = (
            score(llm, prompts) if together else [score(llm, [p])[0] for p in prompts]
        )
        assert hits == [0] + [1024 - BLOCK] * 9

    def test_kv_evicted_and_scores_kept(self, llm):
        score(llm, [PROMPT])
        generate(llm, [random_tokens(1100, seed=s) for s in (1, 2)], plain(1))
        rows = metric(llm, "scored_rows_total", source="cache")
        assert score(llm, [PROMPT]) == [0]
        assert (
            metric(llm, "scored_rows_total", source="cache") == rows + len(PROMPT) - 1
        )

    def test_scores_evicted_and_kv_kept(self, llm):
        score(llm, [PROMPT])
        set_policy(llm, "cache: {size: 20KiB}")
        score(llm, [random_tokens(400, seed=1)])
        assert 0 < metric(llm, "cache_bytes") <= 20 << 10
        assert score(llm, [PROMPT]) == [0]

    def test_kv_of_a_plain_request_has_no_scores_but_serves_unscored_rows(self, llm):
        generate(llm, [PROMPT], plain(1))
        assert score(llm, [PROMPT], prompt_logprob_start=70) == [4 * BLOCK]
        assert score(llm, [PROMPT]) == [0]
        assert score(llm, [PROMPT], prompt_logprob_start=3) == [10 * BLOCK]

    def test_a_plain_request_reuses_the_kv_of_a_scoring_one(self, llm):
        score(llm, [PROMPT])
        assert generate(llm, [PROMPT], plain(1))[0].num_cached_tokens == 10 * BLOCK

    def test_nothing_crosses_salts(self, llm):
        rows = metric(llm, "scored_rows_total", source="cache")
        for salt in (None, "a", "b"):
            assert score(llm, [PROMPT, PROMPT[5:12]], salt=salt) == [0, 0]
        assert metric(llm, "scored_rows_total", source="cache") == rows
        assert score(llm, [PROMPT], salt="a") == [10 * BLOCK]

    def test_n_choices_score_the_prompt_once(self, llm):
        rows = metric(llm, "scored_rows_total", source="computed")
        score(llm, [PROMPT], n=8, temperature=1)
        assert (
            metric(llm, "scored_rows_total", source="computed")
            == rows + len(PROMPT) - 1
        )

    def test_siblings_under_preemption(self, llm):
        prompts = [PROMPT + random_tokens(60, seed=seed) for seed in range(12)]
        score(llm, prompts, 2, max_tokens=120, ignore_eos=True)

    @pytest.mark.parametrize("event", ["reset", "sleep", "cache off and on"])
    def test_what_empties_it(self, llm, event):
        score(llm, [PROMPT])
        if event == "reset":
            llm.reset_prefix_cache()
        elif event == "sleep":
            llm.sleep(level=1)
            llm.wake_up()
        else:
            set_policy(llm, "cache: {size: 0}")
            assert score(llm, [PROMPT, PROMPT]) == [0, 0]
            set_policy(llm, "")
        assert metric(llm, "cache_bytes") == 0
        assert score(llm, [PROMPT, PROMPT]) == [0, 10 * BLOCK]


def test_a_sliding_window_model(models):
    with guarded(models("gemma2"), block_size=BLOCK) as llm:
        hits = score(llm, [PROMPT, [*PROMPT[:-1], 5], [*PROMPT[:70], 5]])
        assert hits[1] == 10 * BLOCK
        assert score(llm, [PROMPT, [*PROMPT[:100], 5]])[0] == 10 * BLOCK


def test_it_is_off_where_prefix_caching_is(models):
    with guarded(models("llama"), enable_prefix_caching=False) as llm:
        assert score(llm, [PROMPT, PROMPT]) == [0, 0]
        assert metric(llm, "scored_rows_total", source="cache") == 0


def test_kv_from_a_connector_is_declined(models, monkeypatch):
    connector = KVTransferConfig(
        kv_connector="EmptyPromises",
        kv_connector_module_path=EmptyPromises.__module__,
        kv_role="kv_both",
    )
    with guarded(
        models("llama"), block_size=BLOCK, kv_transfer_config=connector
    ) as llm:
        for seed, share in enumerate([0.5, 1.0]):
            monkeypatch.setattr(core_of(llm).scheduler.connector, "share", share)
            prompt = random_tokens(512, seed=seed)
            assert score(llm, [prompt, prompt]) == [0, 512 - BLOCK]
        assert generate(llm, [random_tokens(512, seed=9)], plain(1))[
            0
        ].num_cached_tokens


def test_adapters_and_one_reloaded_under_its_name(models, tmp_path):
    model, folder = models("llama"), tmp_path / "adapter"
    options = {
        "enable_lora": True,
        "max_loras": 2,
        "block_size": BLOCK,
        "dtype": "bfloat16",
    }
    adapters = [
        LoRARequest(f"a{i}", 1 + i, str(lora_folder(model, i))) for i in range(3)
    ]
    with engine(model, enable_prefix_caching=False, **options) as llm:
        expected = [
            generate(llm, [PROMPT], scoring(2), lora_request=a)
            for a in [*adapters, None]
        ]

    def check(llm, adapter, version):
        outputs = generate(llm, [PROMPT], scoring(2), lora_request=adapter)
        assert_same_outputs(outputs, expected[version], tolerance=0.04)
        return outputs[0].num_cached_tokens

    def publish(version, lora_id=9, **options):
        shutil.copytree(adapters[version].lora_path, folder, dirs_exist_ok=True)
        return LoRARequest("live", lora_id, str(folder), **options)

    with guarded(model, **options) as llm:
        for cached in (0, 10 * BLOCK):
            assert [check(llm, adapters[0], 0), check(llm, None, 3)] == [cached] * 2
        live = publish(0)
        assert [check(llm, live, 0), check(llm, live, 0)] == [0, 10 * BLOCK]
        assert check(llm, publish(1, load_inplace=True), 1) == 0
        assert [check(llm, live, 1), check(llm, live, 1)] == [0, 10 * BLOCK]
        llm.llm_engine.add_lora(publish(2, load_inplace=True))
        assert check(llm, live, 2) == 0
        assert check(llm, publish(0, lora_id=10), 0) == 0

"""Reused scores against an uncached float32 run, and the counts that go with them."""

import shutil

import pytest
from PIL import Image
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest

from admission.engine.versions import COPIES_PARTIAL_BLOCKS
from tests.engine.test_parity import NGRAM
from tests.support import (
    assert_matches_transformers,
    assert_same_outputs,
    core_of,
    engine,
    finish,
    generate,
    guarded,
    lora_folder,
    metric,
    plain,
    random_tokens,
    reuse_every_token,
    scoring,
    seal,
    set_policy,
    submit,
)
from tests.support.extensions import EmptyPromises
from tests.support.models import IMAGE_TOKEN_ID

BLOCK = 16
PROMPT = random_tokens(10 * BLOCK + 5)


def resumed(position):
    """Where a request starts whose earlier tokens' KV is known."""
    return position if COPIES_PARTIAL_BLOCKS else position - position % BLOCK


WHOLE = resumed(len(PROMPT) - 1)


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
            seal(llm)
            reuse_every_token(llm)
            yield llm

    @pytest.fixture
    def llm(self, shared):
        set_policy(shared, "")
        assert shared.reset_prefix_cache()
        return shared

    @pytest.mark.parametrize("length", [BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 1])
    def test_block_edges_and_a_wider_then_a_narrower_k(self, llm, length):
        cached = resumed(length - 1)
        hits = [score(llm, [PROMPT[:length]], k)[0] for k in (1, 1, 2, 1, 0, 2)]
        assert hits == [0, cached, 0, cached, cached, cached]

    def test_prompts_that_part_at_every_offset_of_a_block(self, llm):
        score(llm, [PROMPT])
        places = range(3 * BLOCK - 1, 4 * BLOCK + 2)
        prompts = [[*PROMPT[:place], 5, 7] for place in places]
        assert score(llm, prompts) == [resumed(place - 1) for place in places]

    @pytest.mark.parametrize("together", [False, True])
    def test_ten_choices_compute_their_context_about_once(self, llm, together):
        prompts = [[*random_tokens(1024), choice] for choice in range(20, 30)]
        hits = (
            score(llm, prompts) if together else [score(llm, [p])[0] for p in prompts]
        )
        assert hits == [0] + [resumed(1023)] * 9

    def test_kv_evicted_and_scores_kept(self, llm):
        score(llm, [PROMPT])
        computed = metric(llm, "prompt_tokens_total", source="computed")
        skipped = metric(llm, "prompt_tokens_total", source="reuse")
        generate(llm, [random_tokens(1100, seed=s) for s in (1, 2)], plain(1))
        rows = metric(llm, "scored_rows_total", source="cache")
        assert score(llm, [PROMPT]) == [0]
        assert (
            metric(llm, "scored_rows_total", source="cache") == rows + len(PROMPT) - 1
        )
        assert metric(llm, "prompt_tokens_total", source="reuse") == skipped
        assert metric(llm, "prompt_tokens_total", source="computed") == computed + len(
            PROMPT
        )

    def test_scores_evicted_and_kv_kept(self, llm):
        score(llm, [PROMPT])
        set_policy(llm, "cache: {size: 20KiB}")
        score(llm, [random_tokens(200, seed=seed) for seed in (1, 2, 3)])
        assert 0 < metric(llm, "cache_bytes") <= 20 << 10
        assert score(llm, [PROMPT]) == [0]

    def test_kv_of_a_plain_request_serves_only_a_client_that_asks_for_it(self, llm):
        generate(llm, [PROMPT], plain(1))
        asking = {"prompt_logprob_start": 120, "skip_reading_prefix_cache": False}
        assert score(llm, [PROMPT], **asking) == [7 * BLOCK]
        assert score(llm, [PROMPT], prompt_logprob_start=70) == [0]
        assert score(llm, [PROMPT]) == [0]
        assert score(llm, [PROMPT], prompt_logprob_start=3) == [WHOLE]

    def test_the_same_prompt_again_from_a_start_row_inside_a_block(self, llm):
        hits = [score(llm, [PROMPT], prompt_logprob_start=99)[0] for _ in range(2)]
        assert hits == [0, WHOLE]

    def test_a_client_can_ask_for_a_recomputation(self, llm):
        score(llm, [PROMPT])

    def test_extra_args_are_reused_only_within_their_call(self, llm):
        for _ in range(2):
            assert score(llm, [PROMPT] * 2, extra_args={"a": 1}) == [0, WHOLE]

    def test_a_plain_request_reuses_the_kv_of_a_scoring_one(self, llm):
        score(llm, [PROMPT])
        assert generate(llm, [PROMPT], plain(1))[0].num_cached_tokens == 10 * BLOCK

    def test_nothing_crosses_salts(self, llm):
        rows = metric(llm, "scored_rows_total", source="cache")
        for salt in (None, "a", "b"):
            assert score(llm, [PROMPT, PROMPT[5:12]], salt=salt) == [0, 0]
        assert metric(llm, "scored_rows_total", source="cache") == rows
        assert score(llm, [PROMPT], salt="a") == [WHOLE]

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

    def test_siblings_of_a_request_that_is_aborted(self, llm):
        prompts = {str(n): [*PROMPT[: 90 + 7 * n], 5] for n in range(8)}
        first = submit(llm, "first", PROMPT, scoring(2))
        for name, prompt in prompts.items():
            submit(llm, name, prompt, scoring(2))
        outputs = {output.request_id: output for output in llm.llm_engine.step()}
        llm.llm_engine.abort_request([first], internal=True)
        outputs |= finish(llm)
        for name in prompts:
            assert_matches_transformers(outputs[name], llm.model_config.model, 2)
            assert outputs[name].num_cached_tokens >= 5 * BLOCK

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
        assert score(llm, [PROMPT, PROMPT]) == [0, WHOLE]


def test_a_sliding_window_model(models):
    with guarded(models("gemma2"), block_size=BLOCK) as llm:
        seal(llm)
        reuse_every_token(llm)
        hits = score(llm, [PROMPT, [*PROMPT[:-1], 5], [*PROMPT[:70], 5]])
        assert hits[1] == resumed(len(PROMPT) - 2)
        places = range(len(PROMPT) - BLOCK - 1, len(PROMPT))
        hits = score(llm, [[*PROMPT[:place], 6] for place in places])
        assert hits == [resumed(place - 1) for place in places]
        assert score(llm, [PROMPT, [*PROMPT[:100], 5]])[0] == WHOLE


@pytest.mark.skipif(not COPIES_PARTIAL_BLOCKS, reason="whole blocks only")
@pytest.mark.parametrize(
    "family", ["hybrid", pytest.param("delta", marks=pytest.mark.slow)]
)
def test_a_hybrid_forks_at_any_token(models, family):
    with guarded(models(family), block_size=528) as llm:
        reuse_every_token(llm)
        for fork in (2, 37, 410, 526, 527, 528, 529, 1200):
            seal(llm)
            stem = random_tokens(fork + 1, seed=fork)
            choices = [[*stem, 5 + n, *PROMPT[:3]] for n in range(5)]
            # vLLM copies a state only from inside a block.
            resumes = fork - (fork == 528)
            assert score(llm, choices[:3], max_tokens=3) == [0, resumes, resumes]
            assert score(llm, choices[3:4]) == [resumes]
            core_of(llm).scheduler.lender.trust.unseal("of a test")
            assert score(llm, choices[4:]) == [0]


def test_a_rope_that_follows_the_longest_prompt_shares_nothing(models):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10_000.0}
    model = models("llama", rope_parameters=rope, max_position_embeddings=128)
    long = random_tokens(400)
    with engine(model) as llm:
        expected = [generate(llm, [long[:n]], scoring(1)) for n in (100, 400)]
    with guarded(model) as llm:
        seal(llm)
        for index, length in [(0, 100), (1, 400), (0, 100)]:
            outputs = generate(llm, [long[:length]], scoring(1))
            assert_same_outputs(outputs, expected[index])
            assert outputs[0].num_cached_tokens == 0


def test_another_image_under_a_client_s_own_name(models):
    def score_image(colour, name=None):
        prompt = {
            "prompt_token_ids": [*PROMPT[:30], IMAGE_TOKEN_ID, *PROMPT[30:]],
            "multi_modal_data": {"image": Image.new("RGB", (32, 32), colour)},
        }
        named = {"multi_modal_uuids": {"image": [name]}} if name else {}
        return generate(llm, [prompt | named], scoring(1))

    with guarded(models("multimodal"), block_size=BLOCK) as llm:
        seal(llm)
        expected = score_image("blue")
        assert score_image("blue")[0].num_cached_tokens > 0
        score_image("red", "mine")
        llm.reset_mm_cache()
        llm.llm_engine.reset_encoder_cache()
        assert_same_outputs(score_image("blue", "mine"), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_config": NGRAM},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda options: next(iter(options)),
)
def test_parting_at_every_offset_in_other_engines(models, options):
    with guarded(models("llama"), block_size=BLOCK, **options) as llm:
        seal(llm)
        reuse_every_token(llm)
        score(llm, [PROMPT], max_tokens=6)
        places = range(len(PROMPT) - BLOCK - 1, len(PROMPT) + 1)
        hits = score(llm, [[*PROMPT[:place], 6] for place in places], max_tokens=6)
        assert hits == [resumed(place - 1) for place in places]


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
        "max_loras": 1,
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
        """Twice in one call. Gives the cached tokens of the first."""
        outputs = generate(llm, [PROMPT] * 2, scoring(2), lora_request=adapter)
        assert_same_outputs(outputs, expected[version] * 2, tolerance=0.04)
        assert outputs[1].num_cached_tokens >= 10 * BLOCK
        return outputs[0].num_cached_tokens

    def publish(version, lora_id=9, **options):
        shutil.copytree(adapters[version].lora_path, folder, dirs_exist_ok=True)
        return LoRARequest("live", lora_id, str(folder), **options)

    with guarded(model, **options) as llm:
        seal(llm)
        reuse_every_token(llm)
        for cached in (0, WHOLE):
            assert [check(llm, adapters[0], 0), check(llm, None, 3)] == [0, cached]
        live = publish(0)
        assert check(llm, live, 0) == 0
        # Generation shares an adapter's KV with scoring, as in stock.
        (output,) = generate(llm, [PROMPT], plain(1), lora_request=live)
        assert output.num_cached_tokens == 10 * BLOCK

        # Another adapter takes the only slot, and vLLM then reads the files anew.
        publish(1)
        check(llm, adapters[2], 2)
        assert check(llm, live, 1) == 0

        assert check(llm, publish(0, load_inplace=True), 0) == 0
        llm.llm_engine.add_lora(publish(2, load_inplace=True))
        assert check(llm, live, 2) == 0
        assert check(llm, publish(0, lora_id=10), 0) == 0

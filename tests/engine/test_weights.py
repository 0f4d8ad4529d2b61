"""An RL loop that never resets the prefix cache still never gets an old score."""

import pytest
from safetensors.torch import load_file

from admission.engine.versions import IS_0_35
from tests.support import (
    assert_matches_transformers,
    core_of,
    generate,
    guarded,
    plain,
    random_tokens,
    reference_logprobs,
    scoring,
)
from tests.support.engines import OWN_PROCESS

PROMPTS = [[*random_tokens(512), choice] for choice in (20, 21)]
LOADER = "tests.support.extensions.WeightLoader"


def checkpoint(model):
    return load_file(model / "model.safetensors")


def assert_scores_as(llm, model, first_row=0):
    """Twice: on what the old weights left behind, then with reuse working again."""
    for is_first in (True, False):
        outputs = generate(llm, PROMPTS, scoring(2, prompt_logprob_start=first_row))
        for output in outputs:
            assert_matches_transformers(output, model, 2, first_row)
        assert (outputs[0].num_cached_tokens == 0) == is_first


def by_weight_transfer(llm, model):
    llm.start_weight_update()
    llm.update_weights({"update_info": {"weights": checkpoint(model).items()}})
    llm.finish_weight_update()


def by_reload(llm, model):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(model)})


def by_worker_extension(llm, model):
    llm.collective_rpc("load_from", args=(str(model / "model.safetensors"),))


def behind_the_engine_s_back(llm, model):
    core_of(llm).model_executor.collective_rpc(
        "load_from", args=(model / "model.safetensors",)
    )


def with_a_reset(llm, model):
    behind_the_engine_s_back(llm, model)
    assert llm.reset_prefix_cache()


@pytest.mark.parametrize(
    "update",
    [
        by_weight_transfer,
        by_reload,
        by_worker_extension,
        behind_the_engine_s_back,
        with_a_reset,
    ],
)
def test_new_weights(models, update):
    old, new = models("llama"), models("llama", seed=1)
    options = {"worker_extension_cls": LOADER}
    if update is by_weight_transfer:
        if IS_0_35:
            pytest.skip("vLLM 0.35 has no in-process weight transfer")
        options["weight_transfer_config"] = {"backend": "inproc"}
    with guarded(old, **options) as llm:
        assert_scores_as(llm, old)
        update(llm, new)
        assert_scores_as(llm, new)

        # Nor may a request that skips rows take the KV that a plain one left.
        update(llm, old)
        generate(llm, PROMPTS, plain(1))
        update(llm, new)
        assert_scores_as(llm, new, first_row=400)


def test_an_engine_in_a_process_of_its_own(models):
    old, new = models("llama"), models("llama", seed=1)
    with guarded(old, worker_extension_cls=LOADER, env=OWN_PROCESS) as llm:
        assert_scores_as(llm, old)
        by_worker_extension(llm, new)
        assert_scores_as(llm, new)


def test_a_write_to_one_weight_in_place(models):
    model, token = models("llama"), PROMPTS[0][100]
    with guarded(model) as llm:
        assert_scores_as(llm, model)
        worker = core_of(llm).model_executor.driver_worker.worker
        worker.model_runner.model.lm_head.weight.data[token, 3] += 5
        before = reference_logprobs(model, PROMPTS[0])[99, token].item()
        (after,) = generate(llm, PROMPTS[:1], scoring(0))
        (fresh,) = generate(
            llm, [{"prompt_token_ids": PROMPTS[0], "cache_salt": "s"}], scoring(0)
        )
        logprob = after.prompt_logprobs[100][token].logprob
        assert logprob == pytest.approx(
            fresh.prompt_logprobs[100][token].logprob, abs=1e-4
        )
        assert logprob != pytest.approx(before, abs=1e-2)

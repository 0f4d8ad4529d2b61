"""However the model changes, and unannounced too, no request gets an old score."""

import itertools
import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from admission.engine.versions import IS_0_35
from tests.support import (
    assert_matches_transformers,
    assert_same_outputs,
    core_of,
    finish,
    generate,
    guarded,
    metric,
    plain,
    random_tokens,
    reuse_every_token,
    scoring,
    seal,
    set_policy,
    submit,
)
from tests.support.engines import OWN_PROCESS, as_a_known_program

PROMPTS = [[*random_tokens(512), choice] for choice in (20, 21)]
LOADER = "tests.support.extensions.WeightLoader"


def checkpoint(model):
    return load_file(model / "model.safetensors")


def assert_scores_as(llm, model, first_row=0):
    """Nothing that earlier calls left is used, and the call's own prompts share."""
    outputs = generate(llm, PROMPTS, scoring(2, prompt_logprob_start=first_row))
    for output in outputs:
        assert_matches_transformers(output, model, 2, first_row)
    assert outputs[0].num_cached_tokens == 0
    assert outputs[1].num_cached_tokens >= 448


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


def test_a_sealed_engine_reuses_across_calls_until_a_client_reaches_in(models):
    old, new = models("llama"), models("llama", seed=1)
    with as_a_known_program(), guarded(old, env=OWN_PROCESS) as llm:
        assert_scores_as(llm, old)
        repr(llm)
        assert generate(llm, PROMPTS[:1], scoring(2))[0].num_cached_tokens == 512
        by_reload(llm, new)
        for _ in range(2):
            assert_scores_as(llm, new)

        # Generation and scoring go on sharing KV, as in stock.
        first, second = (random_tokens(2000, seed=seed) for seed in (1, 2))
        generate(llm, [first], scoring(1))
        assert generate(llm, [first], plain(1))[0].num_cached_tokens == 1984
        generate(llm, [second], plain(1))
        tail = scoring(1, prompt_logprob_start=1990, skip_reading_prefix_cache=False)
        assert generate(llm, [second], tail)[0].num_cached_tokens == 1984


def test_a_fixed_model_reuses_across_calls_in_any_program(models):
    old, new = models("llama"), models("llama", seed=1)
    with guarded(old, policy="cache: {fixed_model: true}") as llm:
        assert_scores_as(llm, old)
        assert generate(llm, PROMPTS[:1], scoring(2))[0].num_cached_tokens == 512
        by_reload(llm, new)  # what is announced still empties the cache
        assert_scores_as(llm, new)
        assert generate(llm, PROMPTS[:1], scoring(2))[0].num_cached_tokens == 512


STEERING_SCRIPT = """
import sys, torch, vllm

strength = torch.zeros(()).share_memory_()
torch.nn.modules.module.register_module_forward_hook(
    lambda module, _, out: out + strength if "MLP" in type(module).__name__ else None
)
llm = vllm.LLM(sys.argv[1], dtype="float32", scheduler_cls="admission.Scheduler")


def score(salt):
    prompt = {"prompt_token_ids": list(range(10, 300)), "cache_salt": salt}
    (output,) = llm.generate([prompt], vllm.SamplingParams(prompt_logprobs=0))
    rows = output.prompt_logprobs[1:]
    return torch.tensor([next(iter(row.values())).logprob for row in rows])


before = score("a")
strength.add_(1)
after = score("a")
torch.testing.assert_close(after, score("b"))
assert (after - before).abs().max() > 0.1
"""


@pytest.mark.slow
def test_an_engine_that_inherits_a_script_s_patch_is_open(models):
    command = [sys.executable, "-c", STEERING_SCRIPT, models("llama")]
    env = os.environ | OWN_PROCESS | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "set cache.fixed_model" in done.stdout


class TestWithAWorkerExtension:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(models):
        options = {"worker_extension_cls": LOADER, "env": OWN_PROCESS}
        with guarded(models("llama"), **options) as llm:
            yield llm

    def test_eight_rollouts_compute_their_prompt_once(self, llm):
        prompt = random_tokens(512)
        group = [prompt + random_tokens(20, seed=1 + n) for n in range(8)]
        for _ in range(2):  # and the next call does so again
            before = metric(llm, "prompt_tokens_total", source="computed")
            generate(llm, group, scoring(2))
            computed = metric(llm, "prompt_tokens_total", source="computed") - before
            assert 512 + 8 * 20 <= computed <= 512 + 8 * 20 + 7 * 64

    def test_a_thread_that_loads_weights_while_prompts_are_scored(
        self, llm, models, tmp_path
    ):
        llm.collective_rpc("load_as_files_appear", args=(str(tmp_path),))
        prompt = random_tokens(1500)
        for seed in (1, 0) * 5:
            model, link = models("llama", seed=seed), tmp_path / "next"
            link.symlink_to(model / "model.safetensors")
            while link.exists():
                generate(llm, [prompt], scoring(0))
            (output,) = generate(llm, [prompt], scoring(0))
            assert_matches_transformers(output, model, 0)


class TestInTheCallersProcess:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(models):
        with guarded(models("llama"), block_size=16) as llm:
            reuse_every_token(llm)
            yield llm

    @pytest.fixture
    def model(self, llm):
        model = core_of(llm).model_executor.driver_worker.worker.model_runner.model
        saved = [parameter.clone() for parameter in model.parameters()]
        yield model
        for parameter, values in zip(model.parameters(), saved, strict=True):
            parameter.data.copy_(values)
        set_policy(llm, "")
        core_of(llm).scheduler.lender.trust.unseal("of a test")
        assert llm.reset_prefix_cache()

    @pytest.mark.parametrize("seed", range(3))
    def test_every_answer_equals_a_recomputation(self, llm, model, seed):
        rng, salts = random.Random(seed), map(str, itertools.count(1000 * seed))
        stem, embedding = random_tokens(120), embedding_of(model)
        steering = torch.zeros(())
        layer = next(m for name, m in model.named_modules() if name.endswith("0.mlp"))
        hook = layer.register_forward_hook(lambda _, args, output: output + steering)

        def swap_two_rows():
            rows = rng.sample(stem[:30], 2)
            embedding[rows] = embedding[rows[::-1]]

        def write_one_row():
            embedding[rng.choice(stem[:30])] += 0.5

        def write_to_the_head():
            model.lm_head.weight.data[rng.choice(stem), 3] += 5

        def turn_the_hook_up():
            steering.add_(0.3)

        changes = [swap_two_rows, write_one_row, write_to_the_head, turn_the_hook_up]
        for number, change in enumerate(rng.sample(changes * 3, 12)):
            if rng.random() < 0.5:  # while a generation runs, on the same tokens
                submit(llm, f"chat {number}", stem, plain(9))
                for _ in range(rng.randrange(4)):
                    llm.llm_engine.step()
            change()
            prompts = [[*stem[: rng.randint(60, 120)], n] for n in range(3)]
            params = scoring(2, prompt_logprob_start=rng.choice([0, 0, 50]))
            for name, prompt in enumerate(prompts):
                submit(llm, str(name), prompt, params)
            outputs = finish(llm)
            alone = [
                {"prompt_token_ids": p, "cache_salt": next(salts)} for p in prompts
            ]
            assert_same_outputs(
                [outputs[n] for n in "012"], generate(llm, alone, params)
            )
            assert outputs["2"].num_cached_tokens > 0
        hook.remove()

    @pytest.mark.parametrize("first", [scoring(1), plain(1)], ids=["scored", "plain"])
    @pytest.mark.parametrize("first_row", [0, 140])
    @pytest.mark.parametrize("together", [False, True])
    def test_a_nan_spoils_no_other_request(
        self, llm, model, first, first_row, together
    ):
        seal(llm)
        sound, bad_token = random_tokens(300), 3
        assert bad_token not in sound
        embedding_of(model)[bad_token] = math.nan
        submit(llm, "bad", [*sound[:200], bad_token, *sound[201:]], first)
        outputs = {} if together else finish(llm)
        prompts = [sound, *([*sound[:150], n] for n in (4, 5, 6))]
        for name, prompt in enumerate(prompts):
            submit(llm, str(name), prompt, scoring(1, prompt_logprob_start=first_row))
        outputs |= finish(llm)
        for name in "0123":
            assert_matches_transformers(
                outputs[name], llm.model_config.model, 1, first_row
            )

    def test_blocks_built_on_a_copy_of_a_nan_leave_the_prefix_cache(self, llm, model):
        seal(llm)
        sound = [[*range(10, 22), *random_tokens(40, seed=n)] for n in range(8)]
        expected = generate(llm, sound, plain(4))
        assert llm.reset_prefix_cache()
        embedding_of(model)[3] = math.nan
        generate(llm, [[*range(10, 22), 3, 5], *sound], scoring(1))
        assert_same_outputs(generate(llm, sound, plain(4)), expected)

    @pytest.mark.parametrize("how", ["with given ids", "with no cache"])
    def test_a_group_shares_the_kv_below_its_start_row(self, llm, model, how):
        prompt = random_tokens(320)
        group = [prompt + random_tokens(20, seed=1 + n) for n in range(8)]
        options = {"prompt_logprob_start": 320}
        if how == "with given ids":
            options["prompt_logprob_token_ids"] = np.arange(19 * 2).reshape(19, 2)
        else:
            set_policy(llm, "cache: {size: 0}")
        outputs = generate(llm, group, scoring(1, **options))
        assert [output.num_cached_tokens >= 304 for output in outputs] == [0] + [1] * 7
        for output in outputs:
            assert_matches_transformers(output, llm.model_config.model, 1, 320)


def embedding_of(model):
    return next(p for name, p in model.named_parameters() if "embed" in name).data

"""Turning it on, leaving it off, observing, and sharing vLLM with other extensions."""

import asyncio
import logging
import os
import pickle
import re
import subprocess
import sys

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from admission.engine import activation
from admission.engine.settings import Settings
from admission.policy import PolicyError
from admission.policy.source import PolicySource
from tests.support import (
    MIB,
    assert_matches_transformers,
    assert_same_outputs,
    core_of,
    engine,
    generate,
    guarded,
    metric,
    narrow_model,
    plain,
    random_tokens,
    scoring,
)
from tests.support.engines import OWN_PROCESS
from tests.support.extensions import FORCED_TOKEN, ForcesOneToken

PROMPT = random_tokens(200)
SPLITTING = "scoring: {max_rows_per_step: 50}"
EXTENSIONS = "tests.support.extensions"


def run_python(program, **env):
    return subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )


def test_installed_but_off_it_wraps_only_what_builds_an_engine(models):
    result = run_python(
        f"""
import sys
from vllm import LLM
llm = LLM({str(models("llama"))!r})
llm.generate([[5, 6]])
assert not hasattr(llm.llm_engine.engine_core.engine_core.collective_rpc, "__wrapped__")
print(*sorted(name for name in sys.modules if name.startswith("admission.engine.")))
""",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )
    loaded = result.stdout.splitlines()[-1].replace("admission.engine.", "")
    assert loaded == "patches plugin settings versions"


def test_a_release_that_was_not_tested_is_refused(models, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.1")
    monkeypatch.setattr("admission.engine.versions.IS_SUPPORTED", False)
    arguments = EngineArgs(str(models("llama")), scheduler_cls="admission.Scheduler")
    with pytest.raises(RuntimeError, match=r"0\.35 and 0\.36; this is vLLM 0\.99\.1"):
        arguments.create_engine_config()


@pytest.mark.slow
def test_it_stops_if_its_plugin_is_hidden(models):
    program = f"""
from vllm import LLM
LLM({str(models("llama"))!r}, scheduler_cls="admission.Scheduler")
"""
    result = run_python(program, VLLM_PLUGINS="admission_testbed")
    assert result.returncode
    assert "which VLLM_PLUGINS hides" in result.stdout + result.stderr


@pytest.mark.slow
def test_spawned_processes_get_it_from_the_config(models):
    env = OWN_PROCESS | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with engine(models("llama"), 200 * MIB, policy=SPLITTING, env=env) as llm:
        assert_matches_transformers(
            generate(llm, [PROMPT], scoring(2))[0], models("llama"), 2
        )
        assert metric(llm, "decisions_total", action="split") == 1


@pytest.mark.slow
def test_a_config_from_another_process_brings_the_front_end_along(models, tmp_path):
    arguments = EngineArgs(str(models("llama")), scheduler_cls="admission.Scheduler")
    (tmp_path / "config").write_bytes(pickle.dumps(arguments.create_engine_config()))
    program = f"""
import asyncio, pickle, prometheus_client
from vllm import SamplingParams
config = pickle.load(open({str(tmp_path / "config")!r}, "rb"))
from vllm.v1.engine.async_llm import AsyncLLM
import admission

async def main():
    llm = AsyncLLM.from_vllm_config(config)
    scores = await admission.prompt_scores_async(llm, [[5, 6, 7]])
    assert scores["offsets"].tolist() == [0, 2]
    await asyncio.sleep(2.5)
    print(prometheus_client.generate_latest().decode())
    llm.shutdown()

asyncio.run(main())
"""
    result = run_python(program)
    assert result.returncode == 0, result.stderr
    assert re.search(r'admission_scored_rows_total.*"computed"} 2.0', result.stdout)


@pytest.mark.slow
def test_a_changed_function_in_a_module_that_loads_late_stops_start_up(models):
    program = f"""
import sys
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM
late = "vllm.entrypoints.openai.chat_completion.serving"
from admission.engine.patches import PATCHES
PATCHES[late[5:] + ":OpenAIServingChat"]["_create_chat_logprobs"] = "tokens"
arguments = AsyncEngineArgs({str(models("llama"))!r})
arguments.scheduler_cls = "admission.Scheduler"
config = arguments.create_engine_config()
assert late not in sys.modules
AsyncLLM.from_vllm_config(config)
"""
    assert "_create_chat_logprobs takes (token_ids," in run_python(program).stderr


def test_a_user_s_worker_and_model_runner_keep_working(models):
    with guarded(
        models("llama"), worker_cls="tests.support.own_worker.OwnWorker"
    ) as llm:
        assert_matches_transformers(
            generate(llm, [PROMPT], scoring(2))[0], models("llama"), 2
        )
        worker = core_of(llm).model_executor.driver_worker.worker
        assert type(worker).__name__ == "AdmissionOwnWorker"
        assert worker.model_runner.samples == 1
        assert metric(llm, "chunk_rows_count") == 1


def test_a_wrong_policy_stops_start_up(models):
    message = (
        r"policy.yaml, line 1: unknown key 'memory.bugdet'; expected one of budget"
    )
    with (
        pytest.raises(PolicyError, match=message),
        engine(models("llama"), policy="memory: {bugdet: 1}"),
    ):
        pass


def test_a_diffusion_model_is_refused_with_the_reason(models, monkeypatch):
    config = EngineArgs(str(models("llama"))).create_engine_config()
    monkeypatch.setitem(vars(config.model_config), "is_diffusion", True)
    with pytest.raises(ValueError, match="does not support diffusion models"):
        activation.turn_on(config, Settings(PolicySource(None)), "admission.Scheduler")


@pytest.mark.parametrize("name", ["OwnScheduler", "OwnSchedulerOnOurs"])
def test_a_user_s_scheduler_keeps_working(models, name):
    with engine(
        models("llama"), policy=SPLITTING, scheduler_cls=f"{EXTENSIONS}.{name}"
    ) as llm:
        assert_matches_transformers(
            generate(llm, [PROMPT], scoring(2))[0], models("llama"), 2
        )
        assert core_of(llm).scheduler.steps >= 4


def test_a_user_s_logits_processor_sees_every_chunk(models):
    options = {
        "logits_processors": [ForcesOneToken],
        "policy": "memory: {budget: 200KiB}",
    }
    with engine(models("llama"), **options) as llm:
        outputs = generate(llm, [PROMPT[:n] for n in range(1, 17)], plain(3))
        assert {tuple(o.outputs[0].token_ids) for o in outputs} == {(FORCED_TOKEN,) * 3}
        assert metric(llm, "decisions_total", action="shrink") > 0


def test_a_user_s_stat_logger_keeps_working(models):
    finished = []

    class Counting(StatLoggerBase):
        def __init__(self, *args, **kwargs):
            pass

        def record(self, scheduler_stats, iteration_stats, *args, **kwargs):
            finished.extend(
                iteration_stats.finished_requests if iteration_stats else ()
            )

        def log_engine_initialized(self):
            pass

    async def serve_one():
        arguments = AsyncEngineArgs(
            str(models("llama")), dtype="float32", scheduler_cls="admission.Scheduler"
        )
        llm = AsyncLLM.from_engine_args(arguments, stat_loggers=[Counting])
        try:
            prompt = {"type": "token", "prompt_token_ids": PROMPT}
            return [output async for output in llm.generate(prompt, scoring(1), "0")]
        finally:
            llm.shutdown()

    assert_matches_transformers(asyncio.run(serve_one())[-1], models("llama"), 1)
    assert [stats.num_prompt_tokens for stats in finished] == [200]


def test_engines_in_one_process_keep_their_own_policies(models):
    with engine(models("llama"), policy=SPLITTING, env=OWN_PROCESS) as splitting:
        del os.environ["ADMISSION_POLICY"]
        with (
            guarded(models("llama"), env=OWN_PROCESS) as default,
            engine(models("llama"), env=OWN_PROCESS) as off,
        ):
            for llm, cached in (splitting, 192), (default, 192), (off, 0):
                assert (
                    generate(llm, [PROMPT] * 2, scoring(1))[1].num_cached_tokens
                    == cached
                )
            assert metric(splitting, "decisions_total", action="split") == 1
            assert metric(default, "decisions_total", action="split") == 0


def test_observing_changes_no_step_and_no_bit(models):
    prompts, runs = [PROMPT, PROMPT, PROMPT[:9]], []
    params = [scoring(2), scoring(2000), plain(5, logit_bias={9: 1.0})]
    for policy in (None, "mode: observe\nmemory: {budget: 100KiB}\n" + SPLITTING):
        with engine(models("llama"), policy=policy, max_logprobs=-1) as llm:
            runs.append(
                (generate(llm, prompts, params), core_of(llm).num_executed_steps)
            )
            if policy:
                for action in ("split", "defer", "refuse"):
                    assert (
                        metric(llm, "decisions_total", action=action, mode="observe")
                        > 0
                    )
                assert metric(llm, "decisions_total", mode="enforce") == 0
                assert metric(llm, "refusals_total", mode="enforce") == 0
                assert metric(llm, "scored_rows_total", source="computed") == 2 * 199
    assert_same_outputs(runs[1][0], runs[0][0], tolerance=0)
    assert runs[1][1] == runs[0][1]


def test_observing_warns_before_the_step_that_ends_stock(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with engine(narrow_model(128_256), 200 * MIB, policy="mode: observe") as llm:
        generate(llm, [PROMPT], scoring(1))
        assert "may end the engine" not in caplog.text
        assert metric(llm, "underestimates_total") == 0
        with pytest.raises(RuntimeError, match="allocate"):
            generate(llm, [PROMPT * 5], scoring(1))
    assert "needs 489" in caplog.text
    assert "may end the engine" in caplog.text

"""`admission.read_metrics`, on real offline engines."""

import time
from importlib.metadata import version

import pytest
from vllm import SamplingParams

import admission
from admission.engine.core import READING_SECONDS
from tests.operator.prometheus import eventually
from tests.support import MIB, engine, random_tokens
from tests.support.engines import OWN_PROCESS, as_a_known_program

ON = {"scheduler_cls": "admission.Scheduler", "dtype": "float32"}
COMPUTED_ROWS = 'admission_scored_rows_total{source="computed"}'


def score(llm, length):
    prompt = {"prompt_token_ids": random_tokens(length, seed=length)}
    llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=1))


def headroom(llm):
    return admission.read_metrics(llm)["admission_headroom_bytes"]


@pytest.mark.parametrize("stats_off", [True, False])
def test_each_engine_in_this_process_counts_its_own_rows(models, stats_off):
    with engine(models("llama"), disable_log_stats=stats_off, **ON) as llm:
        assert admission.read_metrics(llm)[COMPUTED_ROWS] == 0
        score(llm, 100)
        score(llm, 30)
        assert admission.read_metrics(llm)[COMPUTED_ROWS] == 99 + 29


@pytest.mark.parametrize(
    ("mode", "scorer"), [("enforce", "torch"), ("observe", "vllm")]
)
def test_info_says_how_the_engine_runs_now(models, mode, scorer):
    def info(sealed):
        labels = f'version="{version("vllm-admission")}",mode="{mode}"'
        return {f'admission_info{{{labels},scorer="{scorer}",sealed="{sealed}"}}': 1}

    def exported():
        return {k: v for k, v in admission.read_metrics(llm).items() if "_info" in k}

    with (
        as_a_known_program(),
        engine(models("llama"), policy=f"mode: {mode}", env=OWN_PROCESS, **ON) as llm,
    ):
        assert exported() == info("true")
        llm.collective_rpc("check_health")
        assert exported() == info("false")


def test_an_engine_with_the_plugin_off_says_so(models):
    with engine(models("llama"), dtype="float32") as llm:
        score(llm, 10)
        with pytest.raises(ValueError, match="is off in this engine"):
            admission.read_metrics(llm)


def test_an_idle_engine_reads_its_headroom_unless_it_sleeps(models):
    with engine(models("llama"), 400 * MIB, env=OWN_PROCESS, **ON) as llm:
        score(llm, 100)
        assert admission.read_metrics(llm)[COMPUTED_ROWS] == 99
        assert headroom(llm) > 300 * MIB

        llm.sleep(level=0)
        llm.collective_rpc("set_headroom", args=(200 * MIB,))
        time.sleep(READING_SECONDS)
        assert headroom(llm) > 300 * MIB

        llm.wake_up()
        eventually(lambda: headroom(llm) < 210 * MIB)
        # Reports must not queue up for `generate` to work through.
        assert llm.llm_engine.engine_core.outputs_queue.qsize() <= 1
        score(llm, 30)
        assert admission.read_metrics(llm)[COMPUTED_ROWS] == 99 + 29

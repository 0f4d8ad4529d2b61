"""For a machine with both a GPU and vLLM: `ADMISSION_TESTBED=0 pytest` this file."""

from tests.scoring.conftest import needs_gpu
from tests.support import (
    assert_same_outputs,
    engine,
    generate,
    metric,
    plain,
    random_tokens,
    scoring,
)
from tests.support.engines import OWN_PROCESS

SPAWN = OWN_PROCESS | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


@needs_gpu
def test_no_step_waits_for_the_device(models):
    stem = random_tokens(3000)
    prompts = [[*stem, 20], [*stem, 21], *(stem[:n] for n in range(1, 65))]
    params = [scoring(20)] * 2 + [plain(1, temperature=0.8, top_k=1, seed=0)] * 64
    options = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.3}
    with engine(models("wide"), env=SPAWN, **options) as llm:
        expected = generate(llm, prompts, params)
    env = SPAWN | {"VLLM_GPU_SYNC_CHECK": "error"}
    with engine(
        models("wide"), policy="memory: {budget: 32MiB}", env=env, **options
    ) as llm:
        assert_same_outputs(
            generate(llm, prompts, params)[:2], expected[:2], tolerance=0.25
        )
        assert metric(llm, "decisions_total", action="shrink") > 0
        assert metric(llm, "underestimates_total") == 0

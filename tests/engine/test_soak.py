import pytest

from benchmarks.soak.traffic import soak


@pytest.mark.parametrize(
    "engine",
    [
        "attention",
        *(pytest.param(e, marks=pytest.mark.slow) for e in ("speculation", "hybrid")),
    ],
)
def test_a_short_soak(engine):
    result = soak(engine, 400, failure_rate=0.1)
    assert result.answered + result.abandoned == 400
    assert min(result.abandoned, result.stalled, result.weight_updates) > 0
    recoveries = result.metrics["admission_oom_recoveries_total"]
    assert recoveries >= result.forced_failures > 5
    assert result.metrics["vllm:num_preemptions_total"] > 0
    for halfway, at_the_end in zip(*result.resident_mib, strict=True):
        assert at_the_end < halfway + 32

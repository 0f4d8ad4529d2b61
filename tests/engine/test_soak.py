from benchmarks.soak import soak


def test_a_short_soak():
    result = soak(200, plugin=True)
    assert not result.died
    assert result.answered + result.aborted == 200
    assert result.aborted > 0
    assert result.metrics["preemptions"] > 0
    assert (
        result.metrics['admission_decisions_total{action="shrink",mode="enforce"}'] > 0
    )
    for halfway, at_the_end in zip(*result.resident_mib, strict=True):
        assert at_the_end < halfway + 32

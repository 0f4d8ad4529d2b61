"""Results as Python objects, and what they ask of the garbage collector."""

import copy
import gc
import pickle
import sys
from unittest import mock

import pytest
from vllm.logprobs import Logprob

from admission.engine.frontend.results.logprob_arrays import Rows
from tests.frontend.conftest import awkward_scores


@pytest.fixture(scope="module")
def rows():
    return Rows(*awkward_scores(list(range(3, 2003)), 3), token_text=None)


def test_results_are_real_objects_that_share_nothing(rows):
    both = rows.objects() + rows.objects()
    entries = [entry for row in both for entry in row.values()]
    assert {type(row) for row in both} == {dict}
    assert {type(entry) for entry in entries} == {Logprob}
    assert len(set(map(id, both + entries))) == len(both) + len(entries)
    assert pickle.loads(pickle.dumps(both)) == copy.deepcopy(both) == both


def test_the_collector_has_nothing_to_walk(rows):
    results = rows.objects()
    entries = [entry for row in results for entry in row.values()]
    assert not any(map(gc.is_tracked, results + entries))


def test_results_are_freed_without_the_collector(rows):
    results = rows.objects()
    witness = object()
    unused = sys.getrefcount(witness)
    next(iter(results[0].values())).decoded_token = witness
    results[1]["note"] = witness
    del results
    assert sys.getrefcount(witness) == unused


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_alone(rows, enabled):
    gc.enable() if enabled else gc.disable()
    try:
        before = gc.get_threshold(), gc.get_freeze_count(), enabled
        with mock.patch.object(gc, "disable") as disable:
            rows.objects()
        assert (gc.get_threshold(), gc.get_freeze_count(), gc.isenabled()) == before
        assert not disable.called
    finally:
        gc.enable()

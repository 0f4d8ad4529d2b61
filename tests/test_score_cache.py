import hashlib
import tracemalloc

import numpy as np
import pytest

from admission.reuse.cache import Entry, ScoreCache
from admission.reuse.sheet import ScoreSheet


def rows(count, top_k):
    shape = count, 1 + top_k
    return (
        np.zeros(shape, np.int32),
        np.zeros(shape, np.float32),
        np.zeros(count, np.int64),
    )


def test_the_least_recently_used_goes_first():
    entries = {key: Entry(key, 0, 16, 1) for key in "abcde"}
    cache = ScoreCache(4 * entries["a"].size_bytes + 500)
    for key in "abcd":
        cache.add(entries[key])
    cache.get("a", 1)
    cache.add(entries["e"])
    assert [key for key in "abcde" if cache.get(key, 0)] == list("acde")
    assert cache.get("a", 2) is None
    assert not cache.add(Entry("a", 0, 16, 0))
    assert cache.get("a", 1) is entries["a"]
    assert not cache.add(Entry("huge", 0, 16, 1000))


@pytest.mark.parametrize(
    ("block_size", "top_k"), [(1, 0), (16, 1), (64, 20), (64, 1000)]
)
def test_a_full_cache_takes_no_more_than_its_size(block_size, top_k):
    size_bytes = 4 << 20
    tracemalloc.start()
    cache, offered_bytes = ScoreCache(size_bytes), 0
    while offered_bytes < 3 * size_bytes:
        start = 1000  # past the integers that Python shares
        sheet = ScoreSheet(start, start + block_size, top_k)
        key = hashlib.sha256(str(offered_bytes).encode()).digest(), offered_bytes
        entry = Entry(key, start, start + block_size, top_k)
        cache.add(entry)
        sheet.promise(entry)
        sheet.append(rows(block_size, top_k))
        offered_bytes += entry.size_bytes
    del sheet
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.6 * size_bytes < held_bytes <= size_bytes

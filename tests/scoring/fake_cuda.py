"""Runs the GPU's path on tensors that have shapes but no memory, and watches it.

Reading a value, which would make the host wait for a GPU, raises on such tensors.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from admission.scoring import Head, Query, triton_kernels

KERNELS = ("find_targets", "reduce_tile", "finish_rows")


class Watch(TorchDispatchMode):
    """Counts launches by name, and the bytes of the tensors that are made.

    Scratch inside one of torch's operations, such as a sort, is not seen.
    """

    def __init__(self):
        super().__init__()
        self.launches = Counter()
        self.peak_bytes = self.largest_bytes = 0
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if function.namespace == "prim" or function.is_view or name == "_unsafe_view":
            return result
        if "empty" not in name:
            self.launches[name] += 1
        if not function._schema.is_mutable:
            self._live.update(t.untyped_storage() for t in tree_leaves(result))
            # torch's CUDA allocator deals in multiples of 512 bytes.
            sizes = [-(-storage.nbytes() // 512) * 512 for storage in self._live]
            self.peak_bytes = max(self.peak_bytes, sum(sizes))
            self.largest_bytes = max(self.largest_bytes, *sizes)
        return result


@contextmanager
def watching():
    with ExitStack() as stack:
        watch = stack.enter_context(Watch())

        class Kernel(str):
            def __getitem__(self, grid):
                return lambda *args, **kwargs: watch.launches.update([str(self)])

        for name in KERNELS:
            stack.enter_context(mock.patch.object(triton_kernels, name, Kernel(name)))
        yield watch


@contextmanager
def fake_problem(rows, vocab_size, hidden_size, top_k, dtype=torch.bfloat16):
    """Hidden states, a head, and a query whose rows are scattered as in a step."""
    with FakeTensorMode(), torch.device("cuda"):
        ids = torch.empty(rows, dtype=torch.int64)
        yield (
            torch.empty(2 * rows, hidden_size, dtype=dtype),
            Head(torch.empty(vocab_size, hidden_size, dtype=dtype), vocab_size),
            Query(ids, top_k, positions=ids),
        )


def watch_scoring(scorer, hidden, query, chunk_rows):
    with watching() as watch:
        scorer.score(hidden, query, chunk_rows)
    return watch

"""Triton's real dispatch and compiler, for a GPU that is not there.

Run as a program, since the tests' own process has Triton's interpreter switched on.
Tensors stay on the CPU, which gives them real addresses, and nothing is launched.
"""

import itertools
import json
import re
import sys
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from admission.scoring import Head, ModelHead, Query, Scorer, self_check, triton_kernels
from tests.scoring.conftest import ThreadRanks, WideningMatmul, scorer_for

KERNELS = ("find_targets", "reduce_tile", "finish_rows")
CPU = torch.device("cpu")


def pretend(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


def head_of(kind, vocab_size=9001):
    """`kind` is a type, then any of "capped", "biased" and "widened"."""
    dtype, *traits = kind.split()
    weight = torch.zeros(vocab_size, 24, dtype=getattr(torch, dtype))
    return Head(
        weight,
        vocab_size,
        bias=weight[:, 0].contiguous() if "biased" in traits else None,
        soft_cap=30 if "capped" in traits else None,
        widens="widened" in traits,
    )


def warm_up(head):
    scorer = scorer_for(head, device="cuda")
    with WideningMatmul():
        self_check.check_all(scorer, CPU)
    return scorer.reduction


def compile_all(capability, *kinds):
    """For each kernel that start-up compiles: its name, and its widest load in bits."""
    pretend(int(capability))
    for kind in kinds:
        warm_up(head_of(kind))
    found = []
    for name in KERNELS:
        kernels, *_ = getattr(triton_kernels, name).device_caches[int(capability)]
        for kernel in kernels.values():
            assert kernel.asm["cubin"] and f"sm_{capability}" in kernel.asm["ptx"]
            loads = re.findall(r"ld\.global(?:\.v(\d))?\.[a-z](\d+)", kernel.asm["ptx"])
            found.append((name, max(int(n or 1) * int(bits) for n, bits in loads)))
    return found


def variants(*kinds):
    """For each kind of head: the variants at start-up, and the new ones in serving."""
    pretend(90)
    seen, counts = set(), {}

    def note(key, fn, **_):
        seen.add((fn.name, key))
        return True  # which skips the compiling

    triton.knobs.runtime.jit_cache_hook = note
    for kind in kinds:
        seen.clear()
        reduction = warm_up(head_of(kind))
        at_start = set(seen)
        with WideningMatmul():
            serve(kind, reduction)
        counts[kind] = len(at_start), sorted(seen - at_start)
    return counts


def queries(rows):
    # At odd offsets, as they are after one upload.
    ids = torch.zeros(1 + 18 * rows, dtype=torch.int64)[1:]
    for top_k in (0, 1, 16, 33, 100, 256, 257):
        yield Query(ids[:rows], top_k)
        for width in (1, 16):
            given_ids = ids[rows:][: rows * width].view(rows, width)
            temperatures = torch.ones(1 + rows)[1:]
            yield Query(
                ids[:rows], top_k, given_ids, temperatures, True, True, ids[-rows:]
            )


def serve(kind, reduction):
    """Requests of many shapes, to the head as it was and as a trainer may change it."""
    for vocab_size, rows in itertools.product((8193, 1024), (1, 16, 67)):
        head = head_of(kind, vocab_size)
        hidden = head.weight.new_zeros(rows + 1, 25)[1:, 1:]
        shape = replace(head.shape(), device="cuda")
        scorers = [
            Scorer(replace(head, **change), shape, reduction=reduction)
            for change in ({}, {"scale": 2}, {"soft_cap": None}, {"soft_cap": 5})
        ]
        for dtype, skip in itertools.product(
            (head.dtype, torch.float32, torch.float64), (0, 1)
        ):
            logits = torch.zeros(rows, skip + vocab_size, dtype=dtype)[:, skip:]
            own = ModelHead(lambda x, y=logits: y[: len(x)], vocab_size, head.dtype)
            scorers.append(
                Scorer(own, replace(shape, tiled=False), reduction=reduction)
            )
        for scorer, query in itertools.product(scorers, queries(rows)):
            scorer.score(hidden, query, chunk_rows=64)
    if not head.widens:  # the stand-in for its matmul does not reach other threads
        halves = [
            replace(head, weight=head.weight[:512], vocab_start=s) for s in (0, 512)
        ]
        for query in queries(rows):
            for outcome in ThreadRanks(2).score(halves, hidden, query, device="cuda"):
                outcome.result()


def _compile_only(kernel, run, *args, warmup, **kwargs):
    return run(kernel, *args, warmup=True, **kwargs)


if __name__ == "__main__":
    triton.JITFunction.run = partialmethod(_compile_only, triton.JITFunction.run)
    self_check.Trial._agrees = lambda *_: True  # no kernel has run
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

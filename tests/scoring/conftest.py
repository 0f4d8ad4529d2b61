"""These tests need no vLLM. With ADMISSION_TESTBED=0 they also run on a GPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from admission.cost.step import chunk_sizes
from admission.scoring import ModelHead, Scorer, is_allocation_failure
from admission.scoring.ranks import ONE_RANK
from admission.scoring.shards import Call, score_shards
from tests import phantom

needs_gpu = pytest.mark.skipif(
    phantom.IS_ON or not torch.cuda.is_available(), reason="needs a real CUDA GPU"
)
needs_interpreter = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter"
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def problem(rows, vocab_size, hidden_size=32, dtype=torch.float32, device="cpu"):
    """Hidden states, a weight and targets, with logits spread as a model's are."""
    generator = torch.Generator().manual_seed(rows + vocab_size)
    hidden = torch.randn(rows, hidden_size, generator=generator)
    weight = (
        torch.randn(vocab_size, hidden_size, generator=generator) * 2 / hidden_size**0.5
    )
    targets = torch.randint(vocab_size, (rows,), generator=generator)
    return hidden.to(device, dtype), weight.to(device, dtype), targets.to(device)


def logits_of(head, hidden):
    """As vLLM computes them."""
    if head.widens:
        hidden = hidden.float()
    bias = None if head.bias is None else head.bias.to(hidden.dtype)
    logits = torch.nn.functional.linear(hidden, head.weight.to(hidden.dtype), bias)
    if head.soft_cap:
        logits = (logits / head.soft_cap).tanh() * head.soft_cap
    return logits * head.scale if head.scale != 1 else logits


def scorer_for(head, tiled=True, ranks=ONE_RANK, **changes):
    """`changes` go to its shape: `device="cuda"` takes a GPU's path on a CPU."""
    shape = replace(head.shape(ranks.size), tiled=tiled, **changes)
    if tiled:
        return Scorer(head, shape, ranks)
    own = ModelHead(lambda hidden: logits_of(head, hidden), head.vocab_size, head.dtype)
    return Scorer(own, shape, ranks)


def assert_right(scores, logits, targets, top_k, tolerance=1e-4):
    truth = logits.double().log_softmax(-1)
    token_ids, logprobs, ranks = scores
    assert token_ids.shape == logprobs.shape == (len(logits), 1 + top_k)
    assert token_ids[:, 0].tolist() == targets.tolist()
    assert all(len(set(row)) == top_k for row in token_ids[:, 1:].tolist())
    close = {"rtol": 0, "atol": tolerance, "check_dtype": False}
    torch.testing.assert_close(logprobs, truth.gather(1, token_ids.long()), **close)
    torch.testing.assert_close(logprobs[:, 1:], truth.topk(top_k).values, **close)
    own = truth.gather(1, targets[:, None])
    assert ((truth > own + tolerance).sum(1) < ranks).all()
    assert (ranks <= (truth >= own - tolerance).sum(1)).all()


def spoiled(name, argument, change, **only_if):
    """Have one of the Triton kernels take a wrong value, in the variants `only_if`."""
    from admission.scoring import triton_kernels

    kernel = getattr(triton_kernels, name)

    class Spoiled:
        def __getitem__(self, grid):
            return partial(self.launch, grid)

        def launch(self, grid, *args, **options):
            named = dict(zip(kernel.arg_names, args, strict=True))
            if all(named[key] == value for key, value in only_if.items()):
                named[argument] = change(named[argument])
            kernel[grid](**named, **options)

    return mock.patch.object(triton_kernels, name, Spoiled())


class WideningMatmul(TorchFunctionMode):
    """cuBLAS's float32 product of 16-bit matrices, for a CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.mm and "out_dtype" in kwargs and args[0].is_cpu:
            return torch.mm(args[0].float(), args[1].float(), out=kwargs["out"])
        return function(*args, **kwargs or {})


class ThreadRanks:
    """Tensor-parallel ranks as threads, which note the largest tensor sent.

    One runs at a time, since Triton's interpreter keeps its state in globals.
    """

    def __init__(self, size):
        self.size, self.most_sent = size, 0
        self.barrier = threading.Barrier(size, timeout=60)
        self.turn = threading.Lock()
        self.values = {}

    def exchange(self, value):
        self.values[threading.get_ident()] = value
        self.turn.release()
        try:
            self.barrier.wait()
            values = [self.values[thread] for thread in sorted(self.values)]
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return values

    def all_reduce(self, tensor):
        return sum(self.exchange(tensor.clone()))

    def all_gather(self, tensor):
        self.most_sent = max(self.most_sent, tensor.numel())
        return torch.cat(self.exchange(tensor))

    def least_of(self, values):
        return list(map(min, zip(*self.exchange(values), strict=True)))

    def attempt(self, work):
        try:
            return work()
        except RuntimeError as error:
            if not is_allocation_failure(error):
                raise

    def attempt_ever_smaller(self, work, chunk_rows):
        tries = (self.attempt(partial(work, rows)) for rows in chunk_sizes(chunk_rows))
        return next((result for result in tries if result is not None), None)

    def score(self, heads, hidden, query, chunk_rows=32, **changes):
        def work(head):
            with self.turn:
                scorer = scorer_for(head, ranks=self, **changes)
                call = Call(len(query.targets), chunk_rows, lambda: (hidden, query))
                return score_shards(scorer, [call], self)[0]

        with ThreadPoolExecutor(self.size) as pool:
            return [pool.submit(work, head) for head in heads]

"""These tests need only torch. With ADMISSION_TESTBED=0 they also run on a GPU."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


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

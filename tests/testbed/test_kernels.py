"""What an engine's launches do not reach: 16-bit logits, ties and odd values."""

import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample import gumbel, logprob

from admission.testbed.kernels.stand_in import STAND_INS
from admission.testbed.kernels.top_k_top_p import filter_in_place

VOCAB_SIZE = 2500


def random_logits(rows):
    generator = torch.Generator().manual_seed(0)
    return 3 * torch.randn(rows, VOCAB_SIZE, generator=generator)


def use(monkeypatch, interpreted):
    for each in STAND_INS:
        monkeypatch.setattr(
            each.module, each.name, each.kernel if interpreted else each
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_scores_and_ranks_equal_the_kernels(monkeypatch, dtype):
    logits = random_logits(8).to(dtype)[:, :-7]  # strided, like a padded head's
    logits[:, :6] = torch.tensor([0.0, -0.0, 2.5, -2.5, -torch.inf, 1e-7])
    logits[6, 9] = logits[7, 6] = torch.nan
    targets = torch.tensor([0, 1, 2, 3, 4, 5, 2, 6])
    use(monkeypatch, interpreted=False)
    actual = logprob.compute_topk_scores(logits, 0, targets)
    use(monkeypatch, interpreted=True)
    # The interpreter has no bfloat16 arithmetic.
    expected = logprob.compute_topk_scores(logits.float(), 0, targets)
    torch.testing.assert_close(actual[:3], expected[:3], equal_nan=True)


@pytest.mark.parametrize("is_drafting", [False, True])
def test_a_seed_picks_the_kernels_token(monkeypatch, is_drafting):
    def sample(interpreted):
        use(monkeypatch, interpreted)
        return gumbel.gumbel_sample(
            random_logits(4),
            expanded_idx_mapping=torch.tensor([2, 0, 1, -1]),
            temperature=torch.tensor([0.0, 4.0, 9.0]),
            seed=torch.tensor([1, -(2**62), 2**40 + 3]),
            pos=torch.tensor([0, 5, 70_000, 1]),
            apply_temperature=True,
            is_drafting=is_drafting,
        ).tolist()

    assert sample(interpreted=False) == sample(interpreted=True)


@pytest.mark.parametrize("k", [None, [1, 50, VOCAB_SIZE, 900]])
@pytest.mark.parametrize("p", [None, [0.5, 1.0, 0.9, 1e-9]])
def test_filtering_in_place_equals_sorting(k, p):
    k, p = (x and torch.tensor(x) for x in (k, p))
    expected = apply_top_k_top_p_pytorch(random_logits(4), k, p)
    assert torch.equal(filter_in_place(random_logits(4), k, p), expected)


def test_top_k_keeps_the_lowest_ids_of_a_tie():
    logits = filter_in_place(torch.tensor([[1.0, 2, 1, 1, 0]]), torch.tensor([3]), None)
    assert logits.isfinite().tolist() == [[True, True, True, False, False]]

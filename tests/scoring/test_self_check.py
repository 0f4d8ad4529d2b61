"""The check passes sound kernels, and notices each kind of wrong result."""

from dataclasses import replace

import pytest
import torch

from admission.scoring import Head
from admission.scoring.self_check import Trial, WrongScoresError, check_all
from tests.scoring.conftest import needs_gpu, needs_interpreter, scorer_for, spoiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, on -inf

CPU = torch.device("cpu")
TRAITS = {"plain": {}, "capped": {"soft_cap": 3.0, "scale": 0.7}}


def scorer_of(dtype, device="cpu", **traits):
    weight = torch.zeros(5, 4, dtype=dtype, device=device)
    return scorer_for(replace(Head(weight, 5, bias=weight[0]), **traits), device="cuda")


@needs_interpreter
@pytest.mark.parametrize("traits", TRAITS.values(), ids=TRAITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_sound_kernels_pass(dtype, traits):
    trial = Trial(scorer_of(dtype, **traits), CPU)
    trial.check(32, entropy=True)
    trial.check(0, entropy=True, model_dtype=torch.float32)


@pytest.mark.parametrize("traits", TRAITS.values(), ids=TRAITS)
def test_so_does_the_definition_in_torch_in_bfloat16(traits):
    head = replace(Head(torch.zeros(5, 4).bfloat16(), 5), **traits)
    Trial(scorer_for(head), CPU).check(32, entropy=True)


@needs_gpu
@pytest.mark.parametrize("traits", TRAITS.values(), ids=TRAITS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_variant_passes_on_this_card(dtype, traits):
    check_all(scorer_of(dtype, "cuda", **traits), torch.device("cuda"))


@needs_interpreter
@pytest.mark.parametrize(
    ("kernel", "argument", "change"),
    [
        ("find_targets", "has_bias", lambda _: 0),
        ("find_targets", "size", lambda size: size - 4),
        ("reduce_tile", "is_first", lambda _: 1),
        ("reduce_tile", "width", lambda width: width // 8 * 8),
        ("reduce_tile", "first_id", lambda first: first and first + 1),
        ("reduce_tile", "has_temperatures", lambda _: 0),
        ("reduce_tile", "ENTROPY", lambda _: False),
        ("finish_rows", "must_sort", lambda _: 0),
        ("finish_rows", "num_given", lambda _: 0),
        ("reduce_tile", "ranks", torch.zeros_like),
    ],
)
def test_a_spoiled_kernel_fails(kernel, argument, change):
    trial = Trial(scorer_of(torch.float16), CPU)
    with spoiled(kernel, argument, change), pytest.raises(WrongScoresError):
        trial.check(32, entropy=True)

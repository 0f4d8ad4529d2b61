"""Each stand-in against the kernel that it replaces, on a real engine's launches."""

from collections import Counter

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from admission.testbed.kernels.stand_in import STAND_INS, StandIn
from tests.support import NGRAM, engine, random_tokens

FEW_TOKENS = [20, 21, 1500]
REQUESTS = [
    {"temperature": 0, "prompt_logprobs": 2, "logprobs": 2},
    {"temperature": 0.7, "min_p": 0.1, "seed": -5, "logit_bias": {30: 4.0, 31: -2.0}},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2,
     "allowed_token_ids": FEW_TOKENS, "seed": 2**40},
    {"temperature": 0, "allowed_token_ids": FEW_TOKENS[:1]},
    {"bad_words": ["ab", "hello"], "min_tokens": 3, "stop_token_ids": [40], "seed": 1},
    {"structured_outputs": StructuredOutputsParams(regex="[a-c]{9}"), "seed": 2},
]  # fmt: skip


def shadow(monkeypatch, llm):
    """Make every launch run both ways and compare all that it could have written."""
    launches = Counter()
    stand_in_launcher = StandIn.__getitem__
    (tables,) = llm.collective_rpc(lambda worker: worker.model_runner.block_tables)
    behind_pointers = [t.gpu for t in tables.block_tables] + tables.input_block_tables

    def launcher(stand_in, grid):
        def launch(*args, **kwargs):
            given = [*args, *kwargs.values(), *behind_pointers]
            tensors = [t for t in given if isinstance(t, torch.Tensor)]
            before = [t.clone() for t in tensors]
            stand_in.kernel[grid](*args, **kwargs)
            expected = [t.clone() for t in tensors]
            for tensor, value in zip(tensors, before, strict=True):
                tensor.copy_(value)
            stand_in_launcher(stand_in, grid)(*args, **kwargs)
            torch.testing.assert_close(
                tensors, expected, equal_nan=True, msg=f"{stand_in.name}: {{}}".format
            )
            launches[stand_in.name] += 1

        return launch

    monkeypatch.setattr(StandIn, "__getitem__", launcher)
    return launches


@pytest.mark.slow
def test_every_stand_in_writes_what_its_kernel_writes(models):
    small = {
        "dtype": "float32",
        "block_size": 16,
        "max_model_len": 128,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 8,
    }
    launches = Counter()
    # Gemma has two KV groups, one of them a sliding window.
    model = models("gemma2", vocab_size=2003)
    with (
        engine(model, speculative_config=NGRAM, **small) as llm,
        pytest.MonkeyPatch.context() as patch,
    ):
        counted = shadow(patch, llm)
        prompts = [random_tokens(n, seed=n) + FEW_TOKENS for n in (70, 1, 9, 5, 3, 2)]
        llm.generate(prompts, [SamplingParams(max_tokens=5, **r) for r in REQUESTS])
        launches += counted
    with (
        engine(models("llama"), runner="pooling", **small) as llm,
        pytest.MonkeyPatch.context() as patch,
    ):
        counted = shadow(patch, llm)
        llm.embed([random_tokens(70), random_tokens(3)])
        launches += counted
    assert launches.keys() == {stand_in.name for stand_in in STAND_INS}

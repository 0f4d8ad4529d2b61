"""A head that is changed after start-up is obeyed, however it was changed."""

from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from unittest import mock

import pytest
import torch
import transformers
from torch.nn import Parameter
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._pytree import tree_map_only

from tests.support import (
    MIB,
    assert_matches_transformers,
    core_of,
    generate,
    guarded,
    random_tokens,
    scoring,
    set_policy,
)

PROMPT = random_tokens(40)
TOP_K = 3


def masked(logits):
    """As verl masks the ids that the tokenizer lacks."""
    logits[..., 1200:] = -torch.inf
    return logits


def after(owner, name, change=masked):
    original = getattr(owner, name)
    patched = wraps(original)(lambda *args, **kwargs: change(original(*args, **kwargs)))
    return mock.patch.object(owner, name, patched)


@contextmanager
def weight_of(lm_head, weight):
    original, lm_head.weight = lm_head.weight, Parameter(weight, requires_grad=False)
    yield
    lm_head.weight = original


class Halved(torch.Tensor):
    """Like torchao's weights, it has no storage and holds its numbers elsewhere."""

    def __new__(cls, halves):
        return cls._make_wrapper_subclass(cls, halves.shape, dtype=halves.dtype)

    def __init__(self, halves):
        self.halves = halves

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            args = tree_map_only(cls, lambda weight: 2 * weight.halves, args)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].halves)
        raise NotImplementedError(function)


def another_processor(model):
    processor = object.__new__(type(model.logits_processor))
    vars(processor).update(vars(model.logits_processor), scale=2.0)
    return mock.patch.dict(model._modules, logits_processor=processor)


def global_hook(model):
    return register_module_forward_hook(
        lambda module, _, out: masked(out) if module is model.logits_processor else None
    )


def doubled(logits):
    return 2 * logits


# Name: how to change the model, what that does to the logits, and if they stay tiled.
CHANGES = {
    "compute_logits": (lambda m: after(m, "compute_logits"), masked, False),
    "its class's": (lambda m: after(type(m), "compute_logits"), masked, False),
    "to another type": (
        lambda m: after(m, "compute_logits", lambda x: doubled(x).double()),
        doubled,
        False,
    ),
    "forward": (lambda m: after(m.logits_processor, "forward"), masked, False),
    "_get_logits": (
        lambda m: after(type(m.logits_processor), "_get_logits"),
        masked,
        False,
    ),
    "apply": (lambda m: after(m.lm_head.quant_method, "apply"), masked, False),
    "a hook": (
        lambda m: m.logits_processor.register_forward_hook(lambda *io: masked(io[2])),
        masked,
        False,
    ),
    "a pre-hook": (
        lambda m: m.logits_processor.register_forward_pre_hook(
            lambda _, args: (args[0], 2 * args[1], *args[2:])
        ),
        doubled,
        False,
    ),
    "a global hook": (global_hook, masked, False),
    # vLLM multiplies by lm_head's weight without calling it, so this changes nothing.
    "a hook on lm_head": (
        lambda m: m.lm_head.register_forward_hook(lambda *io: masked(io[2])),
        torch.clone,
        False,
    ),
    "another processor": (another_processor, doubled, False),
    "scale": (
        lambda m: mock.patch.object(m.logits_processor, "scale", 2),
        doubled,
        True,
    ),
    "soft cap": (
        lambda m: mock.patch.object(m.logits_processor, "soft_cap", 0.5),
        lambda logits: 0.5 * (logits / 0.5).tanh(),
        True,
    ),
    "weight": (lambda m: weight_of(m.lm_head, 2 * m.lm_head.weight), doubled, True),
    "a tensor subclass": (
        lambda m: weight_of(m.lm_head, Halved(m.lm_head.weight)),
        doubled,
        False,
    ),
}


def runner_of(llm):
    return core_of(llm).model_executor.driver_worker.worker.model_runner


def is_tiled(llm):
    return runner_of(llm).prompt_logprobs_worker._scorers.may_tile()


@cache
@torch.no_grad()
def reference_logits(folder):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    # Only the eager attention applies soft caps.
    model = getattr(transformers, architecture).from_pretrained(
        folder, attn_implementation="eager"
    )
    return model(torch.tensor([PROMPT])).logits[0]


def assert_scores(llm, folder, change=torch.clone):
    logits = reference_logits(folder).clone()
    (output,) = generate(llm, [PROMPT], scoring(TOP_K))
    assert_matches_transformers(output, folder, TOP_K, 0, change(logits).log_softmax(1))


class TestAfterStartUp:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, models):
        with guarded(models("llama")) as llm:
            yield llm

    @pytest.mark.parametrize("name", CHANGES)
    def test_a_change_is_obeyed_and_so_is_its_undoing(self, llm, models, name):
        apply, change, stays_tiled = CHANGES[name]
        with apply(runner_of(llm).model):
            assert_scores(llm, models("llama"), change)
            assert is_tiled(llm) == stays_tiled
        assert_scores(llm, models("llama"))
        assert is_tiled(llm)

    def test_a_patched_head_keeps_to_the_budget(self, llm):
        sizes = []
        set_policy(llm, "memory: {budget: 2MiB}")
        with after(
            runner_of(llm).model,
            "compute_logits",
            lambda x: sizes.append(x.nbytes) or x,
        ):
            generate(llm, [random_tokens(1000)], scoring(TOP_K))
        set_policy(llm, "")
        assert sum(sizes) >= 1000 * 2048 * 4
        assert max(sizes) <= 2 * MIB / 3


def before_start_up(change):
    """Apply `change` to the model as soon as vLLM has loaded it."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    load = GPUModelRunner.load_model

    def load_and_change(runner, *args, **kwargs):
        load(runner, *args, **kwargs)
        change(runner.model)

    return mock.patch.object(GPUModelRunner, "load_model", load_and_change)


def test_a_tensor_subclass_from_the_start_goes_through_the_model(models):
    with ExitStack() as stack:
        apply, change, _ = CHANGES["a tensor subclass"]
        stack.enter_context(before_start_up(lambda m: stack.enter_context(apply(m))))
        with guarded(models("llama")) as llm:
            assert_scores(llm, models("llama"), change)


def test_a_patch_that_does_nothing_at_start_up_is_obeyed_once_it_does(models):
    changes = [torch.clone]
    with ExitStack() as stack:

        def patch(model):
            stack.enter_context(
                after(model, "compute_logits", lambda x: changes[-1](x))
            )

        with before_start_up(patch), guarded(models("llama")) as llm:
            changes.append(masked)
            assert_scores(llm, models("llama"), masked)


def test_a_patch_on_the_language_model_inside_another_is_obeyed(models):
    folder = models("multimodal")
    with guarded(folder) as llm:
        assert is_tiled(llm)
        with after(runner_of(llm).model.language_model, "compute_logits"):
            assert_scores(llm, folder, masked)


def test_a_patch_on_one_rank_takes_all_ranks_through_the_model(models):
    def patch_the_first(worker):
        if worker.rank == 0:
            after(worker.get_model(), "compute_logits").start()

    with guarded(models("llama"), tensor_parallel_size=2) as llm:
        assert_scores(llm, models("llama"))
        core_of(llm).model_executor.collective_rpc(patch_the_first)
        assert_scores(llm, models("llama"), masked)


def test_kernels_that_cannot_be_built_leave_the_scoring_to_stocks(models):
    from admission.engine.worker import stock_scorer

    name = "compute_prompt_logprobs_with_chunking"
    with (
        mock.patch(
            "admission.scoring.Scorer.warm_up", side_effect=RuntimeError("ptxas")
        ),
        mock.patch.object(
            stock_scorer, name, wraps=getattr(stock_scorer, name)
        ) as stocks,
        guarded(models("gemma2")) as llm,
    ):
        assert_scores(llm, models("gemma2"))
        assert stocks.called
        assert not core_of(llm).scheduler.controller.shapes.head.tiled

"""Compiles the CPU's kernel ahead of time, once for each type."""

import hashlib
import inspect
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from admission.cost.tiling import BLOCK
from admission.scoring import torch_kernel
from admission.scoring.torch_kernel import Kernel, eager_kernel, reduce_tile

logger = logging.getLogger(__name__)

_OPTIONS = {
    "cpp.dynamic_threads": True,
    # A row's sums must not depend on how many rows are beside it.
    "split_reductions": False,
    # One kernel repays neither a pool of processes nor a precompiled header.
    "compile_threads": 1,
    "cpp_cache_precompile_headers": False,
}
# Shown longer rows, the C++ back end sums them through a std::vector. That halves
# its speed, and a failure to allocate inside OpenMP would abort the process.
_EXAMPLE_COLUMNS = 3072


@cache
def compiled_kernel(dtype: torch.dtype) -> Kernel:
    """`reduce_tile` for contiguous tiles of any size. Calling it never compiles."""
    example = _example(dtype)
    try:
        from torch._dynamo import config as dynamo_config
        from torch._inductor import config

        # torch 2.11 compiles ahead of time only if asked to.
        ahead_of_time = dynamo_config.patch(enable_aot_compile=True)
        with ahead_of_time, config.patch(_OPTIONS), torch.no_grad():
            function = _load_or_compile(example)
            # The guards would refuse one row, another thread count or another grad
            # mode, none of which the generated code depends on.
            function.disable_guard_check()
            function(*example)
    except Exception as error:
        logger.warning(
            "vllm-admission: scoring is slower, as its kernel did not compile: %s",
            str(error).strip().partition("\n")[0],
        )
        return eager_kernel
    return function


def _example(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Sizes that only guide the compiler. It would take equal ones to be the same."""
    rows = 72
    blocks = torch.zeros(
        rows, _EXAMPLE_COLUMNS // BLOCK, BLOCK, dtype=dtype, device="cpu"
    )
    target, rate, sums = (
        blocks.new_ones(shape, dtype=torch.float32) for shape in (rows, rows, (rows, 3))
    )
    return blocks, target, rate, sums, blocks.new_zeros(rows, dtype=torch.int64)


def _load_or_compile(example: tuple[Tensor, ...]) -> Any:
    path = _saved_path(example[0])
    # Whatever is wrong with the saved copy, compiling replaces it.
    with suppress(Exception), path.open("rb") as file:
        return torch.compiler.load_compiled_function(file)
    for tensor in example:
        torch._dynamo.mark_dynamic(tensor, 0)
    torch._dynamo.mark_dynamic(example[0], 1)
    traced: Any = torch.compile(reduce_tile, fullgraph=True, dynamic=False)
    function = traced.aot_compile((example, {}))
    with suppress(Exception):
        function.save_compiled_function(str(path))
    return function


def _saved_path(logits: Tensor) -> Path:
    """Beside torch's own compiled code, under a name that covers all that shaped it."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    hardware = torch.backends.cpu.get_cpu_capability()
    inputs = logits.shape, logits.dtype
    key = repr(
        (inspect.getsource(torch_kernel), _OPTIONS, inputs, hardware, torch.__version__)
    )
    return Path(cache_dir()) / f"admission-{hashlib.sha256(key.encode()).hexdigest()}"

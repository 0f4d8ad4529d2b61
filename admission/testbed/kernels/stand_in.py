"""Launching a Python function as if it were a Triton kernel."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from triton.runtime.interpreter import GridExecutor

Array = np.ndarray
Function = Callable[..., Any]


class StandIn:
    """Replaces one kernel, and does the work of its whole grid in one call.

    The function names only the parameters that it needs, in lower case and
    without `_ptr`, and may ask for `grid`. One annotated `Array` gets a NumPy
    view of the tensor. Returning NotImplemented leaves the launch to the
    interpreted kernel.
    """

    def __init__(self, path: str, function: Function) -> None:
        module_name, self.name = f"vllm.v1.worker.gpu.{path}".rsplit(".", 1)
        self.module = importlib.import_module(module_name)
        self.kernel = getattr(self.module, self.name)
        self.function = function
        self.wants_array = {
            name: parameter.annotation in (Array, Array | None)
            for name, parameter in inspect.signature(function).parameters.items()
        }

    def __getitem__(self, grid: Any) -> Function:
        def launch(*args: Any, **kwargs: Any) -> None:
            given = dict(zip(self.kernel.arg_names, args, strict=False), **kwargs)
            given = {name.lower().removesuffix("_ptr"): v for name, v in given.items()}
            given["grid"] = grid
            wanted = {
                name: value.numpy()
                if self.wants_array[name] and value is not None
                else value
                for name, value in given.items()
                if name in self.wants_array
            }
            if self.function(**wanted) is NotImplemented:
                self.kernel[grid](*args, **kwargs)

        return launch


STAND_INS: list[StandIn] = []


def replaces(path: str) -> Callable[[Function], Function]:
    """Declare a stand-in for the kernel at `path`, under `vllm.v1.worker.gpu`."""

    def declare(function: Function) -> Function:
        STAND_INS.append(StandIn(path, function))
        return function

    return declare


def install() -> None:
    # vLLM's `register_kernels` takes seconds to search every module for other
    # references, and these kernels are launched only where they are defined.
    for stand_in in STAND_INS:
        setattr(stand_in.module, stand_in.name, stand_in)
    # The interpreter copies tensors to the host and back, in code that keeps them alive
    # until the next garbage collection. Ours are on the host already.
    GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda self, *copies: None

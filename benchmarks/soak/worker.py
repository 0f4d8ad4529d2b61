"""A testbed worker whose weights change, and whose allocations fail, on request."""

import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from admission.engine.patches import wrap
from admission.testbed.worker import HostWorker

CONTROLS_VARIABLE = "ADMISSION_SOAK_CONTROLS"
# By then the worker's own heap has stopped growing, and its limit is set anew.
WARM_UP_STEPS = 40
_CONTROLS = np.dtype(
    [
        # The soak writes these,
        ("version", np.int64),
        ("failure_rate", np.float64),
        # and the worker these.
        ("pid", np.int64),
        ("steps", np.int64),
        ("forced_failures", np.int64),
    ]
)


def open_controls(path: str, create: bool = False) -> Any:
    """A record in a shared file, so that the engine never hears of a change."""
    return np.memmap(path, _CONTROLS, "w+" if create else "r+", shape=(1,))[0]


def final_norm_weight(version: int, size: int) -> torch.Tensor:
    """The weight that changes. No KV depends on it, so each row has one version."""
    generator = torch.Generator().manual_seed(version)
    return 1 + 0.1 * torch.randn(size, generator=generator)


class SoakWorker(HostWorker):
    def compile_or_warm_up_model(self) -> Any:
        from admission.engine.worker.stage import SamplingStage

        assert self.vllm_config.scheduler_config.async_scheduling
        self._controls = open_controls(os.environ[CONTROLS_VARIABLE])
        self._controls["pid"] = os.getpid()
        self._version, self._rng = -1, random.Random(0)
        (self._norm,) = (
            parameter
            for name, parameter in self.get_model().named_parameters()
            if name.endswith((".norm.weight", ".embedding_norm.weight"))
        )
        wrap(SamplingStage, "attempt_ever_smaller")(self._fail_first_try)
        wrap(self.model_runner.sampler, "apply_sampling_params")(self._fail_sampler)
        wrap(self.model_runner.model_state, "compute_sample_logits")(self._fail_step)
        return super().compile_or_warm_up_model()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        if (version := int(self._controls["version"])) != self._version:
            self._norm.data.copy_(final_norm_weight(version, len(self._norm)))
            self._version = version
        if self._controls["steps"] == WARM_UP_STEPS:
            self.set_headroom(self.headroom_bytes)
        self._controls["steps"] += 1
        return super().execute_model(*args, **kwargs)

    def _fail_first_try(
        self, attempt: Callable[..., Any], stage: Any, work: Any, chunk_rows: int
    ) -> Any:
        """The scorer's, once it has done all else. It is retried in smaller chunks."""
        tries = []

        def work_then_fail(rows: int) -> Any:
            tries.append(rows)
            result = work(rows)
            if len(tries) == 1:
                self._maybe_fail()
            return result

        return attempt(stage, work_then_fail, chunk_rows)

    def _fail_sampler(self, apply: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        """It is retried on fewer rows."""
        if len(logits) > 1 + self.vllm_config.num_speculative_tokens:
            self._maybe_fail()
        return apply(logits, *args, **kwargs)

    def _fail_step(self, compute: Callable[..., Any], hidden: torch.Tensor) -> Any:
        """Without logits a step is lost, and redone. A lone request would get a 503."""
        if len(hidden) > 1 + self.vllm_config.num_speculative_tokens:
            self._maybe_fail()
        return compute(hidden)

    def _maybe_fail(self) -> None:
        if self._rng.random() < self._controls["failure_rate"]:
            self._controls["forced_failures"] += 1
            torch.empty(1 << 40, dtype=torch.uint8)  # far above the worker's limit

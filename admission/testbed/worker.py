"""vLLM's GPU worker on the CPU, under a memory limit."""

# First: it stubs the streams, events and pinning that later imports bind.
import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip

import gc
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import vocab_parallel_embedding as embedding
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from admission.testbed import is_set, memory
from admission.testbed.hold import HostHold
from admission.testbed.kernels import top_k_top_p

DEFAULT_KV_CACHE_BYTES = 256 << 20


class HostWorker(Worker):
    """It may grow by its headroom, beside what vLLM and the plugin have kept free."""

    headroom_bytes: int | None = None
    profiled_peak_bytes = 0
    awaits_first_step = False

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self.memory_hold = HostHold()
        self.set_sorting_top_k(is_set("ADMISSION_TESTBED_SORT_TOPK"))
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            "gloo",
        )
        set_random_seed(self.model_config.seed)
        # Tracing it anew for a new shape would take tens of MiB in mid-step.
        embedding.get_masked_input_and_mask = inspect.unwrap(
            embedding.get_masked_input_and_mask
        )
        gc.freeze()  # as on a GPU, or each collection while loading walks every import
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def determine_available_memory(self) -> int:
        kv_cache_bytes = self.cache_config.kv_cache_memory_bytes
        with set_current_vllm_config(self.vllm_config):
            if is_set("ADMISSION_TESTBED_WARMUP"):
                self.model_runner.profile_run()
            if is_set("ADMISSION_TESTBED_PROFILE"):
                peak_bytes = memory.peak_bytes_of(self.model_runner.profile_run)
                self.profiled_peak_bytes = peak_bytes
                if not kv_cache_bytes:  # only then does vLLM's worker keep the figure
                    self.peak_activation_memory = peak_bytes
                    self.cudagraph_memory_estimate = 0
        return kv_cache_bytes or DEFAULT_KV_CACHE_BYTES

    def compile_or_warm_up_model(self) -> CompilationTimes:
        times = CompilationTimes(language_model=0.0, encoder=0.0)
        if is_set("ADMISSION_TESTBED_WARMUP"):
            times = super().compile_or_warm_up_model()
        if (num_bytes := memory.configured_headroom_bytes()) is not None:
            self.set_headroom(num_bytes)
        self.awaits_first_step = True
        return times

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        # Threads have started since warm-up, and their stacks count.
        if self.awaits_first_step and self.headroom_bytes is not None:
            self.set_headroom(self.headroom_bytes)
        self.awaits_first_step = False
        return super().execute_model(*args, **kwargs)

    def sleep(self, level: int = 1) -> None:
        """As on a GPU, the KV cache is lost, and at level 2 the weights too."""
        if level == 2:
            for parameter in self.get_model().parameters():
                parameter.data.zero_()
        self._lose_kv_cache()

    def discard(self, tags: tuple[str, ...]) -> None:
        if "kv_cache" in tags:
            self._lose_kv_cache()

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Host memory had nowhere to go, so there is nothing to bring back."""
        self.memory_hold.release()  # vLLM empties torch's cache here too

    @torch.inference_mode()
    def _lose_kv_cache(self) -> None:
        for cache in self.model_runner.kv_caches:
            cache.zero_()
        self.memory_hold.release()

    def set_headroom(self, num_bytes: int | None, rank: int | None = None) -> None:
        """Let every worker, or one rank, grow by `num_bytes`; None lifts the limit."""
        if self.parallel_config.distributed_executor_backend == "uni":
            raise ValueError(
                "a headroom needs a worker process: start the engine with "
                f"{memory.HEADROOM_VARIABLE} or distributed_executor_backend='mp'"
            )
        if rank in (None, self.rank):
            self.headroom_bytes = num_bytes
            memory.limit_growth(None)
            # Start OpenMP's threads now: it aborts if their stacks do not fit.
            torch.ones(1 << 20)
            if num_bytes is not None:
                kept_bytes = self.profiled_peak_bytes + self.memory_hold.set_aside_bytes
                memory.limit_growth(num_bytes + kept_bytes)
            self.memory_hold.publish()

    def set_sorting_top_k(self, sorting: bool) -> None:
        """Choose vLLM's sorting top-k/top-p, or the filter that works in place."""
        top_k_top_p.install(sorting)

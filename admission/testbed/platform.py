"""The platform. vLLM imports this early, so other imports stay in the methods."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from admission.testbed import memory

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class HostPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    ray_device_key = "GPU"  # which Ray only counts: start it with num_gpus

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        if parser is not None:
            parser.set_defaults(host="127.0.0.1")

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.custom_ops = ["none"]
        parallel = vllm_config.parallel_config
        parallel.disable_custom_all_reduce = True
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "admission.testbed.worker.HostWorker"
        # In a shared process, the scheduler's memory would count as the device's.
        limited = memory.configured_headroom_bytes() is not None
        if limited and parallel.distributed_executor_backend == "uni":
            parallel.distributed_executor_backend = "mp"

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "admission.testbed.attention.HostBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from admission.testbed import convolution, delta_net, experts, kernels, matmul

        kernels.install()
        experts.install()
        convolution.install()
        delta_net.install()
        matmul.install()

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels need a CUDA driver."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has seeded the CPU's generator already."""

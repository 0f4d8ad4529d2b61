"""A vLLM platform that runs the real scheduler, GPU model runner and sampler on a CPU.

ADMISSION_TESTBED=1                turns it on
ADMISSION_TESTBED_HEADROOM=200MiB  limits how far each worker may grow
ADMISSION_TESTBED_PROFILE=1        adds the largest step's peak to that limit
ADMISSION_TESTBED_SORT_TOPK=1      keeps the sorting top-k/top-p of GPUs before SM80
ADMISSION_TESTBED_WARMUP=1         runs vLLM's profile run and warm-up
"""

import os

from admission.testbed import memory

REQUIRED_ENV = {
    # Triton reads this as each kernel is defined, its own library included.
    "TRITON_INTERPRET": "1",
    # vLLM accepts a Triton without a driver only if this is set and empty.
    "CUDA_VISIBLE_DEVICES": "",
}
DEFAULT_ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    # `vllm serve` would spawn, and every process would import vLLM again.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # These caches grow with every new matmul shape and would eat the headroom.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",
    "LRU_CACHE_CAPACITY": "16",
    # Huge pages: a GPU pays nothing to touch fresh logits, and stock has many.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def is_set(switch: str) -> bool:
    return os.environ.get(switch) == "1"


def register() -> str | None:
    """The platform entry point. Call it yourself if Triton is imported before vLLM."""
    if not is_set("ADMISSION_TESTBED"):
        return None
    os.environ.update(DEFAULT_ENV | dict(os.environ) | REQUIRED_ENV)
    memory.return_freed_tensors_to_os()
    return "admission.testbed.platform.HostPlatform"

"""A worker's memory: what it holds against other processes, and what it has free."""

import logging
import math
import multiprocessing
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from admission.controller.budget import RESERVE_BYTES
from admission.engine.worker import encoder_outputs
from admission.headroom import CudaHold, CudaProbe, Hold, HostProbe, Probe
from admission.policy.sizes import format_size
from admission.scoring.failures import check_room

logger = logging.getLogger("vllm.admission")


_SLEEP_TAGS = frozenset({"weights", "kv_cache"})
# A forward pass leaves gaps between its tensors, so torch needs more than their peak.
# A 32B model's allocations, replayed, fail in 1.2 times the peak and fit in 1.3 times.
PEAK_WITH_GAPS = 1.4


class WorkerMemory:
    """Holds vLLM's profiled peak and the floor workspace whenever the worker is awake.

    In observe mode it holds nothing, and only reads.
    """

    def __init__(self, worker: Any, enforce: bool) -> None:
        self._worker = worker
        self._device = worker.model_runner.device
        self.reserve_bytes = RESERVE_BYTES.get(self._device.type, 0) * enforce
        self.probe: Probe
        self._hold: Hold | None
        self._encoder_outputs: encoder_outputs.EncoderOutputs | None = None
        if self._device.type == "cuda":
            self.probe = CudaProbe(self._device, enforce and _owns_process(worker))
            self._hold = CudaHold(self.probe) if enforce else None
            if enforce:
                self._encoder_outputs = encoder_outputs.install(worker.model_runner)
        elif self._device.type == "cpu":
            self.probe = HostProbe()
            # A CPU has no allocator cache, but the testbed's worker has a stand-in.
            self._hold = getattr(worker, "memory_hold", None) if enforce else None
        else:
            raise ValueError(
                f"vllm-admission cannot measure headroom on {self._device.type!r}"
            )
        self._measured_peak_bytes = 0
        self._sleeping_tags: set[str] = set()

    def set_reserve_aside(self) -> None:
        """Call it before vLLM sizes the KV cache."""
        if self._hold:
            self._hold.set_aside(self.reserve_bytes)

    def learning(self) -> AbstractContextManager[None]:
        """Around each of vLLM's steps before `take`."""
        return self._hold.learning() if self._hold else nullcontext()

    def take(self) -> None:
        """Call it once the KV cache has its memory."""
        if self._hold:
            self._make_room_for_encoder_outputs()
            peak_bytes = self._profiled_peak_bytes()
            scale = PEAK_WITH_GAPS if self._device.type == "cuda" else 1
            wanted_bytes = max(peak_bytes, int(scale * self._tensors_peak_bytes()))
            held_bytes = self._hold.take(wanted_bytes + self.reserve_bytes)
            if held_bytes < peak_bytes:
                logger.warning(
                    "vllm-admission: vLLM's largest step needs %s, and only %s could "
                    "be held for it; a smaller KV cache would leave room",
                    format_size(peak_bytes),
                    format_size(held_bytes),
                )
        else:
            self.survey()

    def restore(self) -> None:
        if self._hold:
            self._hold.restore()

    def release(self) -> None:
        if self._encoder_outputs is not None:
            self._encoder_outputs.release()
        if self._hold:
            self._hold.release()

    def survey(self) -> None:
        """Look for fragments in torch's cache. Too slow for a step."""
        if isinstance(self.probe, CudaProbe):
            self.probe.survey()

    def lend(self) -> None:
        """Let code outside torch have the held memory, until the next `restore`."""
        if self._hold:
            self._hold.lend()

    def headroom_bytes(self) -> int:
        """What is free beside the floor workspace. Negative if that is short too."""
        self.restore()
        return self.probe.free_bytes() - self.reserve_bytes

    def allowed_bytes(self) -> float:
        """What vLLM kept free within gpu_memory_utilization, all of which we hold.

        More may be free, but it is someone else's, and can vanish in mid-step.
        """
        peak_bytes = self._profiled_peak_bytes()
        return peak_bytes + self.reserve_bytes if peak_bytes else math.inf

    def max_score_bytes(self) -> float:
        """On a CPU, scores are still in memory while the next forward pass runs.

        They must then fit in what is held beside its peak, with the copy that is
        made to send them. On a GPU they have left: see `results_to_host`.
        """
        if self._device.type == "cpu" and self._hold and self._profiled_peak_bytes():
            return self.reserve_bytes // 2
        return math.inf

    def _profiled_peak_bytes(self) -> int:
        """What vLLM keeps free for its largest step, however it sized the KV cache."""
        cache = getattr(self._worker.model_runner, "extensible_kv_cache", None)
        growth_bytes = cache.torch_reserve_growth_bytes if cache else 0
        return max(self._tensors_peak_bytes(), growth_bytes)

    def _tensors_peak_bytes(self) -> int:
        worker = self._worker
        peaks = [self._measured_peak_bytes]
        if hasattr(worker, "peak_activation_memory"):
            # By now the CUDA graphs have taken their part of it.
            peaks += [worker.peak_activation_memory - worker.cudagraph_memory_estimate]
        if cache := getattr(worker.model_runner, "extensible_kv_cache", None):
            peaks += [cache.reserved_headroom_bytes]
        return max(peaks)

    def profile(self, largest_step: Callable[[], None]) -> None:
        """Given kv_cache_memory_bytes, vLLM runs its largest step but takes no peak."""
        if self._hold is None:
            return largest_step()
        is_cuda = self._device.type == "cuda"
        is_unmeasured = bool(self._worker.cache_config.kv_cache_memory_bytes)
        probe = CudaProbe(self._device, is_unmeasured) if is_cuda else HostProbe()
        probe.reset_peak()
        with self.learning():
            largest_step()
        if isinstance(probe, CudaProbe):
            # What the step has kept, such as the experts' workspace, is no part of it.
            usage = probe.usage()
            peak_bytes = usage.peak_allocated_bytes - usage.allocated_bytes
        else:
            peak_bytes = probe.peak_bytes() or 0
        if is_unmeasured:
            self._measured_peak_bytes = peak_bytes
        if self._make_room_for_encoder_outputs():
            # vLLM takes what is kept off the peak, so reach that once more beside it.
            check_room(peak_bytes, self._device)

    def _make_room_for_encoder_outputs(self) -> bool:
        return self._encoder_outputs is not None and self._encoder_outputs.allocate()

    def fall_asleep(self, tags: Collection[str] = _SLEEP_TAGS) -> None:
        if sleeping := _SLEEP_TAGS.intersection(tags):
            self._sleeping_tags |= sleeping
            self.release()

    def wake_up(self, tags: Collection[str] | None) -> None:
        self._sleeping_tags -= _SLEEP_TAGS if tags is None else set(tags)
        if self._hold and not self._sleeping_tags:
            self.take()


def results_to_host(results: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Queue the copy on the model's stream, so that the tensors can be dropped now.

    vLLM would copy them on another stream, and keep them through the next forward
    pass. There they would take its memory, and split the segment that it needs whole.
    """
    return {key: tensor.to("cpu", non_blocking=True) for key, tensor in results.items()}


def _owns_process(worker: Any) -> bool:
    """Whether no trainer shares this process, and reads torch's peak statistics."""
    name = multiprocessing.current_process().name
    return (
        name.startswith(("EngineCore", "VllmWorker"))
        and not worker.parallel_config.worker_extension_cls
    )

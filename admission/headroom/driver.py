"""The memory on a GPU that no process has taken."""

import logging
import os
import platform
import uuid
from typing import Any

import psutil
import pynvml
import torch

logger = logging.getLogger("vllm.admission")


class Driver:
    """Asks NVML, which never waits for the device, and CUDA where NVML cannot say."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.total_bytes: int = torch.cuda.mem_get_info(device)[1]
        properties = torch.cuda.get_device_properties(device)
        # CUDA leaves out the page cache, which an allocation there would reclaim.
        # Under WSL, the guest's RAM says nothing about the GPU's.
        self._is_unified = bool(properties.is_integrated) and (
            "microsoft" not in platform.release().lower()
        )
        self._nvml_handle: Any = None
        if not self._is_unified:
            self._open_nvml(_nvml_name(device, properties.uuid))

    def free_bytes(self) -> int:
        if self._is_unified:
            return psutil.virtual_memory().available
        if self._nvml_handle is not None:
            try:
                return pynvml.nvmlDeviceGetMemoryInfo(self._nvml_handle).free
            except pynvml.NVMLError as error:
                # A container can lose NVML while its CUDA context works on.
                logger.warning("vllm-admission: lost NVML (%s); asking CUDA", error)
                self._nvml_handle = None
        return torch.cuda.mem_get_info(self._device)[0]

    def _open_nvml(self, name: str) -> None:
        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(name)
            # A total far above CUDA's is the whole card, of which we have a MIG slice.
            if pynvml.nvmlDeviceGetMemoryInfo(handle).total < 1.25 * self.total_bytes:
                self._nvml_handle = handle
        except pynvml.NVMLError as error:
            # ROCm, or a container that may not query its MIG slice.
            logger.info("vllm-admission: NVML cannot read %s (%s)", name, error)


def _nvml_name(device: torch.device, device_uuid: object) -> str:
    """NVML has its own order and ignores CUDA_VISIBLE_DEVICES, so an index won't do."""
    index = torch.cuda.current_device() if device.index is None else device.index
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if index < len(visible) and (name := visible[index].strip()).startswith("MIG-"):
        return name
    return f"GPU-{uuid.UUID(str(device_uuid))}"

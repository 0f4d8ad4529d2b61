"""Free memory on a GPU and on the host, and holding on to it. Needs no vLLM."""

from admission.headroom.cuda import CudaProbe
from admission.headroom.hold import CudaHold, Hold
from admission.headroom.host import HostProbe, free_host_bytes

Probe = CudaProbe | HostProbe

__all__ = ["CudaHold", "CudaProbe", "Hold", "HostProbe", "Probe", "free_host_bytes"]

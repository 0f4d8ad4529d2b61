"""Stand-ins for Triton kernels."""

from admission.testbed.kernels.sampling import install

__all__ = ["install"]

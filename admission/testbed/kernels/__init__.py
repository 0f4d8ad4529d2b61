"""Stand-ins for the Triton kernels that are too slow in Triton's interpreter.

The real kernels allocate nothing. A [rows, vocabulary] temporary here would
falsify every memory measurement, so the stand-ins go row by row.
"""

from admission.testbed.kernels import (  # noqa: F401
    batch,
    block_tables,
    gumbel,
    logprobs,
    masks,
    rejection,
    sampling,
)
from admission.testbed.kernels.stand_in import install

__all__ = ["install"]

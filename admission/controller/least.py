"""The least memory budget with which an engine is of any use."""

from admission.cost.sampler import Sampling
from admission.cost.step import Load, Shapes, stock_step_bytes


def sampled_row_bytes(shapes: Shapes) -> int:
    """One token of a chat request, with a temperature and top-p."""
    load = Load(1, Sampling(processed=True, filtered=True))
    return stock_step_bytes(shapes, load, 1)

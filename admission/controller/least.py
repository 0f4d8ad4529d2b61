"""The least memory budget with which an engine is of any use."""

from admission.cost.sampler import TOP_K, TOP_P, Sampling
from admission.cost.step import Load, Shapes, stock_step_bytes


def sampled_row_bytes(shapes: Shapes) -> int:
    """One token of a chat request, with a temperature, top-k and top-p."""
    load = Load(1, Sampling(processed=True, filters=TOP_K | TOP_P))
    return stock_step_bytes(shapes, load, 1)

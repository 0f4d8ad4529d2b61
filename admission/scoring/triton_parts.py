"""The constants and small functions that the GPU's kernels are made of."""

# Triton would read annotations as the types to compile for.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from admission.cost import tiling
from admission.scoring import query

LOG2_E = tl.constexpr(query.LOG2_E)
LOWEST = tl.constexpr(query.LOWEST)
LEAST_EXPONENT = tl.constexpr(query.LEAST_EXPONENT)
COLDEST = tl.constexpr(query.COLDEST)
HOTTEST = tl.constexpr(query.HOTTEST)
BAND = tl.constexpr(tiling.BAND)
MAX_SLOTS = tl.constexpr(tiling.KERNEL_TOP_K)
# A lane is a strand of a row's columns that has its own maximum and sums.
LANES = tl.constexpr(128)
VECTOR = tl.constexpr(8)  # neighbouring logits that one load brings


@triton.jit
def capped(x, cap, scale, dtype: tl.constexpr, CAPS: tl.constexpr):
    """vLLM's soft cap and scale, rounded at each step as its in-place ones are."""
    x = x.to(tl.float32)
    if CAPS:
        if cap > 0:
            x = (x / cap).to(dtype).to(tl.float32)
            x = (2 * tl.sigmoid(2 * x) - 1).to(dtype).to(tl.float32)  # tanh
            x = (x * cap).to(dtype).to(tl.float32)
        x = (x * scale).to(dtype).to(tl.float32)
    return x


@triton.jit
def temperature_of(temperatures, has_temperatures, row):
    temperature = tl.load(temperatures + row, has_temperatures != 0, 1.0)
    return tl.minimum(tl.maximum(temperature, COLDEST), HOTTEST)


@triton.jit
def lowered_moment(total, moment, shift):
    """A moment once the peak has risen, which adds `shift` to every exponent."""
    return (moment + tl.maximum(shift, LEAST_EXPONENT) * total) * tl.exp2(shift)


@triton.jit
def added(x, maxima, totals, moments, rate, ENTROPY: tl.constexpr):
    """The lanes' figures once each has taken its row of `x`."""
    new = tl.maximum(maxima, tl.max(x, 1))
    shift, exponents = (maxima - new) * rate, (x - new[:, None]) * rate
    terms = tl.exp2(exponents)
    if ENTROPY:
        more = tl.sum(terms * tl.maximum(exponents, LEAST_EXPONENT), 1)
        moments = lowered_moment(totals, moments, shift) + more
    return new, totals * tl.exp2(shift) + tl.sum(terms, 1), moments


@triton.jit
def sort_in_place(values, ids, count):
    """Put up to MAX_SLOTS values in descending order, NaN first as in torch."""
    slot = tl.arange(0, MAX_SLOTS)
    own = tl.load(values + slot, slot < count)
    own_ids = tl.load(ids + slot, slot < count)
    keys = tl.where(own == own, own, float("inf"))
    places = tl.zeros((MAX_SLOTS,), tl.int32)
    for other in range(count):
        key = tl.load(values + other)
        key = tl.where(key == key, key, float("inf"))
        places += ((key > keys) | ((key == keys) & (other < slot))).to(tl.int32)
    tl.debug_barrier()
    tl.store(values + places, own, slot < count)
    tl.store(ids + places, own_ids, slot < count)
    tl.debug_barrier()

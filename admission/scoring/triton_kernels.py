"""The GPU's kernels. Each program takes one row, and `Findings` has the layout.

Triton compiles a kernel anew for each pattern of alignment among its pointers, and
for each integer that is 1 or a multiple of 16. That would happen while serving, so
it is switched off for all but the tile, whose alignment is always the same.
"""

# Triton would read annotations as the types to compile for.
# mypy: allow-untyped-defs

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from admission.scoring.triton_parts import (
    BAND,
    LANES,
    LOG2_E,
    LOWEST,
    MAX_SLOTS,
    VECTOR,
    added,
    capped,
    lowered_moment,
    sort_in_place,
    temperature_of,
)


def _kernel(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function).parameters
    loose = [name for name in parameters if name.islower() and "tile" not in name]
    return triton.jit(function, do_not_specialize=loose)


# fmt: off
@_kernel
def find_targets(
    out, targets, positions, has_positions, hidden, hidden_stride, hidden_step,
    weight, weight_stride, weight_step, bias, has_bias, first_id, shard_size, size,
):
    """Each target's logit by a dot product, or 0 if it is in another shard."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.load(targets + row) - first_id
    is_here = (column >= 0) & (column < shard_size)
    position = tl.load(positions + row, has_positions != 0, row)
    state, weights = hidden + position * hidden_stride, weight + column * weight_stride
    products = tl.zeros((1024,), tl.float32)
    for start in range(0, size, 1024):
        at = start + tl.arange(0, 1024).to(tl.int64)
        wanted = (at < size) & is_here
        x = tl.load(state + at * hidden_step, wanted, 0).to(tl.float32)
        products += x * tl.load(weights + at * weight_step, wanted, 0).to(tl.float32)
    offset = tl.load(bias + column, is_here & (has_bias != 0), 0).to(tl.float32)
    tl.store(out + row, (tl.sum(products) + offset).to(out.dtype.element_ty))


@_kernel
def reduce_tile(
    tile, tile_stride, width, first_row, first_id, is_first, is_last, is_whole,
    targets, temperatures, has_temperatures, given_ids, given_stride, num_given,
    token_ids, found_logits, given_logits, sums, ranks, top_k, cap, scale,
    SLOTS: tl.constexpr, CAPS: tl.constexpr, ENTROPY: tl.constexpr,
):
    """Add one tile of a shard to each row's findings. Launch it with one warp a row.

    `is_whole` says that the tile spans the vocabulary. It is then only read. `SLOTS`
    is room for the top k, which are left in no order; with none they are not sought.
    """
    dtype: tl.constexpr = tile.dtype.element_ty
    logits = tile + tl.program_id(0).to(tl.int64) * tile_stride
    row = first_row + tl.program_id(0).to(tl.int64)
    found, found_ids = found_logits + row * (1 + top_k), token_ids + row * (1 + top_k)
    own = tl.load(targets + row) - first_id
    is_here = (own >= 0) & (own < width)
    if is_whole:
        target = tl.load(logits + own, is_here, 0).to(tl.float32)
    else:
        # The target must count itself, whichever way the matmul rounded it.
        target = tl.load(found)
        tl.store(logits + own, target.to(dtype), is_here)
    tl.debug_barrier()
    target = capped(target, cap, scale, dtype, CAPS)
    lane = tl.arange(0, LANES)

    for first_given in range(0, num_given, LANES):
        place = first_given + lane
        is_given = place < num_given
        where = tl.load(given_ids + row * given_stride + place, is_given, -1) - first_id
        inside = (where >= 0) & (where < width)
        given = capped(tl.load(logits + where, inside, 0), cap, scale, dtype, CAPS)
        given = tl.where(inside, given, float("-inf"))
        is_written = is_given & (inside | (is_first != 0))
        tl.store(given_logits + row * num_given + place, given, is_written)

    rate = LOG2_E / temperature_of(temperatures, has_temperatures, row)
    goes_on = is_first == 0
    peak = tl.load(sums + row * 3, goes_on, LOWEST)
    total = tl.load(sums + row * 3 + 1, goes_on, 0.0)
    moment = tl.load(sums + row * 3 + 2, goes_on, 0.0)
    counts = tl.zeros((LANES,), tl.int32)
    if SLOTS > 0:
        # The shard's first k logits fill the slots, so that every slot has a token
        # of its own even if the rest of the row is -inf or NaN.
        slot = tl.arange(0, SLOTS)
        seeds = tl.where(goes_on, 0, tl.minimum(top_k, width))
        best = tl.load(found + 1 + slot, (slot < top_k) & goes_on, float("-inf"))
        ids = tl.load(found_ids + 1 + slot, (slot < top_k) & goes_on, -1)
        seed = capped(tl.load(logits + slot, slot < seeds, 0), cap, scale, dtype, CAPS)
        best = tl.where(slot < seeds, seed, tl.where(slot < top_k, best, float("inf")))
        ids = tl.where(slot < seeds, first_id + slot, ids)
        worst = tl.min(best)

    # A mask that can end inside a vector would split every load into eight. So the
    # few columns after the last whole vector go to their lane one by one.
    in_vectors = width // VECTOR * VECTOR
    for band in range(0, width, BAND):
        # Lanes keep their own figures, so these loops never talk across threads.
        end = tl.minimum(band + BAND, width)
        maxima = tl.full((LANES,), LOWEST, tl.float32)
        totals = tl.zeros((LANES,), tl.float32)
        moments = tl.zeros((LANES,), tl.float32)
        for start in range(band, end, LANES * VECTOR):
            columns = start + lane[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
            x = tl.load(logits + columns, columns < in_vectors, float("-inf"))
            x = capped(x, cap, scale, dtype, CAPS)
            if CAPS:
                x = tl.where(columns < in_vectors, x, float("-inf"))
            counts += tl.sum((x >= target).to(tl.int32), 1)
            maxima, totals, moments = added(x, maxima, totals, moments, rate, ENTROPY)
        for straggler in range(in_vectors, end):
            one = capped(tl.load(logits + straggler), cap, scale, dtype, CAPS)
            own_lane = lane == straggler // VECTOR % LANES
            counts += tl.where(own_lane, (one >= target).to(tl.int32), 0)
            y = tl.where(own_lane, one, float("-inf"))[:, None]
            maxima, totals, moments = added(y, maxima, totals, moments, rate, ENTROPY)
        largest = tl.max(maxima)
        new_peak = tl.maximum(peak, largest)
        drop, drops = (peak - new_peak) * rate, (maxima - new_peak) * rate
        if ENTROPY:
            moment = lowered_moment(total, moment, drop)
            moment += tl.sum(lowered_moment(totals, moments, drops))
        total = total * tl.exp2(drop) + tl.sum(totals * tl.exp2(drops))
        peak = new_peak

        # Reread only the lanes whose maximum beats the k-th best so far: at most k,
        # and soon none.
        if SLOTS > 0:
            member = tl.arange(0, BAND // LANES)
            if worst == float("-inf"):  # LOWEST would beat it in a lane of only -inf
                maxima = tl.where(totals == 0, float("-inf"), maxima)
                largest = tl.max(maxima)
            while largest > worst:
                chosen = tl.min(tl.where(maxima == largest, lane, LANES))
                vector = member // VECTOR * LANES + chosen
                at = band + vector * VECTOR + member % VECTOR
                values = tl.load(logits + at, at < width, 0)
                values = capped(values, cap, scale, dtype, CAPS)
                values = tl.where((at >= seeds) & (at < width), values, float("-inf"))
                if band < seeds:  # the lane's maximum may be in a slot already
                    largest = tl.max(values)
                while largest > worst:
                    column = tl.min(tl.where(values == largest, at, width))
                    replaced = slot == tl.min(tl.where(best == worst, slot, SLOTS))
                    best = tl.where(replaced, largest, best)
                    ids = tl.where(replaced, first_id + column, ids)
                    values = tl.where(at == column, float("-inf"), values)
                    largest, worst = tl.max(values), tl.min(best)
                maxima = tl.where(lane == chosen, float("-inf"), maxima)
                largest = tl.max(maxima)

    # The -inf past the row's end ties with a target of -inf, and must not count.
    rank = tl.load(ranks + row, goes_on, 0) + tl.minimum(tl.sum(counts), width)
    tl.debug_barrier()
    tl.store(ranks + row, rank)
    tl.store(sums + row * 3, peak)
    tl.store(sums + row * 3 + 1, total)
    tl.store(sums + row * 3 + 2, moment)
    tl.store(found, target, is_last != 0)
    if SLOTS > 0:
        tl.store(found + 1 + slot, best, slot < top_k)
        tl.store(found_ids + 1 + slot, ids, slot < top_k)


@_kernel
def finish_rows(
    targets, temperatures, has_temperatures, given_ids, given_stride, num_given,
    token_ids, found_logits, given_logits, sums, ranks, top_k,
    entropy, has_entropy, must_sort, vocab_size, raw_logits,
):
    """Turn each row's findings into its scores, in place."""
    row = tl.program_id(0).to(tl.int64)
    found, found_ids = found_logits + row * (1 + top_k), token_ids + row * (1 + top_k)
    if must_sort:
        sort_in_place(found + 1, found_ids + 1, top_k)
    temperature = temperature_of(temperatures, has_temperatures, row)
    total, moment = tl.load(sums + row * 3 + 1), tl.load(sums + row * 3 + 2)
    tl.store(entropy + row, tl.log(total) - moment / (total * LOG2_E), has_entropy != 0)
    peak = tl.load(sums + row * 3, raw_logits == 0, 0.0)
    log_total = tl.where(raw_logits == 0, tl.log(total), 0.0)

    target = tl.load(targets + row)
    is_unknown = (target < 0) | (target >= vocab_size)
    tl.store(found_ids, target.to(tl.int32))
    tl.store(ranks + row, vocab_size + 1, is_unknown)
    # One loop for the target, the top k and the given ids: a token that is in
    # several of them goes through the same instructions, and gets the same bits.
    for first in range(0, 1 + top_k + num_given, MAX_SLOTS):
        column = first + tl.arange(0, MAX_SLOTS)
        place = column - (1 + top_k)
        is_found, is_given = place < 0, (place >= 0) & (place < num_given)
        given_id = tl.load(given_ids + row * given_stride + place, is_given, 0)
        given = given_logits + row * num_given + place
        x = tl.load(found + column, is_found, tl.load(given, is_given, 0.0))
        x = (x - peak) / temperature - log_total
        x = tl.where((given_id < 0) | (given_id >= vocab_size), float("-inf"), x)
        x = tl.where((column == 0) & is_unknown, float("-inf"), x)
        tl.store(found + column, x, is_found)
        tl.store(given, x, is_given)
# fmt: on

"""Codes every position of a sequence at sparsity 1, and pools the codes over time.

An atom's *response* is its dilated correlation with the sequence. Within each dictionary, the atom
with the largest absolute response *wins* a position.
"""

from numpy import ndarray

from cdl_lightning.kernels import simd
from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.simd import Vector, add, if_greater, lanes, load, splat, store, summed
from cdl_lightning.kernels.strips import (
    STRIP_BYTES,
    STRIP_VECTORS,
    fma_four,
    four_zeros,
    load_strip,
)

SPARE_STEPS = STRIP_BYTES // 4
"""The work arrays are longer by this many steps, since the loops take whole strips of float32."""

_N_QUARTERS = 4
_N_HALVES = 2

# Where each of an atom's statistics begins. Counts and sums are divided by the sequence's length.
_POSITIVE_WINS = 0  # For each quarter of the sequence, the wins with a positive response.
_NEGATIVE_WINS = 4  # The same with a negative response.
_STRENGTHS = 8  # For each quarter, the sum of the absolute responses that won.
EXTREMES = 12  # The largest and the smallest response.
PASSES = 14  # For each threshold and each half of the sequence, the responses above it.


@kernel
def pool(
    x: ndarray,
    lengths: ndarray,
    scale: tuple[ndarray, int, ndarray],
    work: tuple[ndarray, ndarray],
    out: ndarray,
) -> None:
    """Pool the responses of several small dictionaries at one dilation.

    Args:
        x: (samples, channels, time).
        lengths: Each sample's number of steps.
        scale: The filters as (dictionaries, atoms, channels, taps), their dilation, and the
            thresholds as (dictionaries * atoms, thresholds).
        work: Arrays of (channels, time + taps * dilation) and of (atoms + 1, time), each with
            ``SPARE_STEPS`` more.
        out: (samples, dictionaries * atoms, statistics).
    """
    filters, dilation, thresholds = scale
    padded, responses = work
    n_dictionaries, n_atoms, _, n_taps = filters.shape
    for i in range(len(x)):
        length = lengths[i]
        _pad_with_edges(x, i, length, n_taps // 2 * dilation, padded)
        for dictionary in range(n_dictionaries):
            for atom in range(n_atoms):
                _correlate(padded, filters[dictionary, atom], dilation, length, responses, atom)
            _find_winning_sizes(responses, length)

            for atom in range(n_atoms):
                number = dictionary * n_atoms + atom
                statistics = out[i, number]
                _pool_wins(responses, atom, length, statistics)
                _pool_extremes(responses, atom, length, statistics)
                _pool_passes(responses, atom, length, thresholds[number], statistics)


@inlined
def _pad_with_edges(x: ndarray, i: int, length: int, margin: int, padded: ndarray) -> None:
    """Copy sample i, with its first and last values repeated ``margin`` times beyond its ends."""
    for channel in range(x.shape[1]):
        for t in range(length + 2 * margin):
            padded[channel, t] = x[i, channel, min(max(t - margin, 0), length - 1)]


@inlined
def _correlate(
    padded: ndarray, taps: ndarray, dilation: int, length: int, responses: ndarray, atom: int
) -> None:
    """``responses[atom, t]`` becomes the sum of ``taps[c, k] * padded[c, t + k * dilation]``."""
    n_lanes = lanes(padded)
    for first in range(0, length, STRIP_VECTORS * n_lanes):
        sums = four_zeros(padded)
        for channel in range(taps.shape[0]):
            for k in range(taps.shape[1]):
                shifted = load_strip(padded, channel, first + k * dilation)
                sums = fma_four(splat(taps[channel, k], padded), shifted, sums)
        t = first
        for response in sums:
            store(responses, atom, t, response)
            t += n_lanes


@inlined
def _find_winning_sizes(responses: ndarray, length: int) -> None:
    """Put each position's largest absolute response in the last row."""
    n_atoms = len(responses) - 1
    for t in range(0, length, lanes(responses)):
        sizes = splat(0, responses)
        for atom in range(n_atoms):
            sizes = simd.maximum(simd.abs_if(load(responses, atom, t), True), sizes)
        store(responses, n_atoms, t, sizes)


@loop
def _load_until(responses: ndarray, row: int, t: int, stop: int, filling: Vector) -> Vector:
    """The vector at ``responses[row, t]``, with the filling from the position ``stop`` on."""
    values = load(responses, row, t)
    return if_greater(splat(stop - t, values), simd.ramp(values), values, filling)


@inlined
def _pool_wins(responses: ndarray, atom: int, length: int, statistics: ndarray) -> None:
    """Record an atom's positive wins, negative wins and strength in each quarter."""
    zeros = splat(0, responses)
    ones = splat(1, responses)
    for quarter in range(_N_QUARTERS):
        stop = length * (quarter + 1) // _N_QUARTERS
        n_positive = n_negative = strength = zeros
        for t in range(length * quarter // _N_QUARTERS, stop, lanes(responses)):
            # No response exceeds the winning size, so one wins unless it is smaller.
            values = _load_until(responses, atom, t, stop, zeros)
            winners = _load_until(responses, len(responses) - 1, t, stop, ones)
            negated = simd.subtract(zeros, values)
            sizes = simd.maximum(values, negated)
            n_positive = add(n_positive, if_greater(winners, values, zeros, ones))
            n_negative = add(n_negative, if_greater(winners, negated, zeros, ones))
            strength = add(strength, if_greater(winners, sizes, zeros, sizes))
        statistics[_POSITIVE_WINS + quarter] = summed(n_positive) / length
        statistics[_NEGATIVE_WINS + quarter] = summed(n_negative) / length
        statistics[_STRENGTHS + quarter] = summed(strength) / length


@inlined
def _pool_extremes(responses: ndarray, atom: int, length: int, statistics: ndarray) -> None:
    first_value = splat(responses[atom, 0], responses)
    largest = smallest = first_value
    for t in range(0, length, lanes(responses)):
        values = _load_until(responses, atom, t, length, first_value)
        largest = simd.maximum(values, largest)
        smallest = if_greater(smallest, values, values, smallest)
    statistics[EXTREMES] = simd.largest(largest)
    statistics[EXTREMES + 1] = simd.smallest(smallest)


@inlined
def _pool_passes(
    responses: ndarray, atom: int, length: int, thresholds: ndarray, statistics: ndarray
) -> None:
    """Record how often the response is above each threshold in each half."""
    zeros = splat(0, responses)
    ones = splat(1, responses)
    for k in range(len(thresholds)):
        threshold = splat(thresholds[k], responses)
        for half in range(_N_HALVES):
            stop = length * (half + 1) // _N_HALVES
            t = length * half // _N_HALVES
            n_above = zeros
            while t + lanes(responses) < stop:
                n_above = add(n_above, if_greater(load(responses, atom, t), threshold, ones, zeros))
                t += lanes(responses)
            last_values = _load_until(responses, atom, t, stop, threshold)
            n_above = add(n_above, if_greater(last_values, threshold, ones, zeros))
            statistics[PASSES + _N_HALVES * k + half] = summed(n_above) / length

"""Codes every position of a sequence at sparsity 1, and pools the codes over time.

An atom's *response* is its dilated correlation with the sequence. Within each dictionary, the atom
with the largest absolute response *wins* a position.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import inlined, kernel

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
        work: Arrays of (channels, time + taps * dilation) and of (atoms + 1, time).
        out: (samples, dictionaries * atoms, statistics).
    """
    filters, dilation, thresholds = scale
    padded, responses = work
    n_dictionaries, n_atoms, _, n_taps = filters.shape
    for i in range(len(x)):
        length = lengths[i]
        _pad_with_edges(x, i, length, n_taps // 2 * dilation, padded)
        for dictionary in range(n_dictionaries):
            winning_sizes = responses[n_atoms]
            winning_sizes[:length] = 0
            for atom in range(n_atoms):
                response = responses[atom, :length]
                _correlate(padded, filters[dictionary, atom], dilation, response)
                for t in range(length):
                    winning_sizes[t] = max(winning_sizes[t], abs(response[t]))

            for atom in range(n_atoms):
                response = responses[atom, :length]
                number = dictionary * n_atoms + atom
                statistics = out[i, number]
                _pool_wins(response, winning_sizes, statistics)
                _pool_extremes(response, statistics)
                _pool_passes(response, thresholds[number], statistics)


@inlined
def _pad_with_edges(x: ndarray, i: int, length: int, margin: int, padded: ndarray) -> None:
    """Copy sample i, with its first and last values repeated ``margin`` times beyond its ends."""
    for channel in range(x.shape[1]):
        for t in range(length + 2 * margin):
            padded[channel, t] = x[i, channel, min(max(t - margin, 0), length - 1)]


@inlined
def _correlate(padded: ndarray, taps: ndarray, dilation: int, response: ndarray) -> None:
    """``response[t]`` becomes the sum of ``taps[c, k] * padded[c, t + k * dilation]``."""
    response[:] = 0
    for channel in range(taps.shape[0]):
        for k in range(taps.shape[1]):
            weight = taps[channel, k]
            shifted = padded[channel, k * dilation :]
            for t in range(len(response)):
                response[t] += weight * shifted[t]


@inlined
def _pool_wins(response: ndarray, winning_sizes: ndarray, statistics: ndarray) -> None:
    """Record an atom's positive wins, negative wins and strength in each quarter."""
    length = len(response)
    for quarter in range(_N_QUARTERS):
        start = length * quarter // _N_QUARTERS
        stop = length * (quarter + 1) // _N_QUARTERS
        values = response[start:stop]
        winners = winning_sizes[start:stop]

        # Comparisons are added as 0 or 1, so that the loop has no branch.
        n_positive = n_negative = strength = np.float32(0)
        for t in range(stop - start):
            n_positive += np.float32(values[t] == winners[t])
            n_negative += np.float32(-values[t] == winners[t])
            strength += winners[t] * np.float32(abs(values[t]) == winners[t])
        statistics[_POSITIVE_WINS + quarter] = n_positive / length
        statistics[_NEGATIVE_WINS + quarter] = n_negative / length
        statistics[_STRENGTHS + quarter] = strength / length


@inlined
def _pool_extremes(response: ndarray, statistics: ndarray) -> None:
    largest = response[0]
    smallest = response[0]
    for t in range(len(response)):
        largest = max(largest, response[t])
        smallest = min(smallest, response[t])
    statistics[EXTREMES] = largest
    statistics[EXTREMES + 1] = smallest


@inlined
def _pool_passes(response: ndarray, thresholds: ndarray, statistics: ndarray) -> None:
    """Record how often the response is above each threshold in each half."""
    length = len(response)
    for k in range(len(thresholds)):
        threshold = thresholds[k]
        for half in range(_N_HALVES):
            values = response[length * half // _N_HALVES : length * (half + 1) // _N_HALVES]
            n_above = np.float32(0)
            for t in range(len(values)):
                n_above += np.float32(values[t] > threshold)
            statistics[PASSES + _N_HALVES * k + half] = n_above / length

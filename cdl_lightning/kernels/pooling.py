"""Codes every position of a sequence at sparsity 1, and pools the codes over time."""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import Arrays, kernel

# For each atom: its positive wins, negative wins and strength in each quarter of the sequence; its
# largest and smallest response; and for each half, how often the response passes each threshold.
QUARTERS, EXTREMES, PASSES = 0, 12, 14


@kernel
def pool(x: ndarray, lengths: ndarray, scale: tuple, work: Arrays, out: ndarray) -> None:
    """``x`` is (samples, channels, time), and ``filters`` (dictionaries, atoms, channels, taps).

    In each dictionary the atom with the largest absolute response wins a position. Beyond its
    ends a sequence repeats its last value. ``padded`` and ``responses`` are work arrays.
    """
    (filters, dilation, thresholds), (padded, responses) = scale, work
    n_dictionaries, n_atoms, n_channels, n_taps = filters.shape
    margin, zero = n_taps // 2 * dilation, np.float32(0)
    for i in range(len(x)):
        length, best = lengths[i], responses[n_atoms]
        for c in range(n_channels):
            for t in range(length + 2 * margin):
                padded[c, t] = x[i, c, min(max(t - margin, 0), length - 1)]
        for d in range(n_dictionaries):
            best[:length] = 0
            for a in range(n_atoms):
                response = responses[a, :length]
                response[:] = 0
                for c in range(n_channels):
                    for k in range(n_taps):
                        weight, shifted = filters[d, a, c, k], padded[c, k * dilation :]
                        for t in range(length):
                            response[t] += weight * shifted[t]
                for t in range(length):
                    best[t] = max(best[t], abs(response[t]))
            for a in range(n_atoms):
                pooled = out[i, d * n_atoms + a]
                for quarter in range(4):
                    start, stop = length * quarter // 4, length * (quarter + 1) // 4
                    part, top = responses[a, start:stop], best[start:stop]
                    up = down = strength = zero
                    for t in range(stop - start):
                        up += np.float32(part[t] == top[t])
                        down += np.float32(-part[t] == top[t])
                        strength += top[t] * np.float32(abs(part[t]) == top[t])
                    pooled[QUARTERS + quarter] = up / length
                    pooled[QUARTERS + 4 + quarter] = down / length
                    pooled[QUARTERS + 8 + quarter] = strength / length
                high = low = responses[a, 0]
                for t in range(length):
                    high, low = max(high, responses[a, t]), min(low, responses[a, t])
                pooled[EXTREMES], pooled[EXTREMES + 1] = high, low
                for q in range(2 * thresholds.shape[1]):
                    part = responses[a, length * (q % 2) // 2 : length * (q % 2 + 1) // 2]
                    level, count = thresholds[d * n_atoms + a, q // 2], zero
                    for t in range(len(part)):
                        count += np.float32(part[t] > level)
                    pooled[PASSES + q] = count / length

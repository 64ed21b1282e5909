"""Predicts each cell of a row from the others, under the nearest of a few local Gaussians."""

import math

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import kernel

_FILLING_SWEEPS = 4


@kernel
def cell_errors(
    x: ndarray, centres: ndarray, predictors: ndarray, work: ndarray, out: ndarray
) -> None:
    """Each entry less its conditional mean, averaged over the bags. A missing one counts as 0.

    ``centres`` is (bags, components, columns). A row of ``predictors`` maps a row's offset from
    the centre to one entry's error. Missing entries are filled in by Gauss-Seidel sweeps.
    """
    n_bags, n_components, width = centres.shape
    known, offset, zero = work[0], work[1], np.float32(0)
    for i in range(len(x)):
        n_missing = 0
        for j in range(width):
            known[j], out[i, j] = not math.isnan(x[i, j]), 0
            n_missing += math.isnan(x[i, j])
            work[2, j] = x[i, j] if known[j] else zero
        for bag in range(n_bags):
            best, least = 0, np.float32(np.inf)
            for component in range(n_components):
                distance = zero
                for j in range(width):
                    distance += known[j] * (work[2, j] - centres[bag, component, j]) ** 2
                if distance < least:
                    best, least = component, distance
            for j in range(width):
                offset[j] = known[j] * (work[2, j] - centres[bag, best, j])
            for sweep in range(_FILLING_SWEEPS if n_missing else 0, -1, -1):
                for j in range(width):
                    if (sweep == 0) == (known[j] > 0):
                        error = zero
                        for k in range(width):
                            error += predictors[bag, best, j, k] * offset[k]
                        if sweep:
                            offset[j] -= error
                        else:
                            out[i, j] += error / n_bags
                    elif sweep == 0:
                        out[i, j] -= (centres[bag, best, j] + offset[j]) / n_bags

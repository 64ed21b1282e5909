"""Predicts each cell of a row from the others, under the nearest of a few local Gaussians."""

import math

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import inlined, kernel

# The Gauss-Seidel sweeps that move a row's missing entries toward their conditional means.
_FILLING_SWEEPS = 4


@kernel
def cell_errors(
    x: ndarray, centres: ndarray, predictors: ndarray, work: ndarray, out: ndarray
) -> None:
    """Each entry less its conditional mean, averaged over the bags. A missing entry counts as 0.

    Args:
        x: (rows, columns), with NaN where an entry is missing.
        centres: (bags, components, columns): the means of the Gaussians.
        predictors: (bags, components, columns, columns): the matrices that map a row's offset from
            a centre to the errors of its entries.
        work: (3, columns).
        out: (rows, columns).
    """
    n_bags, _, n_columns = centres.shape
    visible = work[0]  # This is 1 or 0.
    offset = work[1]
    row = work[2]
    for i in range(len(x)):
        n_missing = _read_row(x[i], row, visible)
        out[i] = 0
        for bag in range(n_bags):
            component = _nearest_centre(row, visible, centres[bag])
            centre = centres[bag, component]
            predictor = predictors[bag, component]
            for j in range(n_columns):
                offset[j] = visible[j] * (row[j] - centre[j])
            if n_missing:
                _fill_missing(offset, visible, predictor)

            for j in range(n_columns):
                if visible[j]:
                    out[i, j] += _cell_error(predictor, j, offset) / n_bags
                else:
                    out[i, j] -= (centre[j] + offset[j]) / n_bags


@inlined
def _read_row(source: ndarray, row: ndarray, visible: ndarray) -> int:
    """Copy a row with zeros in place of NaN, fill in its mask, and count its missing entries."""
    n_missing = 0
    for j in range(len(source)):
        is_missing = math.isnan(source[j])
        visible[j] = not is_missing
        row[j] = np.float32(0) if is_missing else source[j]
        if is_missing:
            n_missing += 1
    return n_missing


@inlined
def _nearest_centre(row: ndarray, visible: ndarray, centres: ndarray) -> int:
    """The index of the centre that is nearest to the row in its visible entries."""
    nearest = 0
    least_distance = np.float32(np.inf)
    for component in range(centres.shape[0]):
        distance = np.float32(0)
        for j in range(centres.shape[1]):
            distance += visible[j] * (row[j] - centres[component, j]) ** 2
        if distance < least_distance:
            nearest = component
            least_distance = distance
    return nearest


@inlined
def _fill_missing(offset: ndarray, visible: ndarray, predictor: ndarray) -> None:
    """Set each missing entry in turn to its conditional mean, a few times over."""
    for _ in range(_FILLING_SWEEPS):
        for j in range(len(offset)):
            if not visible[j]:
                offset[j] -= _cell_error(predictor, j, offset)


@inlined
def _cell_error(predictor: ndarray, j: int, offset: ndarray) -> np.float32:
    """``predictor[j] @ offset``."""
    error = np.float32(0)
    for k in range(predictor.shape[1]):
        error += predictor[j, k] * offset[k]
    return error

"""Predicts each cell of a row from the others, under the nearest of a few local Gaussians."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.products import GROUP_ATOMS, correlate_four
from cdl_lightning.kernels.rowwise import dot

# The Gauss-Seidel sweeps that move a row's missing entries toward their conditional means.
_FILLING_SWEEPS = 4


class Gaussians(NamedTuple):
    centres: ndarray
    """(bags, components, columns): their means."""
    nearness: ndarray
    """(bags, components, 2 * columns): ``c`` and then ``-c^2 / 2`` for each centre c. Its product
    with a row and its mask is highest for the centre that is nearest in the visible entries."""
    predictors: ndarray
    """(bags, components, columns, columns): they map a row's offset from a centre to its errors."""

    @classmethod
    def of(cls, centres: ndarray, predictors: ndarray) -> "Gaussians":
        return cls(centres, np.concatenate([centres, -(centres**2) / 2], axis=2), predictors)


class Work(NamedTuple):
    """One thread's arrays. The first three are matrices of one row."""

    row_and_mask: ndarray
    """The row with zeros for its missing entries, and then 0 for those and 1 for the others."""
    offset: ndarray
    products: ndarray
    only_row: ndarray
    """The list of the one row 0."""

    @classmethod
    def of(cls, gaussians: Gaussians) -> "Work":
        _, n_components, n_columns = gaussians.centres.shape
        return cls(
            row_and_mask=np.empty((1, 2 * n_columns), np.float32),
            offset=np.empty((1, n_columns), np.float32),
            products=np.empty((1, max(n_components, n_columns) + GROUP_ATOMS), np.float32),
            only_row=np.zeros(1, np.int64),
        )


@kernel
def cell_errors(x: ndarray, gaussians: Gaussians, work: Work, out: ndarray) -> None:
    """Each entry less its conditional mean, averaged over the bags. A missing entry counts as 0.

    ``x`` and ``out`` are (rows, columns), and ``x`` has NaN where an entry is missing.
    """
    n_bags, n_components, n_columns = gaussians.centres.shape
    row = work.row_and_mask[0, :n_columns]
    visible = work.row_and_mask[0, n_columns:]
    offset = work.offset[0]
    share = np.float32(1 / n_bags)
    for i in range(len(x)):
        n_missing = _read_row(x[i], row, visible)
        out[i] = 0
        for bag in range(n_bags):
            _multiply(gaussians.nearness[bag], work.row_and_mask, work)
            component = _first_highest(work.products[0, :n_components])
            centre = gaussians.centres[bag, component]
            predictor = gaussians.predictors[bag, component]
            for j in range(n_columns):
                offset[j] = visible[j] * (row[j] - centre[j])
            if n_missing:
                _fill_missing(work.offset, visible, predictor)

            _multiply(predictor, work.offset, work)
            for j in range(n_columns):
                error = work.products[0, j]
                minus_mean = -(centre[j] + offset[j])
                out[i, j] += share * (error if visible[j] else minus_mean)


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


@loop
def _multiply(matrix: ndarray, vector: ndarray, work: Work) -> None:
    """Put ``matrix @ vector[0]`` at the start of ``work.products``."""
    for first in range(0, len(matrix), GROUP_ATOMS):
        correlate_four(vector, work.only_row, matrix, first, work.products)


@inlined
def _first_highest(values: ndarray) -> int:
    """The argmax. ``linear_scores`` has its own, which adds intercepts in the same pass."""
    best = 0
    highest = values[0]
    for k in range(1, len(values)):
        if values[k] > highest:
            best = k
            highest = values[k]
    return best


@inlined
def _fill_missing(offset: ndarray, visible: ndarray, predictor: ndarray) -> None:
    """Set each missing entry of ``offset[0]`` in turn to its conditional mean, a few times over."""
    for _ in range(_FILLING_SWEEPS):
        for j in range(len(visible)):
            if not visible[j]:
                offset[0, j] -= dot(predictor, j, offset, 0)

"""Matching pursuit over all shifts of the atoms, and its twin in plain torch.

``scores`` is a (row, column * atom) matrix of the residual's correlations, in units of the
threshold. Images lie one below another in it. A recording is one row, with atoms of height 1.
A *place* is an index into the flattened scores, and a *block* is one atom's height and width of
them. NaN is never picked, and fills a block on each side of a signal. ``table[k]`` is a (row lag,
column lag * atom) matrix of atom k's correlations with all atoms, with the lag 0 in its middle.

A round picks the peak of each block that is over 1 and beats all neighbouring blocks. Such events
do not overlap, so they can be subtracted at once. Of equal peaks, that in an even row of blocks
wins, and then that in an even column.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.simd import abs_if, lanes, largest, load, maximum, splat

# ``revise`` looks this share of the table to each side: a quarter of an atom's height and width.
_REVISION_REACH = 1 / 8


class _Block(NamedTuple):
    """A block's extent in the scores."""

    height: int
    width: int
    row_reach: int
    """So many rows of blocks above and below are neighbours: none for atoms of height 1."""


def _block_of(table: Tensor) -> _Block:
    n_atoms, table_height, table_width = table.shape
    height = (table_height + 1) // 2
    return _Block(height, width=(table_width + n_atoms) // 2, row_reach=min(height - 1, 1))


def torch_rounds(scores: Tensor, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the places and values of each round's events, and subtract them from ``scores``."""
    n_atoms, table_height, table_width = table.shape
    block = _block_of(table)
    row_size = scores.shape[1]
    flat_scores = scores.view(-1)
    blocks = scores.view(-1, block.height, row_size // block.width, block.width).transpose(1, 2)
    # An event changes the scores from an atom's size, less one step, before its own position.
    row_lags = torch.arange(table_height, device=table.device) - (block.height - 1)
    column_lags = torch.arange(table_width, device=table.device) - (block.width - n_atoms)
    changed_offsets = row_lags[:, None] * row_size + column_lags
    while True:
        peaks, peak_offsets = blocks.abs().nan_to_num_(0).flatten(2).max(2)
        block_rows, block_columns = _winners(peaks, block.row_reach).nonzero().T
        if len(block_rows) == 0:
            return

        offsets = peak_offsets[block_rows, block_columns]
        rows = block_rows * block.height + offsets // block.width
        places = rows * row_size + block_columns * block.width + offsets % block.width
        values = flat_scores[places]
        atoms = places % n_atoms
        changed = (places - atoms)[:, None, None] + changed_offsets
        flat_scores.index_put_((changed,), -values[:, None, None] * table[atoms], accumulate=True)
        yield places, values


def _winners(peaks: Tensor, row_reach: int) -> Tensor:
    """True for each block whose peak is over 1, and beats those of its neighbours."""
    rows, columns = (torch.arange(size, device=peaks.device) for size in peaks.shape)
    ranks = 2 * (rows[:, None] % 2) + columns % 2
    wins = peaks > 1
    for shift in product(range(-row_reach, row_reach + 1), (-1, 0, 1)):
        if any(shift):
            others = peaks.roll(shift, (0, 1))
            wins &= torch.where(peaks == others, ranks < ranks.roll(shift, (0, 1)), peaks > others)
    return wins


class _Points(NamedTuple):
    """Places in the scores, each with a value."""

    places: ndarray
    values: ndarray


def compiled_rounds(scores: Tensor, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """``torch_rounds`` on the CPU, where a round searches only the blocks that have changed."""
    block = _block_of(table)
    matrix = scores.numpy()
    shape = (scores.shape[0] // block.height, scores.shape[1] // block.width)
    peaks = _Points(np.empty(shape, np.int64), np.full(shape, np.nan, matrix.dtype))
    events = _Points(np.empty_like(peaks.places).ravel(), np.empty_like(peaks.values).ravel())
    while True:
        n_events = _run_round(matrix, table.numpy(), block, peaks, events)
        if n_events == 0:
            return
        places = events.places[:n_events].copy()
        values = events.values[:n_events].copy()
        yield torch.from_numpy(places), torch.from_numpy(values)


@kernel
def _run_round(
    scores: ndarray, table: ndarray, block: _Block, peaks: _Points, events: _Points
) -> int:
    """List one round's events, subtract them, and return their number.

    ``peaks`` has each block's largest absolute score, or NaN if the block has since changed.
    """
    n_rows, n_columns = peaks.values.shape
    for row in range(n_rows):
        in_row = peaks.values[row]
        for column in range(n_columns):
            if np.isnan(in_row[column]):
                peaks.places[row, column], in_row[column] = _peak(
                    scores, row * block.height, column * block.width, block.height, block.width
                )

    n_events = 0
    for row in range(n_rows):
        in_row = peaks.values[row]
        for column in range(1, n_columns - 1):
            peak = in_row[column]
            may_win = (peak > 1) & (peak >= max(in_row[column - 1], in_row[column + 1]))
            if may_win and _wins(peaks.values, row, column, block.row_reach):
                events.places[n_events] = peaks.places[row, column]
                events.values[n_events] = scores.flat[peaks.places[row, column]]
                n_events += 1

    for i in range(n_events):
        _subtract_event(scores, table, events.places[i], events.values[i])
        score_row, score_column = divmod(events.places[i], scores.shape[1])
        row = score_row // block.height
        column = score_column // block.width
        for changed_row in range(row - block.row_reach, row + block.row_reach + 1):
            for changed_column in range(column - 1, column + 2):
                peaks.values[changed_row, changed_column] = np.nan
    return n_events


@kernel
def revise(scores: ndarray, table: ndarray, places: ndarray, values: ndarray) -> None:
    """One pass of coordinate descent: put each event back, and pick the best one near it.

    An event gets the value 0 if no score near it is over 1.
    """
    row_radius = int(_REVISION_REACH * table.shape[1])
    column_radius = int(_REVISION_REACH * table.shape[2])
    height = 2 * row_radius + 1
    width = 2 * column_radius + 1
    for i in range(len(places)):
        _subtract_event(scores, table, places[i], -values[i])
        row, column = divmod(places[i], scores.shape[1])
        places[i], peak = _peak(scores, row - row_radius, column - column_radius, height, width)
        if peak > 1:
            values[i] = scores.flat[places[i]]
            _subtract_event(scores, table, places[i], values[i])
        else:
            values[i] = 0


@loop
def _wins(peaks: ndarray, row: int, column: int, row_reach: int) -> bool:
    """Whether this block's peak beats those of its neighbours."""
    peak = peaks[row, column]
    rank = 2 * (row % 2) + column % 2
    for other_row in range(row - row_reach, row + row_reach + 1):
        for other_column in range(column - 1, column + 2):
            other_peak = peaks[other_row, other_column]
            other_rank = 2 * (other_row % 2) + other_column % 2
            if other_peak > peak or (other_peak == peak and other_rank < rank):
                return False
    return True


@loop
def _peak(scores: ndarray, top: int, left: int, height: int, width: int) -> tuple[int, float]:
    """The place and the size of the largest absolute score in a rectangle."""
    peak_row = top
    if height > 1:  # Vectors find the row, so that only one is searched score by score.
        largest_so_far = scores.dtype.type(0)
        for row in range(top, top + height):
            size = _largest_size(scores, row, left, left + width)
            if size > largest_so_far:
                peak_row = row
                largest_so_far = size

    stretch = scores[peak_row, left : left + width]
    peak_offset = 0
    peak = scores.dtype.type(0)
    for offset in range(width):
        if abs(stretch[offset]) > peak:
            peak_offset = offset
            peak = abs(stretch[offset])
    return peak_row * scores.shape[1] + left + peak_offset, peak


@loop
def _largest_size(scores: ndarray, row: int, start: int, stop: int) -> float:
    """The largest absolute score in ``scores[row, start:stop]``, or 0 if all are NaN."""
    last_vector = stop - lanes(scores)
    if last_vector < start:
        size = scores.dtype.type(0)
        for column in range(start, stop):
            score = abs(scores[row, np.uintp(column)])
            size = score if score > size else size
        return size

    sizes = splat(0, scores)
    for column in range(start, stop, lanes(scores)):
        vector = load(scores, row, min(column, last_vector))
        sizes = maximum(abs_if(vector, np.bool_(True)), sizes)
    return largest(sizes)


@loop
def _subtract_event(scores: ndarray, table: ndarray, place: int, value: float) -> None:
    """Update the scores for a residual that loses ``value`` times the atom at ``place``."""
    n_atoms, table_height, table_width = table.shape
    atom = place % n_atoms
    row, column = divmod(place - atom, scores.shape[1])
    top = row - table_height // 2
    left = column - (table_width - n_atoms) // 2
    for lag in range(table_height):
        changed = scores[top + lag, left:]
        for i in range(table_width):
            changed[i] -= value * table[atom, lag, i]

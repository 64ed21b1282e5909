"""Matching pursuit over all shifts of the atoms, and its twin in plain torch.

``scores`` is a flat (time, atom) array of the residual's correlations, in units of the threshold.
A *place* is an index into it, and a *block* is one atom's length of it. NaN is never picked, and
fills a block at each end. ``table[k]`` is a flat (lag, atom) array of atom k's correlations with
all atoms, with the lag 0 in its middle.

A round picks the peak of each block that is over 1 and beats both neighbouring blocks. Such
events do not overlap, so they can be subtracted at once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels.jit import kernel, loop

# ``revise`` looks this share of a row of the table to each side: a quarter of an atom's length.
_REVISION_REACH = 1 / 8


def torch_rounds(scores: Tensor, table: Tensor, block_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the places and values of each round's events, and subtract them from ``scores``."""
    n_atoms = len(table)
    table_columns = torch.arange(table.shape[1], device=table.device)
    while True:
        peaks, peak_offsets = scores.view(-1, block_size).abs().nan_to_num_(0).max(1)
        neighbouring_peaks = torch.maximum(peaks.roll(1), peaks.roll(-1))
        wins = peaks > neighbouring_peaks
        wins[::2] |= peaks[::2] == neighbouring_peaks[::2]  # Even blocks win ties.
        blocks = (wins & (peaks > 1)).nonzero()[:, 0]
        if len(blocks) == 0:
            return

        places = blocks * block_size + peak_offsets[blocks]
        values = scores[places]
        atoms = places % n_atoms
        # An event changes the scores from one atom's length, less one step, before its time.
        first_changed = places - atoms + n_atoms - block_size
        changed = first_changed[:, None] + table_columns
        scores.index_put_((changed,), -values[:, None] * table[atoms], accumulate=True)
        yield places, values


class _Points(NamedTuple):
    """Places in the scores, each with a value."""

    places: ndarray
    values: ndarray


def compiled_rounds(
    scores: Tensor, table: Tensor, block_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """``torch_rounds`` on the CPU, where a round searches only the blocks that have changed."""
    flat_scores = scores.numpy()
    n_blocks = len(scores) // block_size
    peaks = _Points(np.empty(n_blocks, np.int64), np.full(n_blocks, np.nan, flat_scores.dtype))
    events = _Points(np.empty(n_blocks, np.int64), np.empty(n_blocks, flat_scores.dtype))
    while True:
        n_events = _run_round(flat_scores, table.numpy(), peaks, events)
        if n_events == 0:
            return
        places = events.places[:n_events].copy()
        values = events.values[:n_events].copy()
        yield torch.from_numpy(places), torch.from_numpy(values)


@kernel
def _run_round(scores: ndarray, table: ndarray, peaks: _Points, events: _Points) -> int:
    """List one round's events, subtract them, and return their number.

    ``peaks`` has each block's largest absolute score, or NaN if the block has since changed.
    """
    n_blocks = len(peaks.values)
    block_size = len(scores) // n_blocks
    for block in range(n_blocks):
        if np.isnan(peaks.values[block]):
            peaks.places[block], peaks.values[block] = _peak(scores, block * block_size, block_size)

    n_events = 0
    for block in range(1, n_blocks - 1):
        peak = peaks.values[block]
        neighbouring_peak = max(peaks.values[block - 1], peaks.values[block + 1])
        wins_tie = peak == neighbouring_peak and block % 2 == 0
        if peak > 1 and (peak > neighbouring_peak or wins_tie):
            events.places[n_events] = peaks.places[block]
            events.values[n_events] = scores[peaks.places[block]]
            n_events += 1

    for i in range(n_events):
        _subtract_event(scores, table, events.places[i], events.values[i])
        block = events.places[i] // block_size
        for changed_block in (block - 1, block, block + 1):
            peaks.values[changed_block] = np.nan
    return n_events


@kernel
def revise(scores: ndarray, table: ndarray, places: ndarray, values: ndarray) -> None:
    """One pass of coordinate descent: put each event back, and pick the best one near it.

    An event gets the value 0 if no score near it is over 1.
    """
    radius = int(_REVISION_REACH * table.shape[1])
    for i in range(len(places)):
        _subtract_event(scores, table, places[i], -values[i])
        places[i], peak = _peak(scores, places[i] - radius, 2 * radius + 1)
        if peak > 1:
            values[i] = scores[places[i]]
            _subtract_event(scores, table, places[i], values[i])
        else:
            values[i] = 0


@loop
def _peak(scores: ndarray, start: int, size: int) -> tuple[int, float]:
    """The place and the size of the largest absolute score in ``scores[start : start + size]``."""
    stretch = scores[start : start + size]
    peak_offset = 0
    peak = scores.dtype.type(0)
    for offset in range(size):
        if abs(stretch[offset]) > peak:
            peak_offset = offset
            peak = abs(stretch[offset])
    return start + peak_offset, peak


@loop
def _subtract_event(scores: ndarray, table: ndarray, place: int, value: float) -> None:
    """Update the scores for a residual that loses ``value`` times the atom at ``place``."""
    n_atoms, table_width = table.shape
    atom = place % n_atoms
    entries_before_lag_zero = (table_width - n_atoms) // 2
    changed = scores[place - atom - entries_before_lag_zero :]
    for i in range(table_width):
        changed[i] -= value * table[atom, i]

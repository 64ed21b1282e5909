"""Matching pursuit over all shifts of the atoms, and its twin in plain torch.

``scores`` is a flat (time, atom) array of the residual's correlations, in units of the threshold.
A place is an index into it, and a block is one atom's length of it. NaN is never picked, and fills
a block at each end. ``table[k]`` holds atom k's correlations with the atoms at each lag.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels.jit import kernel, loop


def torch_rounds(scores: Tensor, table: Tensor, block: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each round's places and values: the peaks over 1 of the blocks that beat both neighbours."""
    n_atoms, reach = len(table), torch.arange(table.shape[1], device=table.device)
    while True:
        peaks, where = scores.view(-1, block).abs().nan_to_num_(0).max(1)
        rivals = torch.maximum(peaks.roll(1), peaks.roll(-1))
        wins = peaks > rivals
        wins[::2] |= peaks[::2] == rivals[::2]  # Even blocks win ties.
        blocks = (wins & (peaks > 1)).nonzero()[:, 0]
        if not len(blocks):
            return
        places = blocks * block + where[blocks]
        values, atoms = scores[places], places % n_atoms
        nearby = (places - atoms + n_atoms - block)[:, None] + reach
        scores.index_put_((nearby,), -values[:, None] * table[atoms], accumulate=True)
        yield places, values


def compiled_rounds(scores: Tensor, table: Tensor, block: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The same on the CPU, where a round searches only the blocks that the last one changed."""
    peaks = np.full(len(scores) // block, np.nan, scores.numpy().dtype)
    places, values = np.empty((2, len(peaks)), np.int64), np.empty_like(peaks)
    while count := _round(scores.numpy(), table.numpy(), peaks, places, values):
        yield torch.from_numpy(places[1, :count].copy()), torch.from_numpy(values[:count].copy())


@kernel
def _round(scores: ndarray, table: ndarray, peaks: ndarray, at: ndarray, values: ndarray) -> int:
    """``at[0]`` has the places of the blocks' peaks, and ``at[1]`` receives the picks."""
    block, count = len(scores) // len(peaks), 0
    for b in range(len(peaks)):
        if np.isnan(peaks[b]):  # The mark of a block that has changed.
            at[0, b], peaks[b] = _peak(scores, b * block, block)
    for b in range(1, len(peaks) - 1):
        rival = max(peaks[b - 1], peaks[b + 1])
        if peaks[b] > 1 and (peaks[b] > rival or (peaks[b] == rival and b % 2 == 0)):
            at[1, count], values[count] = at[0, b], scores[at[0, b]]
            count += 1
    for i in range(count):
        _subtract(scores, table, at[1, i], values[i])
        b = at[1, i] // block
        peaks[b - 1] = peaks[b] = peaks[b + 1] = np.nan
    return count


@kernel
def revise(scores: ndarray, table: ndarray, places: ndarray, values: ndarray) -> None:
    """Coordinate descent: put each event back, and pick the best one nearby, or none."""
    radius = table.shape[1] // 8
    for i in range(len(places)):
        _subtract(scores, table, places[i], -values[i])
        places[i], peak = _peak(scores, places[i] - radius, 2 * radius + 1)
        values[i] = scores[places[i]] if peak > 1 else 0
        if peak > 1:
            _subtract(scores, table, places[i], values[i])


@loop
def _peak(scores: ndarray, start: int, size: int) -> tuple[int, float]:
    stretch, where, peak = scores[start : start + size], 0, scores.dtype.type(0)
    for i in range(size):
        if abs(stretch[i]) > peak:
            where, peak = i, abs(stretch[i])
    return start + where, peak


@loop
def _subtract(scores: ndarray, table: ndarray, place: int, value: float) -> None:
    atom = place % len(table)
    nearby = scores[place - atom - (table.shape[1] - len(table)) // 2 :]
    for i in range(table.shape[1]):
        nearby[i] -= value * table[atom, i]

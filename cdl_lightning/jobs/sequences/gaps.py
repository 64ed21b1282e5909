"""Filling the gaps of a sequence, so that its features are like those of a whole one.

A short gap gets a straight line. In a long one, a line would be a pattern that training never had.
It gets the training sequences' usual shape, as fitted to the observed steps, plus a copy of what
that shape leaves unexplained in the steps before the gap. The first part serves signals whose
events have fixed times, and the second those whose patterns may occur anywhere.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.statistics import principal_axes

# A gap of up to so many steps gets a straight line, and a longer one the usual shapes.
_MAX_SHORT_GAP = 4
_MAX_AXES = 12
# With this many sequences for each axis, the axes describe the set and not its members.
_SEQUENCES_PER_AXIS = 4
# In a fit, the observed values count as this many independent ones, since neighbours are alike.
_INDEPENDENT_VALUES = 32
# A short sequence is part of a whole one if that leaves under this share of the squared error that
# it has when it is taken to be whole itself.
_MAX_ERROR_RATIO = 0.7


class _Fit(NamedTuple):
    values: ndarray
    """(channels, time)."""
    error: float
    """The mean squared error over the observed values."""


def usual_shapes(outlines: Tensor) -> Tensor:
    """(1 + axes, channels, points): the outlines' mean, and then their principal axes.

    Each axis has the length of the standard deviation along it.
    """
    mean = outlines.mean(0, keepdim=True)
    n_axes = min(_MAX_AXES, len(outlines) // _SEQUENCES_PER_AXIS)
    axes, variances = principal_axes((outlines - mean).flatten(1), n_axes)
    scaled_axes = axes * variances.sqrt()[:, None]
    return torch.cat([mean, scaled_axes.unflatten(1, outlines.shape[1:])])


def filled(signal: ndarray, shapes: Tensor | None) -> ndarray:
    """A standardised (channels, time) with no NaN. Without ``shapes``, all gaps get lines."""
    lines = _interpolated(signal)
    long_gaps = [_long_gaps(channel) for channel in signal]
    if shapes is None or not any(long_gaps):
        return lines

    usual = _fit_shapes(signal, shapes).values
    residuals = lines - usual
    for residual, channel, gaps in zip(residuals, signal, long_gaps, strict=True):
        _copy_into_gaps(residual, ~np.isnan(channel), gaps)
    return usual + residuals


def is_part_of_whole(in_place: ndarray, alone: ndarray, shapes: Tensor) -> bool:
    """Whether the usual shapes fit a sequence clearly better as one that has lost an end.

    Args:
        in_place: The sequence at the training sequences' length, with NaN at one end or both.
        alone: The same without those ends.
        shapes: The result of ``usual_shapes``.
    """
    return _fit_shapes(in_place, shapes).error < _MAX_ERROR_RATIO * _fit_shapes(alone, shapes).error


def _interpolated(signal: ndarray) -> ndarray:
    """Straight lines across the gaps, constants at the ends, and 0 for a channel with no value."""
    lines = np.zeros_like(signal)
    for line, channel in zip(lines, signal, strict=True):
        steps = np.flatnonzero(~np.isnan(channel))
        if len(steps):
            line[:] = np.interp(np.arange(len(channel)), steps, channel[steps])
    return lines


def _long_gaps(channel: ndarray) -> list[range]:
    edges = np.flatnonzero(np.diff(np.isnan(channel), prepend=False, append=False))
    gaps = edges.reshape(-1, 2)
    return [range(*gap) for gap in gaps[gaps[:, 1] - gaps[:, 0] > _MAX_SHORT_GAP]]


def _fit_shapes(signal: ndarray, shapes: Tensor) -> _Fit:
    """The mean shape plus a ridge regression on the axes, all stretched to the signal's length.

    The axes are scaled so that their weights have the variance 1 in training. So the penalty is the
    noise's variance: the squared residual of least squares, over the number of independent values.
    """
    stretched = F.interpolate(shapes, signal.shape[1], mode="linear").numpy()
    mean = stretched[0]
    axes = stretched[1:]
    is_observed = ~np.isnan(signal)
    design = axes[:, is_observed].astype(np.float64)
    deviations = (signal - mean)[is_observed]

    unexplained = deviations - np.linalg.lstsq(design.T, deviations)[0] @ design
    penalty = unexplained @ unexplained / _INDEPENDENT_VALUES + 1e-6
    weights = np.linalg.solve(design @ design.T + penalty * np.eye(len(axes)), design @ deviations)
    error = np.square(deviations - weights @ design).mean()
    return _Fit(mean + np.tensordot(weights, axes, 1), float(error))


def _copy_into_gaps(residual: ndarray, is_observed: ndarray, gaps: list[range]) -> None:
    """In place, give each gap the observed values before it, tilted so that they meet its edges."""
    observed_steps = np.flatnonzero(is_observed)
    if not len(observed_steps):
        residual[:] = 0
        return
    for gap in gaps:
        steps = np.arange(max(gap.start - 1, 0), min(gap.stop + 1, len(residual)))
        n_before = np.searchsorted(observed_steps, gap.start)
        copy = residual[observed_steps.take(range(n_before - len(steps), n_before), mode="wrap")]
        is_edge = is_observed[steps]
        tilt = np.interp(steps, steps[is_edge], (residual[steps] - copy)[is_edge])
        residual[steps] = copy + tilt

"""Recordings joined into one signal, and cut into pieces that each have a baseline of their own.

*Pieces* is an array of (channels, pieces, steps of a piece), with NaN where a sample is missing.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import ndimage

from cdl_lightning.jobs.patterns.baseline import tile_shape_of

# A sample is a spike if it differs from the median of so many samples around it by more than so
# many times the local range.
_MEDIAN_SAMPLES = 5
_SPIKE_RANGES = 5
# The local range is that of those medians over an atom's length, and at least this many samples.
_MIN_RANGE_SAMPLES = 64

# A piece is outsized if its range is over this many times that of all ordinary pieces.
_OUTSIZED_RANGES = 10
# At most this many pieces of a channel are outsized, and at most one piece in so many.
_MAX_OUTSIZED = 4
_PIECES_PER_OUTSIZED = 10


class JoinedRecordings(NamedTuple):
    pieces: ndarray
    starts: ndarray
    """The step at which each recording starts, counted through all pieces."""
    ends: ndarray
    """The step after each recording's last."""


def join(recordings: list[ndarray], atom_length: int) -> JoinedRecordings:
    """Lay recordings of (time, channels) end to end, so that no piece holds two of them.

    Each has at least an atom's length of NaN on either side, for the events that its ends cut off.
    """
    n_channels = recordings[0].shape[1]
    (piece_length,) = tile_shape_of((atom_length,))
    lengths = np.array([len(recording) for recording in recordings])
    n_pieces = np.ceil((lengths + 2 * atom_length) / piece_length).astype(int)
    first_pieces = n_pieces.cumsum() - n_pieces
    starts = first_pieces * piece_length + atom_length

    joined = np.full((n_channels, n_pieces.sum() * piece_length), np.nan)
    for start, recording in zip(starts, recordings, strict=True):
        joined[:, start : start + len(recording)] = recording.T
    pieces = joined.reshape(n_channels, -1, piece_length)
    return JoinedRecordings(pieces, starts=starts, ends=starts + lengths)


def without_spikes(pieces: ndarray, atom_length: int) -> ndarray:
    """A Hampel filter: a copy with NaN for each one or two samples far beyond the local range."""
    channels = pieces.reshape(len(pieces), -1).copy()
    for channel in channels:
        observed_steps = np.flatnonzero(~np.isnan(channel))
        values = channel[observed_steps]
        medians = ndimage.median_filter(values, _MEDIAN_SAMPLES, mode="mirror")
        local_ranges = ndimage.morphological_gradient(medians, max(atom_length, _MIN_RANGE_SAMPLES))
        is_spike = abs(values - medians) > _SPIKE_RANGES * local_ranges
        channel[observed_steps[is_spike]] = np.nan
    return channels.reshape(pieces.shape)


def find_outsized(pieces: ndarray) -> ndarray:
    """(channels, pieces): True for the few pieces whose range dwarfs that of all the others."""
    ranges = np.nan_to_num(np.fmax.reduce(pieces, 2) - np.fmin.reduce(pieces, 2))
    most_outsized = min(_MAX_OUTSIZED, ranges.shape[1] // _PIECES_PER_OUTSIZED)
    largest_ordinary_range = np.sort(ranges)[:, -1 - most_outsized]
    return ranges > _OUTSIZED_RANGES * largest_ordinary_range[:, None]

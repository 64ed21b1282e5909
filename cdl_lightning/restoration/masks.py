"""Which values of a picture count: those that the user marks, less the flat and the wild ones.

``values`` is (height, width, channels), or (depth, height, width, channels) in a volume. A signal
has height 1.
"""

import numpy as np
from numpy import ndarray
from scipy import ndimage

from cdl_lightning.base.tensors import chunk_rows

# The side of a flat window is one more than a JPEG block, which can be flat in a noisy picture.
_FLAT_SIDE = 9
# Flat regions are sought in bands of at least this many columns.
_NARROWEST_BAND = 256

# A channel's usual range is that of a sample, without one value in 200 (at least 8) at each end.
_RANGE_SAMPLE_SIZE = 2**18
_VALUES_PER_TRIMMED_VALUE = 200
_FEWEST_TRIMMED_VALUES = 8
# A far value is lone if its window of side 5, or of 25 samples, holds at most 4 far values.
_NEIGHBOURHOOD_SIDE = 5
_MOST_FAR_VALUES_IF_LONE = 4
# A value that is this many widths outside the usual range swamps the others, even in company.
_SWAMPING_WIDTHS = 1e4


def binarise(marks: ndarray) -> ndarray:
    """True where a mask is nearer to its white than to black, so that JPEG's ripples do no harm.

    >>> binarise(np.array([0, 7, 249, 255]))
    array([False, False,  True,  True])
    """
    if marks.dtype == bool:
        return marks
    return marks > marks.max() / 2


def flat_regions(values: ndarray) -> ndarray:
    """True in every window over which a channel is constant: bars, padding, highlights, silence.

    A window is 9 x 9 pixels, or wider in a lower picture, up to 81 samples in a signal. In a volume
    it lies in a slice across any of the three axes, so that a single blank slice is flat too.
    """
    if values.ndim == 3:
        return _flat_regions_of_slice(values)

    is_flat = np.zeros(values.shape, bool)
    for axis in range(3):
        # A slice's shorter side serves as its height, so that a thin one gets a long window.
        height_axis, width_axis = sorted({0, 1, 2} - {axis}, key=values.shape.__getitem__)
        if values.shape[height_axis] * values.shape[width_axis] < _FLAT_SIDE**2:
            continue
        order = (axis, height_axis, width_axis, 3)
        for index, volume_slice in enumerate(values.transpose(order)):
            is_flat.transpose(order)[index] |= _flat_regions_of_slice(volume_slice)
    return is_flat


def _flat_regions_of_slice(values: ndarray) -> ndarray:
    """The flat regions of (height, width, channels)."""
    height, width = values.shape[:2]
    window_height = min(height, _FLAT_SIDE)
    window_width = _FLAT_SIDE**2 // window_height
    if window_width % 2 == 0:  # The filters need a centre.
        window_width += 1
    window = (window_height, window_width, 1)

    # Bands of columns bound the memory. Each is filtered with a window's width of its neighbours.
    is_flat = np.empty(values.shape, bool)
    band_width = chunk_rows(values[:, 0].size, least=_NARROWEST_BAND)
    for start in range(0, width, band_width):
        stop = start + band_width
        margin = min(start, window_width)
        band = values[:, start - margin : stop + window_width].astype(np.float64)
        is_centre = ndimage.maximum_filter(band, window) == ndimage.minimum_filter(band, window)
        in_flat_window = ndimage.maximum_filter(is_centre, window, mode="constant")
        is_flat[:, start:stop] = in_flat_window[:, margin : margin + band_width]
    return is_flat


def wild_values(values: ndarray, mask: ndarray | None) -> ndarray:
    """True at lone values far outside their channel's range, and at any that swamp the others.

    Only values where ``mask`` is True are considered.
    """
    n_pixels = values[..., 0].size
    sample_size = min(n_pixels, _RANGE_SAMPLE_SIZE)
    flat_indices = np.random.default_rng(0).choice(n_pixels, sample_size, replace=False)
    pixels = np.unravel_index(flat_indices, values.shape[:-1])

    is_wild = np.zeros(values.shape, bool)
    for index, channel in enumerate(np.moveaxis(values, -1, 0)):
        is_observed = True if mask is None else mask[..., index]
        is_sample_observed = np.broadcast_to(is_observed, channel.shape)[pixels]
        usual_range = _trimmed_range(channel[pixels][is_sample_observed])
        if usual_range is None:
            continue

        is_far = _is_outside(channel, *usual_range, n_widths=1) & is_observed
        if is_far.any():
            is_swamping = _is_outside(channel, *usual_range, _SWAMPING_WIDTHS) & is_observed
            is_wild[..., index] = is_swamping | _lone_pixels(is_far)
    return is_wild


def _is_outside(channel: ndarray, low: np.float64, high: np.float64, n_widths: float) -> ndarray:
    """True where a value lies outside the range by more than ``n_widths`` times its width."""
    distance = n_widths * (high - low)
    return (channel < low - distance) | (channel > high + distance)


def _trimmed_range(sample: ndarray) -> tuple[np.float64, np.float64] | None:
    """The sample's range without its extremes, or None if it is too small or nearly constant."""
    n_trimmed = max(_FEWEST_TRIMMED_VALUES, len(sample) // _VALUES_PER_TRIMMED_VALUE)
    if len(sample) < 8 * n_trimmed:  # The two ends together may take at most a quarter.
        return None

    ordered = np.sort(sample)
    low = ordered[n_trimmed]
    high = ordered[-1 - n_trimmed]
    if low == high:
        return None
    return np.float64(low), np.float64(high)


def _lone_pixels(is_far: ndarray) -> ndarray:
    """The far values with few others around them. Many together are a small bright object."""
    is_signal = is_far.shape[:-1] == (1,)
    if is_signal:
        neighbourhood = np.ones((1, _NEIGHBOURHOOD_SIDE**2))
    else:
        neighbourhood = np.ones((_NEIGHBOURHOOD_SIDE,) * is_far.ndim)
    n_far_nearby = ndimage.convolve(is_far.view(np.uint8), neighbourhood, mode="constant")
    return is_far & (n_far_nearby <= _MOST_FAR_VALUES_IF_LONE)

"""Rows that are images: finding their shape, and describing them by the directions of edges."""

import math
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows

MIN_SIDE = 6
"""Rows count as images only if both sides have this many pixels."""

# The shape is guessed from at most, and from at least, this many rows.
SHAPE_SAMPLE_ROWS = 512
_MIN_SHAPE_ROWS = 8
_MAX_ASPECT_RATIO = 3
# In an image, a pixel correlates by more than this with the next one, and with the one below.
_MIN_CORRELATION_WITH_NEXT = 0.1
_MIN_CORRELATION_WITH_BELOW = 0.25
# The correlation with the pixel below exceeds the lowest one at a shorter lag by more than this.
_MIN_PEAK_HEIGHT = 0.1

# The bins of a cell's histogram of gradients, which span the whole circle.
_N_DIRECTIONS = 8
_SOBEL = [[1, 0, -1], [2, 0, -2], [1, 0, -1]]
# The standard deviation of a cell's Gaussian window, as a share of the cell's side.
_WINDOW_WIDTH = 0.45
_CHUNK_PIXELS = 2**19


def guess_image_shape(rows: Tensor) -> tuple[int, int] | None:
    """(height, width) if the rows are flattened grey images, or else None.

    In an image a pixel resembles the next one and, at a lag of one width, the one below. So the
    autocorrelation along the rows has a peak at the width.
    """
    n_features = rows.shape[1]
    sample = rows[:SHAPE_SAMPLE_ROWS]
    if len(sample) < _MIN_SHAPE_ROWS or n_features < MIN_SIDE**2:
        return None
    covariances = _autocovariances(sample)
    if not covariances[1] > _MIN_CORRELATION_WITH_NEXT * covariances[0]:
        return None

    correlations = covariances / covariances[0]
    peaks = [width for width in _possible_widths(n_features) if _is_peak(correlations, width)]
    if not peaks:
        return None
    best_width = max(peaks, key=lambda width: float(correlations[width]))
    return n_features // best_width, best_width


def _autocovariances(rows: Tensor) -> Tensor:
    """For each lag from 0, the sum of the products of centred cells that lie so far apart in a row.

    It is the inverse FFT of the power spectrum. Padding to twice the width keeps it from wrapping.
    """
    n_features = rows.shape[1]
    centred = (rows - rows.nanmean(0)).nan_to_num().double()
    power = torch.fft.rfft(centred, n=2 * n_features).abs().square().sum(0)
    return torch.fft.irfft(power)[:n_features]


def _possible_widths(n_pixels: int) -> list[int]:
    """The widths at which so many pixels make an image that is neither tiny nor a thin strip."""
    widths = []
    for width in range(MIN_SIDE, n_pixels // MIN_SIDE + 1):
        aspect_ratio = width**2 / n_pixels
        if n_pixels % width == 0 and 1 / _MAX_ASPECT_RATIO <= aspect_ratio <= _MAX_ASPECT_RATIO:
            widths.append(width)
    return widths


def _is_peak(correlations: Tensor, lag: int) -> bool:
    """Whether the autocorrelation has a high local maximum at ``lag``, after a clear dip."""
    height = correlations[lag]
    is_local_maximum = height > correlations[lag - 1] and height > correlations[lag + 1]
    follows_dip = height > correlations[2:lag].min() + _MIN_PEAK_HEIGHT
    return bool(is_local_maximum and follows_dip and height > _MIN_CORRELATION_WITH_BELOW)


def has_edges(shape: tuple[int, ...] | None) -> TypeGuard[tuple[int, ...]]:
    """Whether rows of this image shape are images, and large enough for ``edge_features``."""
    return shape is not None and min(shape[:2]) >= MIN_SIDE


def n_edge_features(shape: tuple[int, ...]) -> int:
    """The width of the ``edge_features`` of images of this shape."""
    return _N_DIRECTIONS * _n_cells(shape[0]) * _n_cells(shape[1])


def edge_features(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Histograms of oriented gradients: how strongly each direction shows in each cell of a grid.

    Small shifts and changes of contrast barely move these features, which is what a sparse sum
    of raw pixels cannot offer. They are the histograms' square roots, as unit rows.

    Args:
        rows: Flattened images. A missing pixel takes its neighbours' mean.
        shape: (height, width) or (height, width, channels). The channels are averaged.
    """
    height, width = shape[:2]
    n_channels = rows.shape[1] // (height * width)
    vertical_windows = _cell_windows(height).to(rows)
    horizontal_windows = _cell_windows(width).to(rows)

    features = []
    for chunk in rows.split(max(1, _CHUNK_PIXELS // rows.shape[1])):
        grey = chunk.reshape(len(chunk), 1, height, width, n_channels).nanmean(-1)
        strengths = _strengths_by_direction(_with_gaps_filled(grey))
        histograms = vertical_windows @ (strengths @ horizontal_windows.T)
        features.append(histograms.flatten(1).sqrt())
    return unit_rows(torch.cat(features))


def _strengths_by_direction(images: Tensor) -> Tensor:
    """Each pixel's gradient magnitude, shared between the two directions nearest to its angle.

    The images are (n, 1, height, width), and the result is (n, directions, height, width).
    """
    sobel = images.new_tensor(_SOBEL)
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    dx, dy = F.conv2d(padded, torch.stack([sobel, sobel.T])[:, None]).split(1, dim=1)

    # Angles are counted in steps from one direction to the next.
    angles = (torch.atan2(dy, dx) * (_N_DIRECTIONS / (2 * math.pi))).remainder(_N_DIRECTIONS)
    directions = torch.arange(_N_DIRECTIONS).to(images)[:, None, None]
    half_turn = _N_DIRECTIONS / 2
    # A direction's share is 1 less its distance from the angle around the circle, or else 0. That
    # distance is half a turn less the distance from the opposite angle.
    distances_from_opposite = (angles - directions).abs_().sub_(half_turn).abs_()
    shares = distances_from_opposite.sub_(half_turn - 1).clamp_min_(0)
    return shares.mul_(torch.hypot(dx, dy))


def _n_cells(side: int) -> int:
    """The number of the grid's cells along a side of so many pixels."""
    return 4 if side < 12 else 6


def _cell_windows(side: int) -> Tensor:
    """For each cell along a side, the Gaussian weights of the pixels: (cells, pixels)."""
    n_cells = _n_cells(side)
    cell_size = side / n_cells
    centres = (torch.arange(n_cells) + 0.5) * cell_size - 0.5
    offsets = torch.arange(side) - centres[:, None]
    return torch.exp(-0.5 * (offsets / (_WINDOW_WIDTH * cell_size)) ** 2)


def _with_gaps_filled(images: Tensor) -> Tensor:
    """Each NaN becomes the mean of its observed neighbours, or with none that of its image."""
    is_missing = images.isnan()
    if not is_missing.any():
        return images
    zero_filled = images.nan_to_num()
    local_values = F.avg_pool2d(zero_filled, kernel_size=3, stride=1, padding=1)
    local_coverage = F.avg_pool2d((~is_missing).to(images), kernel_size=3, stride=1, padding=1)
    image_means = images.nanmean((2, 3), keepdim=True).nan_to_num()
    estimates = torch.where(local_coverage > 0, local_values / local_coverage, image_means)
    return torch.where(is_missing, estimates, zero_filled)

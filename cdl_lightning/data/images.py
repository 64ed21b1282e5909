"""Rows that are images: finding their shape, and describing them by the directions of edges."""

import functools
from typing import TypeGuard

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import has_nan, unit_rows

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
# An image's grid has 6 cells along a side, or 4 if that side has under 12 pixels.
_USUAL_CELLS = 6
_FEW_CELLS = 4
_SHORT_SIDE = 12
# The standard deviation of a cell's Gaussian window, as a share of the cell's side.
_WINDOW_WIDTH = 0.45
_IMAGES_PER_SPAN = 16
# A pixel takes about as long as this many multiply-adds of a matrix product.
_PIXEL_COST = 1000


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
    of raw pixels cannot offer. They are the histograms' square roots, as unit rows. They are
    computed on the CPU, with no gradient.

    Args:
        rows: Flattened images. A missing pixel takes its neighbours' mean.
        shape: (height, width) or (height, width, channels). The channels are averaged.
    """
    from cdl_lightning.kernels import threads
    from cdl_lightning.kernels.edges import edge_histograms

    height, width = shape[:2]
    images = _grey_images(rows.detach().cpu(), height, width).numpy()
    row_windows = _cell_windows(height)
    column_windows = _cell_windows(width)
    grid = (_N_DIRECTIONS, _n_cells(height), _n_cells(width))
    histograms = np.zeros((len(images), *grid))

    def work(spans: threads.Spans) -> None:
        line = np.empty((_N_DIRECTIONS, _n_cells(width)))
        for start, stop in spans:
            span = slice(start, stop)
            edge_histograms(images[span], row_windows, column_windows, line, histograms[span])

    threads.share(work, len(images), _IMAGES_PER_SPAN, cost=_PIXEL_COST * images.size)
    return unit_rows(torch.from_numpy(histograms).flatten(1).sqrt_()).to(rows)


def _grey_images(rows: Tensor, height: int, width: int) -> Tensor:
    """(images, height, width) in float64, with no NaN."""
    n_channels = rows.shape[1] // (height * width)
    images = rows.reshape(len(rows), height, width, n_channels)
    grey = images[..., 0] if n_channels == 1 else images.nanmean(-1)
    if has_nan(grey):
        grey = _with_gaps_filled(grey[:, None])[:, 0]
    return grey.double().contiguous()


def _n_cells(side: int) -> int:
    """The number of the grid's cells along a side of so many pixels."""
    return _FEW_CELLS if side < _SHORT_SIDE else _USUAL_CELLS


@functools.cache
def _cell_windows(side: int) -> ndarray:
    """For each pixel along a side, its Gaussian weight in each cell: (pixels, cells)."""
    n_cells = _n_cells(side)
    cell_size = side / n_cells
    centres = (torch.arange(n_cells) + 0.5) * cell_size - 0.5
    offsets = torch.arange(side)[:, None] - centres
    return torch.exp(-0.5 * (offsets / (_WINDOW_WIDTH * cell_size)) ** 2).double().numpy()


def _with_gaps_filled(images: Tensor) -> Tensor:
    """Each NaN becomes the mean of its observed neighbours, or with none that of its image."""
    is_missing = images.isnan()
    zero_filled = images.nan_to_num()
    local_values = F.avg_pool2d(zero_filled, kernel_size=3, stride=1, padding=1)
    local_coverage = F.avg_pool2d((~is_missing).to(images), kernel_size=3, stride=1, padding=1)
    image_means = images.nanmean((2, 3), keepdim=True).nan_to_num()
    estimates = torch.where(local_coverage > 0, local_values / local_coverage, image_means)
    return torch.where(is_missing, estimates, zero_filled)

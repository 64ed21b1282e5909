"""Rows that are images: finding their shape, and describing them by the directions of edges."""

import math
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows

DIRECTIONS = 8
_CHUNK_PIXELS = 2**19
MIN_SIDE = 6


def guess_image_shape(rows: Tensor) -> tuple[int, int] | None:
    """(height, width) if the rows are flattened grey images, or else None.

    In an image a pixel resembles the next one and, at a distance of one width, the one below:
    the correlation between columns has a peak there.
    """
    n_features = rows.shape[1]
    x = (rows[:512] - rows[:512].nanmean(0)).nan_to_num().double()
    spectrum = torch.fft.rfft(x, n=2 * n_features).abs().square().sum(0)
    lag = torch.fft.irfft(spectrum)[:n_features]
    if len(x) < 8 or n_features < MIN_SIDE**2 or not lag[1] > 0.1 * lag[0]:
        return None
    lag = lag / lag[0]
    peaks = {
        width: float(lag[width])
        for width in range(MIN_SIDE, n_features // MIN_SIDE + 1)
        if n_features % width == 0
        and 1 / 3 <= width**2 / n_features <= 3
        and lag[width] > max(lag[width - 1], lag[width + 1], lag[2:width].min() + 0.1, 0.25)
    }
    width = max(peaks, key=peaks.__getitem__, default=None)
    return None if width is None else (n_features // width, width)


def has_edges(shape: tuple[int, ...] | None) -> TypeGuard[tuple[int, ...]]:
    """Whether rows of this shape are images, and large enough for ``edge_features``."""
    return shape is not None and min(shape[:2]) >= MIN_SIDE


def _cells(side: int) -> int:
    return 4 if side < 12 else 6


def n_edge_features(shape: tuple[int, ...]) -> int:
    return DIRECTIONS * _cells(shape[0]) * _cells(shape[1])


def edge_features(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """How strongly edges of each direction show in each cell of a coarse grid, as unit rows.

    Small shifts and changes of contrast barely move these features, which is what a sparse sum
    of raw pixels cannot offer. Colour is averaged; a missing pixel takes its neighbours' mean.
    """
    height, width = shape[:2]
    down, across = (_pooling(side).to(rows) for side in (height, width))
    sobel = rows.new_tensor([[1, 0, -1], [2, 0, -2], [1, 0, -1]])
    centres = torch.arange(DIRECTIONS).to(rows)[:, None, None]
    parts = []
    for chunk in rows.split(max(1, _CHUNK_PIXELS // rows.shape[1])):
        images = chunk.reshape(len(chunk), 1, height, width, rows.shape[1] // (height * width))
        images = F.pad(_filled(images.nanmean(-1)), (1, 1, 1, 1), mode="replicate")
        dx, dy = F.conv2d(images, torch.stack([sobel, sobel.T])[:, None]).split(1, dim=1)
        turn = (torch.atan2(dy, dx) * (DIRECTIONS / (2 * math.pi))).remainder(DIRECTIONS)
        # Each gradient is shared between the two nearest directions around the circle.
        away = (turn - centres).abs_().sub_(DIRECTIONS / 2).abs_().sub_(DIRECTIONS / 2 - 1)
        strength = away.clamp_min_(0).mul_(torch.hypot(dx, dy))
        parts.append((down @ (strength @ across.T)).flatten(1).sqrt())
    return unit_rows(torch.cat(parts))


def _pooling(side: int) -> Tensor:
    """Gaussian weights of the pixels along one side, for each cell."""
    size = side / _cells(side)
    centres = (torch.arange(_cells(side)) + 0.5) * size - 0.5
    return torch.exp(-0.5 * ((torch.arange(side) - centres[:, None]) / (0.45 * size)) ** 2)


def _filled(images: Tensor) -> Tensor:
    missing = images.isnan()
    if not missing.any():
        return images
    known = images.nan_to_num()
    total, count = (F.avg_pool2d(t, 3, 1, 1) for t in (known, (~missing).to(known)))
    overall = images.nanmean((2, 3), keepdim=True).nan_to_num()
    return torch.where(missing, torch.where(count > 0, total / count, overall), known)

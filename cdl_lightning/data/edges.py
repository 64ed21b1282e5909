"""Rows that are images: finding their shape, and describing them by the directions of edges."""

import math
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.statistics import MIN_SIDE

DIRECTIONS = 8
_CHUNK_PIXELS = 2**19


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

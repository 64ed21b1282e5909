"""Cutting a plane into overlapping patches, putting it together again, and filling its gaps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows
from cdl_lightning.kernels.patches import accumulate

Shape = tuple[int, int]


class Patches:
    """The patches of planes of one ``shape``. A 1-D signal is a plane of height 1.

    >>> plane, grid = torch.arange(160.0).view(8, 20), Patches((8, 20), (8, 8))
    >>> canvas, corners = Canvas(grid), grid.corners(stride=5)
    >>> canvas.add(grid.cut(plane, corners), corners)
    >>> torch.equal(canvas.mean(), plane)
    True
    """

    def __init__(self, shape: tuple[int, ...], patch: Shape) -> None:
        self.shape, self.patch = shape, patch
        self.offsets = torch.arange(patch[0] * shape[1]).view(-1, shape[1])[:, : patch[1]].flatten()

    def corners(self, stride: int) -> Tensor:
        """Every ``stride``-th start, and the last possible one, so that the border is covered."""
        sides = zip(self.shape, self.patch, strict=True)
        rows, columns = (torch.tensor([*range(0, n - p, min(stride, p)), n - p]) for n, p in sides)
        return (rows[:, None] * self.shape[1] + columns).flatten()

    def batches(self, stride: int) -> tuple[Tensor, ...]:
        return self.corners(stride).split(chunk_rows(len(self.offsets)))

    def cut(self, plane: Tensor, corners: Tensor) -> Tensor:
        flat, width = plane.contiguous().view(-1), self.shape[1]
        n_corners = len(flat) - int(self.offsets[-1])
        windows = flat.as_strided((n_corners, *self.patch), (1, width, 1))
        return windows[corners].flatten(-2)


class Canvas:
    """A weighted mean of overlapping patches."""

    def __init__(self, grid: Patches) -> None:
        self.grid = grid
        self.total, self.count = torch.zeros(2, *grid.shape, dtype=torch.float32)

    def add(self, patches: Tensor, corners: Tensor, weights: Tensor | None = None) -> None:
        weights = patches.new_ones(len(patches)) if weights is None else weights
        sums = self.total.view(-1), self.count.view(-1)
        arrays = patches, weights, corners, self.grid.offsets, *sums
        accumulate(*(array.contiguous().numpy() for array in arrays))

    def mean(self, base: Tensor | float = 0.0, weight: Tensor | float = 0.0) -> Tensor:
        """The mean, in which ``base`` takes part with ``weight``."""
        return (self.total + weight * base) / (self.count + weight)


def smooth_fill(total: Tensor, weight: Tensor, level: Tensor) -> Tensor:
    """Push-pull interpolation: gaps take their values from a half-size image, filled likewise.

    ``total`` is the values times their ``weight``; ``level`` serves if nothing is known at all.
    """
    if total.numel() == 1:
        return torch.where(weight > 0, total / weight, level)
    half = F.avg_pool2d(torch.stack([total, weight]), 2, ceil_mode=True, divisor_override=1)
    coarse = smooth_fill(half[0] / half[1].clamp_min(1), half[1].clamp_max(1), level)
    guess = F.interpolate(coarse[None, None], total.shape, mode="bilinear")[0]
    for _ in range(8):  # Averaging with the neighbours brings the gaps towards a harmonic fill.
        guess = F.avg_pool2d(F.pad(total + (1 - weight) * guess, (1, 1, 1, 1), "replicate"), 3, 1)
    return total + (1 - weight) * guess[0]

"""Cutting a plane into overlapping patches, and putting it together again."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

Shape = tuple[int, int]


def positions(size: int, patch: int, stride: int) -> Tensor:
    """Every ``stride``-th start, and the last possible one, so that the border is covered."""
    return torch.tensor([*range(0, size - patch, min(stride, patch)), size - patch])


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
        self.offsets = (
            torch.arange(patch[0])[:, None] * shape[1] + torch.arange(patch[1])
        ).flatten()

    def corners(self, stride: int) -> Tensor:
        rows, columns = (
            positions(n, p, stride) for n, p in zip(self.shape, self.patch, strict=True)
        )
        return (rows[:, None] * self.shape[1] + columns).flatten()

    def batches(self, stride: int) -> Iterator[Tensor]:
        return iter(self.corners(stride).split(max(1, 2**21 // len(self.offsets))))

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
        from cdl_lightning.kernels.patches import accumulate

        weights = patches.new_ones(len(patches)) if weights is None else weights
        arrays = (
            patches,
            weights,
            corners,
            self.grid.offsets,
            self.total.view(-1),
            self.count.view(-1),
        )
        accumulate(*(array.contiguous().numpy() for array in arrays))

    def mean(self, base: Tensor | float = 0.0, weight: Tensor | float = 0.0) -> Tensor:
        """The mean, in which ``base`` takes part with ``weight``."""
        return (self.total + weight * base) / (self.count + weight)

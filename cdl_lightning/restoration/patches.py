"""Cutting a plane into patches, and averaging patches back into a plane."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows
from cdl_lightning.kernels.patches import accumulate, gather
from cdl_lightning.restoration.picture import Shape


class PatchGrid:
    """The patches of one shape in planes of one shape. A 1-D signal is a plane of height 1.

    A plane has any number of sides. A patch is named by its corner: the index of its first pixel
    in the flattened plane.

    >>> plane = torch.arange(160.0).view(8, 20)
    >>> grid = PatchGrid(plane.shape, (8, 8))
    >>> corners = grid.corners(stride=5)
    >>> canvas = Canvas(grid)
    >>> canvas.add(grid.cut(plane, corners), corners)
    >>> torch.equal(canvas.mean(), plane)
    True

    Attributes:
        steps: How far the index moves with one step along each side.
        offsets: The index of each pixel of a patch, relative to its corner.
    """

    def __init__(self, plane_shape: Shape, patch_shape: Shape) -> None:
        self.plane_shape = tuple(plane_shape)
        self.patch_shape = patch_shape
        self.steps = [math.prod(plane_shape[axis + 1 :]) for axis in range(len(plane_shape))]
        self.offsets = self.box_offsets(patch_shape)

    def box_offsets(self, box_shape: Shape) -> Tensor:
        """The index of each pixel of a box of this shape, relative to its corner."""
        return self._indices([torch.arange(length) for length in box_shape])

    def corners(self, stride: int) -> Tensor:
        """The corners of patches that lie ``stride`` apart and cover the whole plane."""
        lengths = zip(self.plane_shape, self.patch_shape, strict=True)
        starts = [_covering_starts(side, patch_side, stride) for side, patch_side in lengths]
        return self._indices(starts)

    def _indices(self, positions: list[Tensor]) -> Tensor:
        """The flat index of every combination of these positions along the sides."""
        indices = torch.zeros(1, dtype=torch.int64)
        for side_positions, step in zip(positions, self.steps, strict=True):
            indices = (indices[:, None] + side_positions * step).flatten()
        return indices

    def corner_batches(self, stride: int) -> tuple[Tensor, ...]:
        """The same corners, in batches that are small enough to cut and code at once."""
        return self.corners(stride).split(chunk_rows(len(self.offsets)))

    def cut(self, plane: Tensor, corners: Tensor) -> Tensor:
        """The flattened patches at these corners, as (*corners.shape, values)."""
        pixels = plane.contiguous().view(-1).numpy()
        patches = np.empty((corners.numel(), len(self.offsets)), pixels.dtype)
        gather(pixels, corners.contiguous().view(-1).numpy(), self.offsets.numpy(), patches)
        return torch.from_numpy(patches).view(*corners.shape, len(self.offsets))


def _covering_starts(length: int, patch_length: int, stride: int) -> Tensor:
    """Every ``stride``-th start, but with no gap between patches, and the last possible start."""
    last_start = length - patch_length
    step = min(stride, patch_length)
    return torch.tensor([*range(0, last_start, step), last_start])


class Canvas:
    """The weighted mean, at each pixel of a plane, of the patches that cover it."""

    def __init__(self, grid: PatchGrid) -> None:
        self.grid = grid
        self.weighted_sum = torch.zeros(grid.plane_shape, dtype=torch.float32)
        self.total_weight = torch.zeros(grid.plane_shape, dtype=torch.float32)

    def add(self, patches: Tensor, corners: Tensor, weights: Tensor | None = None) -> None:
        """Add (patches, values) at these corners, each with its weight, which is 1 by default."""
        if weights is None:
            weights = patches.new_ones(len(patches))
        accumulate(
            patches.contiguous().numpy(),
            weights.contiguous().numpy(),
            corners.contiguous().numpy(),
            self.grid.offsets.numpy(),
            self.weighted_sum.view(-1).numpy(),
            self.total_weight.view(-1).numpy(),
        )

    def mean(self, prior: Tensor | float = 0.0, prior_weight: Tensor | float = 0.0) -> Tensor:
        """The mean plane. The plane ``prior`` takes part in it with ``prior_weight``."""
        return (self.weighted_sum + prior_weight * prior) / (self.total_weight + prior_weight)


class Centred(NamedTuple):
    patches: Tensor
    """Each patch less its mean, and zero where it is hidden."""
    means: Tensor
    """The mean of each patch's observed values, with a last axis of length 1."""


def centre(patches: Tensor, mask: Tensor | None = None) -> Centred:
    """Take from each flattened patch the mean of its observed values."""
    if mask is None:
        means = patches.mean(-1, keepdim=True)
        return Centred(patches - means, means)
    n_observed = mask.sum(-1, keepdim=True).clamp_min(1)
    means = torch.where(mask, patches, 0).sum(-1, keepdim=True) / n_observed
    return Centred(torch.where(mask, patches - means, 0), means)

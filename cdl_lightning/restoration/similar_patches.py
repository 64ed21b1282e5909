"""Denoising's second estimate: groups of similar patches are coded over one another.

The first estimate, called the pilot, says which patches are similar and how to combine them. The
idea is that of the second step of Herbreteau and Kervrann's NL-Ridge.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cdl_lightning.kernels import threads
from cdl_lightning.kernels.patches import distances
from cdl_lightning.restoration.patches import Canvas, PatchGrid
from cdl_lightning.restoration.picture import Picture, Shape, count_corners, cube_side

_PATCH_SIDE = 7
_SIGNAL_PATCH_LENGTH = 48
_VOLUME_PATCH_VALUES = 64
_SIGNAL_REFERENCE_STRIDE = 16
# How far from its reference, in pixels or samples, a group's patches are sought.
_SEARCH_RADIUS = 20
_SIGNAL_SEARCH_RADIUS = 800
# In a volume they are sought at about this many corners.
_VOLUME_SEARCH_CORNERS = 12**3

_GROUPS_PER_BATCH = 64
# The results of this many batches for each thread are held in memory at once.
_BATCHES_PER_THREAD = 4
# The cost of a batch in multiply-adds, from which ``threads.share`` chooses the number of threads.
_BATCH_COST = 1e8
# This share of a system's trace is added to its diagonal. It keeps float32 from failing at
# frequencies that have next to no noise.
_JITTER = 1e-6


class Grouping(NamedTuple):
    """Each group is built around a reference patch, from the patches nearby that are most alike."""

    patch_shape: Shape
    size: int
    """The number of patches in a group."""
    stride: int
    """How far apart the references of an image or a volume lie."""


class _Estimates(NamedTuple):
    """The estimates of one plane's patches in a batch of groups."""

    patches: Tensor
    corners: Tensor
    weights: Tensor


def code_groups(
    noisy: Tensor, pilot: Tensor, penalties: Tensor, local_power: Tensor, grouping: Grouping
) -> Tensor:
    """A better estimate of the planes: the weighted mean of all groups' estimates of their patches.

    Args:
        noisy: (planes, *sides).
        pilot: Their first estimate. Its first plane, which is brightness, chooses the groups.
        penalties: For each plane, the ridge penalty: a multiple of the noise's covariance between
            the values of a patch.
        local_power: A plane with the factor on that covariance at each pixel.
        grouping: The patches, and how they are grouped.
    """
    grid = PatchGrid(noisy.shape[1:], grouping.patch_shape)
    stride = _SIGNAL_REFERENCE_STRIDE if _is_one_row(grid) else grouping.stride
    reference_batches = grid.corners(stride).split(_GROUPS_PER_BATCH)

    def estimate_batch(references: Tensor) -> list[_Estimates]:
        corners = _find_similar_patches(pilot[0], grid, references, grouping.size)
        centres = corners + grid.offsets.median()
        group_power = local_power.take(centres).mean(1)[:, None, None]
        plane_estimates = []
        for noisy_plane, pilot_plane, penalty in zip(noisy, pilot, penalties, strict=True):
            combinations = _ridge_combinations(
                grid.cut(pilot_plane, corners), group_power * penalty
            )
            plane_estimates.append(_combine(combinations, grid.cut(noisy_plane, corners), corners))
        return plane_estimates

    canvases = [Canvas(grid) for _ in noisy]
    for plane_estimates in _map_in_threads(estimate_batch, reference_batches):
        for canvas, estimates in zip(canvases, plane_estimates, strict=True):
            canvas.add(estimates.patches, estimates.corners, estimates.weights)
    return torch.stack([canvas.mean() for canvas in canvases])


def patch_shape(picture: Picture) -> Shape:
    """The shape of the patches that are grouped in this picture."""
    if picture.is_volume:
        return picture.patch_shape(cube_side(_VOLUME_PATCH_VALUES, picture.sides))
    if picture.is_signal:
        return picture.patch_shape(_SIGNAL_PATCH_LENGTH)
    return picture.patch_shape(_PATCH_SIDE)


def search_radius(sides: Shape, is_signal: bool) -> int:
    """How far from a reference patch its group is sought, in pixels or samples."""
    if len(sides) == 3:
        return cube_side(_VOLUME_SEARCH_CORNERS, sides) // 2
    return _SIGNAL_SEARCH_RADIUS if is_signal else _SEARCH_RADIUS


def _is_one_row(grid: PatchGrid) -> bool:
    return grid.plane_shape[:-1] == (1,)


def _find_similar_patches(plane: Tensor, grid: PatchGrid, references: Tensor, size: int) -> Tensor:
    """The corners of the patches most like each reference, as (references, patches of a group).

    They are sought in a window of corners around the reference, which is moved inwards at the
    plane's border. The reference is always among them.
    """
    radius = search_radius(grid.plane_shape, is_signal=_is_one_row(grid))
    n_corners = count_corners(grid.plane_shape, grid.patch_shape)
    window_shape = tuple(min(2 * radius, count) for count in n_corners)

    window_corners = torch.zeros_like(references)
    for axis, step in enumerate(grid.steps):
        positions = references // step % grid.plane_shape[axis]
        last_start = n_corners[axis] - window_shape[axis]
        window_corners += (positions - radius).clamp(0, last_start) * step

    squared_distances = _window_distances(plane, grid, references, window_corners, window_shape)
    # The reference must win even against patches that are equal to it.
    window_offsets = grid.box_offsets(window_shape)
    reference_places = torch.searchsorted(window_offsets, references - window_corners)
    squared_distances[torch.arange(len(references)), reference_places] = -1

    group_size = min(size, math.prod(window_shape))
    nearest = squared_distances.topk(group_size, largest=False, sorted=False).indices
    return window_corners[:, None] + window_offsets[nearest]


def _window_distances(
    plane: Tensor, grid: PatchGrid, references: Tensor, window_corners: Tensor, window_shape: Shape
) -> Tensor:
    """The squared distance from each reference to each patch of its window, in flat order.

    The kernel searches rows and columns, so it gets each slice of a volume's window as a window.
    """
    *depth, height, width = window_shape
    slice_offsets = grid.box_offsets((*depth, 1, 1))
    slice_corners = (window_corners[:, None] + slice_offsets).flatten()
    squared_distances = plane.new_empty(len(slice_corners), height, width)
    distances(
        plane.contiguous().view(-1).numpy(),
        grid.plane_shape[-1],
        references.repeat_interleave(len(slice_offsets)).numpy(),
        slice_corners.numpy(),
        grid.offsets.numpy(),
        squared_distances.numpy(),
    )
    return squared_distances.view(len(references), -1)


def _ridge_combinations(pilot_patches: Tensor, penalties: Tensor) -> Tensor:
    """For each group of k patches, the (k, k) matrix that estimates them from the noisy ones.

    With P the group's pilot patches as rows less their mean patch, C its penalty and n the values
    of a patch, it is ``P (P'P + n C)^-1 P' + 1/k``. The last term puts the mean patch back.

    Args:
        pilot_patches: (groups, k, n).
        penalties: (groups, n, n).
    """
    group_size, n_values = pilot_patches.shape[1:]
    centred = pilot_patches - pilot_patches.mean(1, keepdim=True)
    system = torch.baddbmm(penalties, centred.mT, centred, beta=n_values)
    diagonal = system.diagonal(dim1=1, dim2=2)
    diagonal += _JITTER * diagonal.sum(1, keepdim=True)

    # With the system factored as L L', the matrix is H'H for H = L^-1 P'.
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(system), centred.mT, upper=False)
    return (half.mT @ half).add_(1 / group_size)


def _combine(combinations: Tensor, noisy_patches: Tensor, corners: Tensor) -> _Estimates:
    """Estimate each patch from its group, with a weight inverse to the noise that remains in it."""
    patches = combinations @ noisy_patches
    remaining_noise = torch.linalg.vector_norm(combinations, dim=2).square()
    return _Estimates(patches.flatten(0, 1), corners.flatten(), 1 / remaining_noise.flatten())


def _map_in_threads(
    estimate: Callable[[Tensor], list[_Estimates]], batches: Sequence[Tensor]
) -> Iterator[list[_Estimates]]:
    """Yield ``estimate(batch)`` for each batch in order, computing several at a time in threads.

    Torch solves small systems one after another, so each thread takes whole batches. The fixed
    order keeps the sum of the results the same from run to run.
    """
    results: dict[int, list[_Estimates]] = {}
    batches_per_round = _BATCHES_PER_THREAD * threads.count()
    for first in range(0, len(batches), batches_per_round):
        numbers = range(first, min(first + batches_per_round, len(batches)))

        def work(spans: threads.Spans, numbers: range = numbers) -> None:
            for start, stop in spans:
                for number in numbers[start:stop]:
                    results[number] = estimate(batches[number])

        threads.share(work, len(numbers), grain=1, cost=_BATCH_COST * len(numbers))
        for number in numbers:
            yield results.pop(number)

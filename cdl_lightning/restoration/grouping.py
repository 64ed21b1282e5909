"""Coding similar patches together.

Patches that look alike in a first estimate (the pilot) make a small dictionary for one another.
With P the group's pilot patches as rows and Y its noisy ones, both less the group's mean, the
ridge code ``A = P P' (P P' + n sigma^2 I)^-1`` gives the estimate ``A Y``. The idea is that of
the second step of Herbreteau and Kervrann's NL-Ridge.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from cdl_lightning.kernels import threads
from cdl_lightning.restoration.patches import Canvas, Patches, Shape

# How far, in pixels, similar patches are sought; in a signal, in samples.
REACH, SIGNAL_REACH = 20, 800
_GROUP_SIZE, _GROUPS_AT_ONCE = 90, 64
# The pilot is smoother than the truth, so a little less than the noise's energy is the best ridge.
_RIDGE = 0.8


def refine_in_groups(noisy: Tensor, pilot: Tensor, sigma: float, patch: Shape) -> Tensor:
    """A better estimate of the planes. Groups are found on the first plane, and shared."""
    grid = Patches(noisy.shape[1:], patch)
    canvases = [Canvas(grid) for _ in noisy]
    batches = grid.corners(stride=4 if patch[0] > 1 else 16).split(_GROUPS_AT_ONCE)
    results: dict[int, tuple[Tensor, list[tuple[Tensor, Tensor]]]] = {}

    def work(spans: threads.Spans, first: int) -> None:
        for number, _ in spans:
            members = _similar(pilot[0], grid, batches[first + number])
            planes = zip(noisy, pilot, strict=True)
            results[number] = (
                members,
                [_ridge(grid.cut(y, members), grid.cut(p, members), sigma) for y, p in planes],
            )

    # Torch solves small systems one after another, so each thread takes whole batches. They are
    # added up in order, which keeps the result the same from run to run.
    at_once = 4 * threads.count()
    for first in range(0, len(batches), at_once):
        n_batches = min(at_once, len(batches) - first)
        threads.share(partial(work, first=first), n_batches, 1, cost=1e8 * n_batches)
        for members, parts in map(results.pop, range(n_batches)):
            for canvas, (estimates, weights) in zip(canvases, parts, strict=True):
                canvas.add(estimates.flatten(0, 1), members.flatten(), weights.flatten())
    return torch.stack([canvas.mean() for canvas in canvases])


def _similar(plane: Tensor, grid: Patches, references: Tensor) -> Tensor:
    """For each reference, the corners of its nearest patches, itself among them."""
    from cdl_lightning.kernels.patches import distances

    width, reach = grid.shape[1], REACH if grid.shape[0] > 1 else SIGNAL_REACH
    room = [n - p + 1 for n, p in zip(grid.shape, grid.patch, strict=True)]
    down, across = (min(2 * reach, n) for n in room)
    rows, columns = references // width, references % width
    top, left = (
        (rows - reach).clamp(0, room[0] - down),
        (columns - reach).clamp(0, room[1] - across),
    )
    windows, out = top * width + left, plane.new_empty(len(references), down, across)
    flat, offsets = plane.contiguous().view(-1).numpy(), grid.offsets.numpy()
    distances(flat, width, references.numpy(), windows.numpy(), offsets, out.numpy())
    out[torch.arange(len(out)), rows - top, columns - left] = -1
    nearest = (
        out.flatten(1).topk(min(_GROUP_SIZE, down * across), largest=False, sorted=False).indices
    )
    return windows[:, None] + nearest // across * width + nearest % across


def _ridge(noisy: Tensor, pilot: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """The groups' estimates, and weights inverse to the noise that is left in each."""
    size, n_values = noisy.shape[1:]
    pilot = pilot - pilot.mean(1, keepdim=True)
    gram = pilot.mT @ pilot  # A = P (P'P + ridge)^-1 P', and P'P is the smaller matrix.
    diagonal = gram.diagonal(dim1=1, dim2=2)
    # The floor keeps float32 from failing when there is next to no noise.
    diagonal += (1e-5 * diagonal.sum(1, keepdim=True)).clamp_min(_RIDGE * n_values * sigma**2)
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), pilot.mT, upper=False)
    mixing = (half.mT @ half).add_(1 / size)
    return mixing @ noisy, 1 / torch.linalg.vector_norm(mixing, dim=2).square()

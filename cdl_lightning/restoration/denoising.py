"""Removing noise, white or coloured."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.coders import OMP
from cdl_lightning.kernels import threads
from cdl_lightning.kernels.patches import distances
from cdl_lightning.restoration import noise
from cdl_lightning.restoration.dictionary import Canvas, Patches, centred, given_atoms, learn_atoms
from cdl_lightning.restoration.picture import Shape, smooth_fill

# OMP stops when the residual is ``gain`` times the noise's expected norm (Elad and Aharon), and
# ``ridge`` scales the penalty in a group. Larger values smooth more.
_WHITE_GAIN, _WHITE_RIDGE = 1.15, 0.8
_COLOURED_GAIN, _COLOURED_RIDGE = 1.06, 1.4
# How far, in pixels, similar patches are sought; in a signal, in samples.
_REACH, _SIGNAL_REACH = 20, 800
_GROUP_SIZE, _GROUPS_AT_ONCE = 90, 64


@torch.no_grad()
def denoise(
    image: Any,
    sigma: float | None = None,
    *,
    dictionary: Any = None,
    patch: int | None = None,
    grouped: bool = True,
    signal: bool = False,
    progress: bool | None = None,
) -> Any:
    """The image or 1-D signal without its noise, in the input's units, shape and type.

    The noise's spectrum is measured. Every patch is whitened and coded with OMP down to the noise
    level, and the overlaps are averaged. That estimate then finds similar patches, which are coded
    together. Flat regions and lone wild values stay as they are. Warns if it finds almost no noise.

    Args:
        image: (length,), (height, width), or (height, width, channels). Alpha is kept as it is.
        sigma: The standard deviation of white noise, in the input's units. By default the noise
            is measured, and need not be white.
        dictionary: Atoms, a layer, a model or its path, or a basis such as "dct". By default one
            is learned from the noisy input.
        patch: A patch's side (8), or its length in a signal (64).
        grouped: False stops after the first estimate, which is classic K-SVD denoising.
        signal: Read a 2-D array as (length, channels).
        progress: Whether to show a bar; by default only for input of several tiles.
    """
    picture = noise.noisy_part(image, signal)
    spectra = noise.measure_noise(picture, None if sigma is None else checks.within("sigma", sigma))
    atoms, shape = given_atoms(dictionary, picture, patch)
    if not len(spectra):
        return image.clone() if isinstance(image, Tensor) else picture.array.copy()
    white = spectra.shape[1] == 1
    gain, ridge = (_WHITE_GAIN, _WHITE_RIDGE) if white else (_COLOURED_GAIN, _COLOURED_RIDGE)
    coarse, fine = noise.split(spectra)
    size, level = math.prod(shape), math.sqrt(spectra.mean())
    if atoms is None:
        coder = OMP(max(1, size // 2), tolerance=_WHITE_GAIN * level * math.sqrt(size))
        atoms = learn_atoms(picture, shape, coder, n_iter=8)
    group_shape = picture.patch_shape(48 if picture.signal else 7)
    covariances = gain**2 * noise.patch_covariances(fine, shape)
    ridges = ridge * noise.patch_covariances(fine, group_shape)

    def restore(planes: Tensor, seen: Tensor | None) -> Tensor:
        if seen is not None:
            planes = torch.stack(list(map(_bridged, planes, seen, fine)))
        grid, power = Patches(planes.shape[1:], shape), noise.local_power(planes[0], spectra[0])
        planes = torch.stack(list(map(noise.wiener_filter, planes, coarse)))
        parts = zip(planes, covariances, strict=True)
        pilot = torch.stack([_code_patches(*part, power, grid, atoms) for part in parts])
        return _code_groups(planes, pilot, ridges, power, group_shape) if grouped else pilot

    margin = max(shape) + (_SIGNAL_REACH if picture.signal else _REACH)
    keep = None if picture.seen is None else ~picture.seen
    return picture.map_tiles(restore, margin, "denoising", progress, keep=keep)


def _bridged(plane: Tensor, seen: Tensor, spectrum: Tensor) -> Tensor:
    """Hidden parts filled smoothly and made as noisy as the rest, so that no edge is coded."""
    size = [n + k - 1 for n, k in zip(plane.shape, spectrum.shape, strict=True)]
    white = torch.randn(size, generator=torch.Generator().manual_seed(0))
    kernel = torch.fft.fftshift(torch.fft.ifft2(spectrum.sqrt()).real)
    grain = torch.conv2d(white[None], kernel[None, None])[0]
    return torch.where(seen, plane, smooth_fill(plane, seen.to(plane), plane.mean()) + grain)


def _code_patches(
    plane: Tensor, covariance: Tensor, power: Tensor, grid: Patches, atoms: Tensor
) -> Tensor:
    """OMP on whitened patches and atoms, in which the noise has the same level everywhere."""
    variances, directions = torch.linalg.eigh(covariance / covariance[0, 0])
    whitening = directions * variances.clamp_min(1e-4).rsqrt() @ directions.T
    whitened = atoms @ whitening
    norms = whitened.norm(dim=1, keepdim=True)
    coder = OMP(max(1, len(covariance) // 2), tolerance=math.sqrt(covariance.trace()))
    canvas = Canvas(grid)
    for corners in grid.batches(stride=1):
        patches, means = centred(grid.cut(plane, corners), None)
        levels = grid.cut(power, corners).mean(1, keepdim=True).sqrt()
        codes = coder(patches @ whitening / levels, whitened / norms).trimmed()
        canvas.add(codes.decode(atoms / norms).mul_(levels).add_(means), corners)
    return canvas.mean()


def _code_groups(
    noisy: Tensor, pilot: Tensor, covariances: Tensor, power: Tensor, patch: Shape
) -> Tensor:
    """A better estimate, by coding over one another the patches that are alike in the pilot.

    With P a group's centred pilot patches as rows, Y its noisy ones, and C the noise's covariance
    over a patch's n values times its local ``power``, the estimate is ``P (P'P + n C)^-1 P' Y``.
    The idea is that of the second step of Herbreteau and Kervrann's NL-Ridge.
    """
    grid = Patches(noisy.shape[1:], patch)
    canvases = [Canvas(grid) for _ in noisy]
    batches = grid.corners(stride=4 if patch[0] > 1 else 16).split(_GROUPS_AT_ONCE)
    results: dict[int, tuple[Tensor, list[tuple[Tensor, Tensor]]]] = {}

    def work(spans: threads.Spans, first: int) -> None:
        for number, _ in spans:
            members = _similar(pilot[0], grid, batches[first + number])
            local = power.take(members + grid.offsets.median()).mean(1)[:, None, None]
            planes = zip(noisy, pilot, covariances, strict=True)
            cuts = ((grid.cut(y, members), grid.cut(p, members), c) for y, p, c in planes)
            parts = [_ridge(y, p, local * c) for y, p, c in cuts]
            results[number] = members, parts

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
    width, reach = grid.shape[1], _REACH if grid.shape[0] > 1 else _SIGNAL_REACH
    room = [n - p + 1 for n, p in zip(grid.shape, grid.patch, strict=True)]
    down, across = (min(2 * reach, n) for n in room)
    rows, columns = references // width, references % width
    top = (rows - reach).clamp(0, room[0] - down)
    left = (columns - reach).clamp(0, room[1] - across)
    windows, out = top * width + left, plane.new_empty(len(references), down, across)
    flat, offsets = plane.contiguous().view(-1).numpy(), grid.offsets.numpy()
    distances(flat, width, references.numpy(), windows.numpy(), offsets, out.numpy())
    out[torch.arange(len(out)), rows - top, columns - left] = -1
    _, nearest = out.flatten(1).topk(min(_GROUP_SIZE, down * across), largest=False, sorted=False)
    return windows[:, None] + nearest // across * width + nearest % across


def _ridge(noisy: Tensor, pilot: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The groups' estimates, and weights inverse to the noise that is left in each."""
    size, n_values = noisy.shape[1:]
    pilot = pilot - pilot.mean(1, keepdim=True)
    gram = torch.baddbmm(covariance, pilot.mT, pilot, beta=n_values)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    # This keeps float32 from failing at frequencies that have next to no noise.
    diagonal += 1e-6 * diagonal.sum(1, keepdim=True)
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), pilot.mT, upper=False)
    mixing = (half.mT @ half).add_(1 / size)
    return mixing @ noisy, 1 / torch.linalg.vector_norm(mixing, dim=2).square()

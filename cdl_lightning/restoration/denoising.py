"""Removing noise, white or coloured."""

import math
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.linear import whitening_matrix
from cdl_lightning.coders import OMP
from cdl_lightning.restoration import coloured_noise, fourier, noise, similar_patches
from cdl_lightning.restoration.dictionary import DictionaryLike, learn_atoms, resolve_dictionary
from cdl_lightning.restoration.interpolation import smooth_fill
from cdl_lightning.restoration.patches import Canvas, PatchGrid, centre
from cdl_lightning.restoration.picture import Masked, Picture, PictureLike, Shape
from cdl_lightning.restoration.similar_patches import Grouping
from cdl_lightning.restoration.tiles import map_tiles


class _Settings(NamedTuple):
    """How strongly the two estimates smooth, and how much work each is worth."""

    gain: float
    """OMP stops when the residual is this times the noise's expected norm (Elad and Aharon)."""
    ridge: float
    """The factor on the noise's covariance in the penalty of a group of similar patches."""
    learning_passes: int
    coding_stride: int
    """How far apart the patches of the first estimate lie."""
    group_size: int
    group_stride: int


_USUAL_SETTINGS = _Settings(
    gain=1.15, ridge=0.8, learning_passes=8, coding_stride=1, group_size=90, group_stride=4
)
# An image's coloured noise is much the same in neighbouring patches, so averaging more of them
# gains little: four times this work mostly gains under 0.2 dB. A signal gets the usual settings.
_COLOURED_IMAGE_SETTINGS = _Settings(
    gain=1.06, ridge=1.4, learning_passes=1, coding_stride=2, group_size=45, group_stride=7
)
# Whitening treats no direction as having less than this share of the noise's variance.
_LEAST_RELATIVE_VARIANCE = 1e-4


@torch.no_grad()
def denoise(
    image: PictureLike,
    sigma: float | None = None,
    *,
    dictionary: DictionaryLike | None = None,
    patch: int | None = None,
    grouped: bool = True,
    signal: bool = False,
    volume: bool = False,
    progress: bool | None = None,
) -> ndarray | Tensor:
    """The image, 1-D signal or volume without its noise, in the input's units, shape and type.

    The noise's spectrum is measured. Every patch is whitened and coded with OMP down to the noise
    level, and the overlaps are averaged. That estimate then finds similar patches, which are coded
    together. Flat regions and lone wild values stay as they are. Warns if it finds almost no noise.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> clean = np.kron([[0.0, 100.0], [100.0, 0.0]], np.ones((16, 16)))
    >>> noisy = clean + np.random.default_rng(0).normal(0, 10, clean.shape)
    >>> restored = cdl.denoise(noisy, sigma=10, dictionary="dct")
    >>> bool(np.std(restored - clean) < 6)
    True

    Args:
        image: (length,), (height, width), or (height, width, channels). Alpha is kept as it is.
        sigma: The standard deviation of white noise, in the input's units. By default the noise
            is measured, and need not be white except in a volume.
        dictionary: Atoms, a layer, a model or its path, or a basis such as "dct". By default one
            is learned from the noisy input.
        patch: A patch's side (8, or 4 in a volume), or its length in a signal (64).
        grouped: False stops after the first estimate, which is classic K-SVD denoising.
        signal: Read a 2-D array as (length, channels).
        volume: Read the array as (depth, height, width), perhaps with 1 to 4 channels last, none
            of which is alpha. Patches are then cubes.
        progress: Whether to show a bar; by default only for input of several tiles.
    """
    picture = noise.noisy_part(image, signal, volume)
    if sigma is not None:
        sigma = checks.within("sigma", sigma)
    spectra = noise.measure_noise(picture, sigma)
    atoms, patch_shape = resolve_dictionary(dictionary, picture, patch)
    if len(spectra) == 0:  # No plane has any noise.
        if isinstance(image, Tensor):
            return image.clone()
        return picture.array.copy()

    settings = _settings_for(spectra, grouped)
    if atoms is None:
        atoms = _learn_from_noisy_patches(picture, patch_shape, spectra, settings.learning_passes)
    group_shape = similar_patches.patch_shape(picture)
    denoiser = _Denoiser(spectra, atoms, patch_shape, group_shape, grouped, settings)
    return map_tiles(
        picture,
        denoiser.denoise_tile,
        margin=max(patch_shape) + similar_patches.search_radius(picture.sides, picture.is_signal),
        title="denoising",
        progress=progress,
        unchanged=None if picture.mask is None else ~picture.mask,
    )


def _settings_for(spectra: Tensor, grouped: bool) -> _Settings:
    if not fourier.is_two_dimensional(spectra):
        return _USUAL_SETTINGS
    if grouped:
        return _COLOURED_IMAGE_SETTINGS
    # The first estimate is then the result, and not only a guide for the groups.
    return _USUAL_SETTINGS._replace(gain=_COLOURED_IMAGE_SETTINGS.gain)


def _learn_from_noisy_patches(
    picture: Picture, patch_shape: Shape, spectra: Tensor, n_passes: int
) -> Tensor:
    """Learn atoms from codes that stop at the noise's norm, as if the noise were white."""
    n_values = math.prod(patch_shape)
    sigma = math.sqrt(spectra.mean())
    tolerance = _USUAL_SETTINGS.gain * sigma * math.sqrt(n_values)
    coder = OMP(max(1, n_values // 2), tolerance=tolerance)
    return learn_atoms(picture, patch_shape, coder, n_passes)


class _Denoiser:
    """What all the tiles of one picture are denoised with.

    Args:
        spectra: The noise's power spectrum in each plane.
        atoms: The dictionary of the first estimate.
        patch_shape: The shape of its atoms.
        group_shape: The shape of the patches that the second estimate groups.
        grouped: False stops after the first estimate.
        settings: Those for this kind of noise.
    """

    def __init__(
        self,
        spectra: Tensor,
        atoms: Tensor,
        patch_shape: Shape,
        group_shape: Shape,
        grouped: bool,
        settings: _Settings,
    ) -> None:
        self.spectra = spectra
        self.atoms = atoms
        self.patch_shape = patch_shape
        self.coding_stride = settings.coding_stride
        self.grouping = Grouping(group_shape, settings.group_size, settings.group_stride)
        self.grouped = grouped
        self.coarse_spectra, self.fine_spectra = fourier.split_by_scale(spectra)

        patch_covariances = fourier.patch_covariances(self.fine_spectra, patch_shape)
        self.stopping_covariances = settings.gain**2 * patch_covariances
        group_covariances = fourier.patch_covariances(self.fine_spectra, group_shape)
        self.ridge_penalties = settings.ridge * group_covariances

    def denoise_tile(self, tile: Masked) -> Tensor:
        """Filter out the coarse noise, code every patch, and then code similar patches together."""
        planes = tile.values
        if tile.mask is not None:
            planes = torch.stack(list(map(_fill_with_noise, planes, tile.mask, self.fine_spectra)))
        local_power = coloured_noise.local_power(planes[0], self.spectra[0])
        planes = torch.stack(list(map(fourier.wiener_filter, planes, self.coarse_spectra)))

        pilot_planes = [
            self._code_patches(plane, covariance, local_power)
            for plane, covariance in zip(planes, self.stopping_covariances, strict=True)
        ]
        pilot = torch.stack(pilot_planes)
        if not self.grouped:
            return pilot
        return similar_patches.code_groups(
            planes, pilot, self.ridge_penalties, local_power, self.grouping
        )

    def _code_patches(self, plane: Tensor, covariance: Tensor, local_power: Tensor) -> Tensor:
        """The first estimate of a plane: the mean of its overlapping patches' sparse codes.

        OMP stops at the norm that noise of this ``covariance`` has, which includes the gain.
        Patches and atoms are whitened, and each patch is divided by its local noise level, so that
        one tolerance suits every direction and every patch. The codes are decoded with the atoms
        as they were before whitening.
        """
        whitening = _noise_whitening(covariance)
        whitened_atoms = self.atoms @ whitening
        norms = whitened_atoms.norm(dim=1, keepdim=True)
        coding_atoms = whitened_atoms / norms
        decoding_atoms = self.atoms / norms
        n_values = len(covariance)
        coder = OMP(max(1, n_values // 2), tolerance=math.sqrt(covariance.trace()))

        grid = PatchGrid(plane.shape, self.patch_shape)
        canvas = Canvas(grid)
        for corners in grid.corner_batches(self.coding_stride):
            patches, means = centre(grid.cut(plane, corners))
            noise_levels = grid.cut(local_power, corners).mean(1, keepdim=True).sqrt()
            codes = coder(patches @ whitening / noise_levels, coding_atoms).trimmed()
            canvas.add(codes.decode(decoding_atoms).mul_(noise_levels).add_(means), corners)
        return canvas.mean()


def _noise_whitening(covariance: Tensor) -> Tensor:
    """``(C / σ²)^(-1/2)``, which turns stationary noise into white noise of the same variance."""
    return whitening_matrix(covariance / covariance[0, 0], floor=_LEAST_RELATIVE_VARIANCE)


def _fill_with_noise(plane: Tensor, mask: Tensor, spectrum: Tensor) -> Tensor:
    """Fill the hidden parts smoothly and add noise of this spectrum, so that no edge is coded."""
    # The convolution takes the kernel's size, less one, off each side's length.
    padded_height = plane.shape[-2] + spectrum.shape[0] - 1
    padded_width = plane.shape[-1] + spectrum.shape[1] - 1
    n_slices = math.prod(plane.shape[:-2])
    generator = torch.Generator().manual_seed(0)
    white_noise = torch.randn(n_slices, 1, padded_height, padded_width, generator=generator)
    colouring_kernel = torch.fft.fftshift(torch.fft.ifft2(spectrum.sqrt()).real)
    matching_noise = torch.conv2d(white_noise, colouring_kernel[None, None]).view_as(plane)

    smooth = smooth_fill(plane, mask.to(plane), fallback=plane.mean())
    return torch.where(mask, plane, smooth + matching_noise)

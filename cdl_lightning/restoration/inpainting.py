"""Filling in missing pixels or samples."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from cdl_lightning.coders import OMP
from cdl_lightning.restoration.dictionary import DictionaryLike, learn_atoms, resolve_dictionary
from cdl_lightning.restoration.interpolation import smooth_fill
from cdl_lightning.restoration.patches import Canvas, PatchGrid, centre
from cdl_lightning.restoration.picture import Masked, Picture, PictureLike, Shape
from cdl_lightning.restoration.tiles import map_tiles

# The observed share and each plane's mean are measured on this many patches.
_SAMPLE_PATCHES = 3000
# Observed values for each coefficient: with fewer, a code fits them and misses the hidden ones.
_OBSERVED_PER_COEFFICIENT = 6
# The sparsity is chosen as if at most this share of a patch were observed.
_MOST_OBSERVED_SHARE = 0.6
# OMP stops at this root mean square error, as a share of the picture's range.
_RMS_TOLERANCE = 0.002
_LEARNING_PASSES = 5
# A tile has this many patches' sides of context around it.
_MARGIN_IN_PATCHES = 4

# A patch's estimate has the weight 1 / √(1 + d / this), where d is its mean squared distance from
# the smooth fill. With few observed values a code can run wild, and is then far from that fill.
_STRAY_SCALE = 1e-4
# The smooth fill's weight beside the patches' estimates. It gets the extra weight at pixels with
# no observed one within two steps, to which a code only extrapolates.
_SMOOTH_FILL_WEIGHT = 1e-3
_SMOOTH_FILL_EXTRA_WEIGHT = 10


@torch.no_grad()
def inpaint(
    image: PictureLike,
    mask: PictureLike | None = None,
    *,
    dictionary: DictionaryLike | None = None,
    patch: int | None = None,
    signal: bool = False,
    volume: bool = False,
    progress: bool | None = None,
) -> ndarray | Tensor:
    """The image, 1-D signal or volume with its hidden values filled in, and the rest unchanged.

    Each patch is coded on its known values, and the code gives the rest. The inside of a hole
    wider than a patch is filled smoothly from its rim.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> image = np.add.outer(np.arange(32.0), np.arange(32.0))
    >>> known = np.random.default_rng(0).random(image.shape) > 0.3
    >>> filled = cdl.inpaint(np.where(known, image, np.nan), known, dictionary="dct")
    >>> bool(np.abs(filled - image).mean() < 0.5)
    True

    Args:
        image: As for ``denoise``. Hidden values may be anything, NaN too.
        mask: True, or over half of its largest value, where a value is known; of the input's
            shape, with or without channels. An ``np.ma`` image needs none: its masked values
            are hidden.
        dictionary, patch, signal, volume, progress: As for ``denoise``.
    """
    if mask is None and isinstance(image, np.ma.MaskedArray):
        mask = ~np.ma.getmaskarray(image)
    if mask is None:
        raise ValueError("inpaint needs a mask that is True where values are known")
    picture = Picture(image, signal, mask, volume)
    # Wild values are hidden from the codes, but are returned as they are.
    user_mask = picture.mask
    picture.hide_wild_values()

    atoms, patch_shape = resolve_dictionary(dictionary, picture, patch)
    patches, patch_mask = picture.sample_planes(patch_shape, _SAMPLE_PATCHES)
    assert patch_mask is not None
    coder = _choose_coder(math.prod(patch_shape), observed_share=float(patch_mask.float().mean()))
    if atoms is None:
        atoms = learn_atoms(picture, patch_shape, coder, _LEARNING_PASSES)

    n_observed = patch_mask.sum((1, 2)).clamp_min(1)
    plane_means = torch.where(patch_mask, patches, 0).sum((1, 2)) / n_observed
    return map_tiles(
        picture,
        _Inpainter(coder, atoms, patch_shape, plane_means).fill_tile,
        margin=_MARGIN_IN_PATCHES * max(patch_shape),
        title="inpainting",
        progress=progress,
        unchanged=user_mask,
        clip=True,
    )


def _choose_coder(n_values: int, observed_share: float) -> OMP:
    """OMP with as many coefficients as the observed values of a typical patch can determine."""
    n_observed = n_values * min(observed_share, _MOST_OBSERVED_SHARE)
    sparsity = max(1, round(n_observed / _OBSERVED_PER_COEFFICIENT))
    return OMP(sparsity, tolerance=_RMS_TOLERANCE * math.sqrt(n_values))


@dataclass(frozen=True)
class _Inpainter:
    """What all the tiles of one picture are filled with."""

    coder: OMP
    atoms: Tensor
    patch_shape: Shape
    plane_means: Tensor
    """The mean observed value of each plane, which fills a tile that is wholly hidden."""

    def fill_tile(self, planes: Masked) -> Tensor:
        """A tile's planes with their hidden values filled in, each plane on its own."""
        assert planes.mask is not None
        filled_planes = [
            self._fill_plane(plane, mask, mean)
            for plane, mask, mean in zip(planes.values, planes.mask, self.plane_means, strict=True)
        ]
        return torch.stack(filled_planes)

    def _fill_plane(self, plane: Tensor, mask: Tensor, plane_mean: Tensor) -> Tensor:
        """The weighted mean of the overlapping patches' estimates, and of a smooth fill."""
        smooth = smooth_fill(plane, mask.to(plane), fallback=plane_mean)
        grid = PatchGrid(plane.shape, self.patch_shape)
        canvas = Canvas(grid)
        for batch in grid.corner_batches(stride=1):
            batch_mask = grid.cut(mask, batch)
            is_fillable = self._is_fillable(batch_mask)
            corners = batch[is_fillable]
            patch_mask = batch_mask[is_fillable]

            patches, means = centre(grid.cut(plane, corners), patch_mask)
            codes = self.coder(patches, self.atoms, patch_mask)
            estimates = codes.decode(self.atoms).add_(means)

            distances = (estimates - grid.cut(smooth, corners)).square().mean(1)
            canvas.add(estimates, corners, weights=(1 + distances / _STRAY_SCALE).rsqrt())

        max_pool = F.max_pool3d if plane.ndim == 3 else F.max_pool2d
        near_observed = max_pool(mask[None].to(plane), kernel_size=5, stride=1, padding=2)[0]
        smooth_weight = _SMOOTH_FILL_WEIGHT + _SMOOTH_FILL_EXTRA_WEIGHT * (1 - near_observed)
        return canvas.mean(prior=smooth, prior_weight=smooth_weight)

    def _is_fillable(self, patch_mask: Tensor) -> Tensor:
        """True for patches with a hidden value, and two observed values for each coefficient."""
        assert self.coder.sparsity is not None
        n_observed = patch_mask.sum(1)
        has_hidden_value = n_observed < patch_mask.shape[1]
        return has_hidden_value & (n_observed >= 2 * self.coder.sparsity)

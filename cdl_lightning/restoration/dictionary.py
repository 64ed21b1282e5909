"""An input's patches, and the dictionary that codes them."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows, unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.data.preprocessing.steps import Compress, Standardise, Step, UnitLength
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary import bases
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.minibatch import Refinement, mini_batch_size
from cdl_lightning.dictionary.passes import refine
from cdl_lightning.kernels.patches import accumulate
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.restoration.picture import Picture, Shape

_TRAINING_PATCHES = 40_000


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


def centred(patches: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Patches less the mean of their known values, zero where hidden; and those means."""
    if mask is None:
        means = patches.mean(-1, keepdim=True)
        return patches - means, means
    n_known = mask.sum(-1, keepdim=True).clamp_min(1)
    means = torch.where(mask, patches, 0).sum(-1, keepdim=True) / n_known
    return torch.where(mask, patches - means, 0), means


def given_atoms(dictionary: Any, picture: Picture, side: int | None) -> tuple[Tensor | None, Shape]:
    """The atoms that ``dictionary`` stands for (None: to be learned), and their patch's shape."""
    patch = picture.patch_shape(side)
    if dictionary is None:
        return None, patch
    if isinstance(dictionary, str) and set(dictionary.lower().split("+")) <= set(bases.NAMES):
        patches = centred(*picture.sample(patch, _TRAINING_PATCHES))[0].flatten(0, 1)
        return bases.by_name(dictionary, patch[1] if patch[0] == 1 else patch, patches), patch
    if isinstance(dictionary, str | os.PathLike):
        if not os.path.exists(dictionary):
            raise ValueError(f"{dictionary} is neither a model file nor a basis in {bases.NAMES}")
        dictionary = storage.load(dictionary)
    dictionary = getattr(dictionary, "model_", dictionary)
    steps = dictionary.preprocessor.steps if isinstance(dictionary, Model) else ()
    if not all(map(_keeps_patches, steps)):
        raise ValueError("the model's atoms are not patches: train it with --task reconstruct")
    layer = DictionaryLayer.from_atoms(getattr(dictionary, "atoms", dictionary))
    atoms = layer.atoms.detach().cpu().float()
    size = atoms.shape[1]
    patch = (1, size) if picture.signal else (math.isqrt(size), math.isqrt(size))
    if math.prod(patch) != size:
        raise ValueError(f"atoms of {size} values are not square grey patches")
    if any(p > n for p, n in zip(patch, picture.values.shape, strict=False)):
        raise ValueError(f"the input is smaller than the atoms' patches of {patch[0]}x{patch[1]}")
    return atoms, patch


def _keeps_patches(step: Step) -> bool:
    if isinstance(step, Standardise):
        return step.spread is None or len(step.spread.unique()) == 1
    return isinstance(step, Compress | UnitLength)


def learn_atoms(picture: Picture, patch: Shape, coder: Coder, n_iter: int) -> Tensor:
    """K-SVD on the input's own mean-free patches, from an overcomplete DCT.

    Where there are too few patches to learn from, the DCT stays as it is.
    """
    sides = [side for side in patch if side > 1] or [1]
    atoms = bases.dct(sides, math.prod(sides) * 4)
    patches, mask = picture.sample(patch, _TRAINING_PATCHES)
    rows = centred(patches, mask)[0]
    if mask is not None:
        rows = rows.masked_fill(~mask, torch.nan)[mask.float().mean(2) > 0.1]
    rows = rows.flatten(0, -2)
    if len(rows) < 8 * len(atoms):
        return atoms
    examples = Rows(rows.numpy()).cached()
    settings = Refinement(n_iter, batch_size=2 * mini_batch_size(len(atoms)), moves=False)
    everything = [(torch.arange(len(atoms) - 1), examples)]
    *_, (learned, _) = refine(atoms[1:], coder, everything, settings)
    return torch.cat([atoms[:1], unit_rows(learned)])

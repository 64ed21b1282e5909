"""The atoms that patches are coded on: learned from the input, fixed, or saved."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.data.preprocessing.steps import Compress, Standardise, Step, UnitLength
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary import bases
from cdl_lightning.dictionary.ksvd import Refinement, mini_batch_size, refine
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.restoration.patches import Shape
from cdl_lightning.restoration.picture import Picture

_TRAINING_PATCHES = 40_000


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
            raise ValueError(
                f"{dictionary} is neither a model file nor a basis ({', '.join(bases.NAMES)})"
            )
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
        raise ValueError(
            f"the input is smaller than the dictionary's patches of {patch[0]}x{patch[1]}"
        )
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
    settings = Refinement(n_iter, batch_size=2 * mini_batch_size(len(atoms)), refill=False)
    everything = [(torch.arange(len(atoms) - 1), examples)]
    *_, (learned, _) = refine(atoms[1:], coder, everything, settings)
    return torch.cat([atoms[:1], unit_rows(learned)])

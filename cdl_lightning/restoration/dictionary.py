"""The dictionary that codes a picture's patches: the user's own, or one learned from them."""

import math
import os
from typing import NamedTuple, Protocol, TypeGuard

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.files import is_path
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.data.preprocessing.steps import Compress, Standardise, Step, UnitLength
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary import bases
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.minibatch import Refinement, mini_batch_size
from cdl_lightning.dictionary.passes import refine
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.restoration.patches import centre
from cdl_lightning.restoration.picture import Picture, Shape, count_corners

_MOST_TRAINING_PATCHES = 40_000
# A learned dictionary has about this many atoms for each value of a patch: 256 for 8 x 8.
_OVERCOMPLETENESS = 4
# With fewer training patches for each atom than this, nothing is learned.
_FEWEST_PATCHES_PER_ATOM = 8
# A patch is learned from only if more than this share of it is observed.
_LEAST_OBSERVED_SHARE = 0.1


class _FittedEstimator(Protocol):
    model_: Model


class _AtomHolder(Protocol):
    """A layer, a model, or anything else that has atoms."""

    @property
    def atoms(self) -> Tensor: ...


# What a user may pass as ``dictionary``. Text names a basis or a model's file.
DictionaryLike = str | os.PathLike[str] | ArrayLike | Tensor | _AtomHolder | _FittedEstimator


class PatchDictionary(NamedTuple):
    atoms: Tensor | None
    """(atoms, values of a patch), or None if they are still to be learned."""
    patch_shape: Shape


def resolve_dictionary(
    dictionary: DictionaryLike | None, picture: Picture, patch_side: int | None
) -> PatchDictionary:
    """The atoms that the user's ``dictionary`` stands for, and the shape of their patches.

    A basis is built for ``patch_side``. Ready-made atoms bring their own size.
    """
    patch_shape = picture.patch_shape(patch_side)
    if dictionary is None:
        return PatchDictionary(None, patch_shape)
    if isinstance(dictionary, str) and _is_basis_name(dictionary):
        return PatchDictionary(_build_basis(dictionary, picture, patch_shape), patch_shape)

    atoms = _unit_atoms(dictionary, picture)
    return PatchDictionary(atoms, _patch_shape_of_atoms(atoms, picture))


def _is_basis_name(name: str) -> bool:
    return all(part in bases.NAMES for part in name.lower().split("+"))


def _build_basis(name: str, picture: Picture, patch_shape: Shape) -> Tensor:
    """The basis of this name. That of "pca" is fitted to the picture's centred patches."""
    sample = picture.sample_planes(patch_shape, _MOST_TRAINING_PATCHES)
    patches = centre(sample.values, sample.mask).patches.flatten(0, 1)
    size = patch_shape[1:] if patch_shape[0] == 1 else patch_shape
    return bases.by_name(name, size, patches)


def _unit_atoms(source: DictionaryLike, picture: Picture) -> Tensor:
    """The atoms of a model's file, an estimator, a model, a layer or an array, in float32."""
    if is_path(source):
        if not os.path.exists(source):
            raise ValueError(f"{source} is neither a model file nor a basis in {bases.NAMES}")
        source = storage.load(source)
    if _is_fitted_estimator(source):
        source = source.model_
    if isinstance(source, Model):
        _check_model(source, picture)

    atoms = source.atoms if _holds_atoms(source) else source
    unit_atoms = DictionaryLayer.from_atoms(atoms).atoms.detach().cpu()
    refuse_complex("a dictionary for restoration", unit_atoms)
    return unit_atoms.float()


def _check_model(model: Model, picture: Picture) -> None:
    """Refuse a model whose atoms are not patches, or are squares that would pass for cubes."""
    if not all(map(_keeps_patches, model.preprocessor.steps)):
        raise ValueError("the model's atoms are not patches: train it with --task reconstruct")

    # Samples that were given as flat rows may have been cubes.
    shape = model.schema.shape
    is_other_shape = len(shape) > 1 and shape != (shape[0],) * 3
    if picture.is_volume and is_other_shape:
        raise ValueError(f"the model's atoms have shape {shape}, but a volume needs cubes")


def _is_fitted_estimator(source: object) -> TypeGuard[_FittedEstimator]:
    """The estimators' classes are in a higher layer, which this one may not import."""
    return hasattr(source, "model_")


def _holds_atoms(source: object) -> TypeGuard[_AtomHolder]:
    return hasattr(source, "atoms")


def _keeps_patches(step: Step) -> bool:
    """Whether atoms that were learned after this preprocessing step are still patches."""
    if isinstance(step, Standardise):
        return step.spread is None or len(step.spread.unique()) == 1
    return isinstance(step, Compress | UnitLength)


def _patch_shape_of_atoms(atoms: Tensor, picture: Picture) -> Shape:
    """The atoms' shape as patches: a stretch of a signal, a square of an image, or a cube."""
    n_values = atoms.shape[1]
    n_sides = len(picture.sides)
    side = round(n_values ** (1 / n_sides))
    shape = (1, n_values) if picture.is_signal else (side,) * n_sides

    if math.prod(shape) != n_values:
        form = "cubic" if picture.is_volume else "square"
        raise ValueError(f"atoms of {n_values} values are not {form} grey patches")
    if min(count_corners(picture.sides, shape)) < 1:
        size = "x".join(map(str, shape))
        raise ValueError(f"the input is smaller than the atoms' patches of {size}")
    return shape


def learn_atoms(picture: Picture, patch_shape: Shape, coder: Coder, n_iter: int) -> Tensor:
    """Run ``n_iter`` passes of K-SVD on the picture's centred patches, from an overcomplete DCT.

    The DCT's first atom is constant, and is not learned. If there are too few patches to learn
    from, the DCT is returned as it is.
    """
    dct = _overcomplete_dct(patch_shape)
    patches = _training_patches(picture, patch_shape)
    if len(patches) < _FEWEST_PATCHES_PER_ATOM * len(dct):
        return dct

    constant_atom = dct[:1]
    atoms = dct[1:]
    one_group = [(torch.arange(len(atoms)), Rows(patches.numpy()).cached())]
    settings = Refinement(n_iter, batch_size=2 * mini_batch_size(len(dct)), moves=False)
    *_, last_pass = refine(atoms, coder, one_group, settings)
    learned_atoms, _ = last_pass
    return torch.cat([constant_atom, unit_rows(learned_atoms)])


def _overcomplete_dct(patch_shape: Shape) -> Tensor:
    """The DCT that is as nearly ``_OVERCOMPLETENESS`` times overcomplete as its sides allow."""
    sides = [side for side in patch_shape if side > 1]
    if not sides:  # The picture is a single pixel.
        sides = [1]

    # Each side gets a whole number of atoms, so not every total is possible. The rounding is
    # repeated until it changes nothing, which with one or two sides is so at once.
    n_atoms = 0
    n_possible = _OVERCOMPLETENESS * math.prod(sides)
    while n_atoms != n_possible:
        n_atoms = n_possible
        oversampling = (n_atoms / math.prod(sides)) ** (1 / len(sides))
        n_possible = math.prod(round(side * oversampling) for side in sides)
    return bases.dct(sides, n_atoms)


def _training_patches(picture: Picture, patch_shape: Shape) -> Tensor:
    """Random centred patches of all planes, as rows, with NaN where a value is hidden."""
    sample = picture.sample_planes(patch_shape, _MOST_TRAINING_PATCHES)
    patches = centre(sample.values, sample.mask).patches
    if sample.mask is None:
        return patches.flatten(0, 1)
    is_usable = sample.mask.float().mean(2) > _LEAST_OBSERVED_SHARE
    return patches.masked_fill(~sample.mask, torch.nan)[is_usable]

"""Atoms as arrays to look at, for TensorBoard and for the report."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.tensors import as_tensor, nearest
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.preprocessing.steps import AppendConstant, Whiten
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.model import Model

# An atom that has no pixels is pictured by the mean of this many rows.
_CLOSEST_ROWS = 3
# An atom is divided by its entry for the appended constant, or by this if that entry is smaller.
_MIN_CONSTANT_ENTRY = 0.3


def atoms_to_show(model: Model, most: int) -> ndarray:
    """The indices of at most ``most`` atoms, in order of group and equally many from each."""
    if model.dictionary is not None:
        refuse_complex("a figure of atoms", model.dictionary.weight)
    atom_groups = None if model.head is None else model.head.atom_groups()
    if atom_groups is None:
        return np.arange(min(most, len(model.codebook.weight)))
    groups = atoms_by_group(atom_groups)[:most]
    atoms_per_group = most // len(groups)
    return torch.cat([atom_indices[:atoms_per_group] for atom_indices in groups]).numpy()


def atom_profiles(model: Model, atom_indices: ndarray, raw: UserInput = None) -> ndarray:
    """Some atoms as rows over the input's columns, as far as the preprocessing allows.

    Args:
        model: The trained model.
        atom_indices: The atoms to show.
        raw: Raw rows, for atoms of edge directions or of an encoder's output. Such an atom has no
            pixels, and is shown as the mean of the rows closest to it, or without any, as it is.
    """
    atoms = model.atoms[atom_indices]
    if model.preprocessor.keeps_columns:
        return _without_whitening_and_constant(atoms, model.preprocessor).numpy()
    if raw is None:
        return atoms.numpy()

    images = as_tensor(raw, torch.float64).flatten(1)
    preprocessed, _ = model.preprocessor(images)
    closest = nearest(atoms, preprocessed, min(_CLOSEST_ROWS, len(images)), signed=False).indices
    return images[closest].nanmean(1).nan_to_num().numpy()


def _without_whitening_and_constant(atoms: Tensor, preprocessor: Preprocessor) -> Tensor:
    """The atoms with any whitening undone, and without the column of any appended constant.

    That constant fixes an atom's scale and sign, so such an atom comes back as a typical row.
    """
    n_columns = len(preprocessor.sources)
    profiles = atoms[:, :n_columns]
    whitening = preprocessor.find(Whiten)
    if whitening is not None:
        profiles = whitening.invert(profiles)
    constant = preprocessor.find(AppendConstant)
    if constant is None:
        return profiles

    # Scaled so that its constant equals that of the rows, an atom reads as a typical row.
    constant_of_rows = constant.size * math.sqrt(n_columns)
    last_entries = atoms[:, -1:]
    constant_of_atoms = last_entries.abs().clamp_min(_MIN_CONSTANT_ENTRY).copysign(last_entries)
    return profiles * constant_of_rows / constant_of_atoms


def atom_mosaic(
    model: Model, atom_indices: ndarray, raw: UserInput = None, across: int | None = None
) -> ndarray | None:
    """The ``mosaic`` of the ``atom_profiles``, whose arguments it takes; None if not of images."""
    has_pixels = model.preprocessor.keeps_columns or raw is not None
    if model.schema.image_shape is None or not has_pixels:
        return None
    return mosaic(atom_profiles(model, atom_indices, raw), model.schema, across)


def mosaic(rows: ndarray, schema: Schema, across: int | None = None) -> ndarray:
    """Images in a grid with white lines between them, as (height, width, 3) values in [0, 1].

    Args:
        rows: One flattened image in each row. Each is stretched to the full range by itself.
        schema: It gives the images' shape.
        across: The number of images in a row of the grid; by default the grid is about square.
    """
    tiles = _rgb_images(rows, schema)
    darkest = tiles.min((1, 2, 3), keepdims=True)
    brightest = tiles.max((1, 2, 3), keepdims=True)
    tiles = (tiles - darkest) / np.maximum(brightest - darkest, 1e-12)

    # White tiles fill up the last row, and each tile gets a white line below it and to its right.
    across = across or math.ceil(math.sqrt(len(tiles)))
    n_blank_tiles = -len(tiles) % across
    tiles = np.pad(tiles, ((0, n_blank_tiles), (0, 1), (0, 1), (0, 0)), constant_values=1)
    n_tiles, height, width, _ = tiles.shape
    down = n_tiles // across
    grid = tiles.reshape(down, across, height, width, 3).swapaxes(1, 2)
    return grid.reshape(down * height, across * width, 3)[:-1, :-1]


def _rgb_images(rows: ndarray, schema: Schema) -> ndarray:
    """(images, height, width, 3): the first three channels, or if there are fewer, grey."""
    assert schema.image_shape is not None
    images = rows.reshape(len(rows), *schema.image_shape[:2], -1)
    if schema.column_major:
        images = images.swapaxes(1, 2)
    if images.shape[3] >= 3:
        return images[..., :3]
    return images[..., :1].repeat(3, axis=3)

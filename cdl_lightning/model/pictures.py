"""Atoms as arrays to look at, for TensorBoard and for the report."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base.tensors import as_tensor, nearest
from cdl_lightning.data.preprocessing.steps import AppendConstant, Whiten
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.model.model import Model


def some_atoms(model: Model, most: int) -> ndarray:
    """The numbers of at most ``most`` atoms, in order of group and equally many from each."""
    atom_groups = None if model.head is None else model.head.atom_groups()
    if atom_groups is None:
        return np.arange(min(most, len(model.codebook.weight)))
    groups = atoms_by_group(atom_groups)[:most]
    return torch.cat([own[: most // len(groups)] for own in groups]).numpy()


def atom_profiles(model: Model, chosen: ndarray, raw: Any = None) -> ndarray:
    """The chosen atoms over the input's columns, with whitening undone.

    An atom of edge directions, or of an encoder's output, has no pixels. Given ``raw`` rows, it
    is shown as the mean of the three that are closest to it.
    """
    prep, atoms = model.preprocessor, model.atoms[chosen]
    if not prep.keeps_columns and raw is not None:
        images = as_tensor(raw, torch.float64).flatten(1)
        closest = nearest(atoms, prep(images)[0], min(3, len(images)), signed=False)[1]
        return images[closest].nanmean(1).nan_to_num().numpy()
    if not prep.keeps_columns:
        return atoms.numpy()
    whitening, constant = prep.find(Whiten), prep.find(AppendConstant)
    profiles, last = atoms[:, : len(prep.sources)], atoms[:, -1:]
    profiles = whitening.invert(profiles) if whitening else profiles
    if not constant:
        return profiles.numpy()
    # Scaled so that its constant is the rows' own, an atom reads as a typical row.
    size = constant.size * math.sqrt(len(prep.sources))
    return (profiles * size / last.abs().clamp_min(0.3).copysign(last)).numpy()


def atom_mosaic(
    model: Model, chosen: ndarray, raw: Any = None, across: int | None = None
) -> ndarray | None:
    """The chosen atoms as one RGB picture in [0, 1]; None if they are not images."""
    profiles, shape = atom_profiles(model, chosen, raw), model.schema.image_shape
    if shape is None or (not model.preprocessor.keeps_columns and raw is None):
        return None
    return mosaic(profiles, model.schema, across)


def mosaic(rows: ndarray, schema: Schema, across: int | None = None) -> ndarray:
    """Flat images side by side, each stretched to [0, 1]."""
    assert schema.image_shape is not None
    tiles = rows.reshape(len(rows), *schema.image_shape[:2], -1)
    tiles = tiles.swapaxes(1, 2) if schema.column_major else tiles
    tiles = tiles[..., :3] if tiles.shape[3] >= 3 else tiles[..., :1].repeat(3, axis=3)
    low, high = tiles.min((1, 2, 3), keepdims=True), tiles.max((1, 2, 3), keepdims=True)
    tiles = (tiles - low) / np.maximum(high - low, 1e-12)
    across = across or math.ceil(math.sqrt(len(tiles)))
    tiles = np.pad(tiles, ((0, -len(tiles) % across), (0, 1), (0, 1), (0, 0)), constant_values=1)
    grid = tiles.reshape(-1, across, *tiles.shape[1:]).swapaxes(1, 2)
    return grid.reshape(grid.shape[0] * grid.shape[1], -1, 3)[:-1, :-1]

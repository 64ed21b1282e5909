"""Starting a dictionary from rows of the data, without copying any one of them."""

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows, nearest, unit_rows
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import share_atoms


def data_start(atoms: Tensor, rows: Rows, rng: np.random.Generator) -> Tensor:
    """``atoms``, replaced as far as they go by different rows, blended with their nearest.

    The classes give equally many, as they will own equally many.
    """
    rows = rows.distinct()
    targets = rows.targets
    sizes = np.bincount(targets[targets >= 0])
    if 0 < len(sizes) <= len(atoms) <= sizes.sum():
        quotas = np.append(share_atoms(len(atoms), sizes), 0)
        chosen = np.flatnonzero(place_in_class(targets, rng, rows.weights)[0] < quotas[targets])
    else:
        chosen = rng.choice(len(rows), min(len(rows), len(atoms)), replace=False)
    start = unit_rows(rows[chosen].load(atoms)[0])
    others = rows.sample(rng, 2000).index
    start = blend_copies(start, rows.at(np.union1d(rows.index[chosen], others)))
    start = torch.cat([start, atoms[len(start) :]])
    return torch.where(start.any(1, keepdim=True), start, atoms)


# An atom is a copy of its nearest row if it is this much closer to it than to its third nearest.
_CLOSER = 0.25


def blend_copies(atoms: Tensor, rows: Rows) -> Tensor:
    """Each atom that is one of ``rows`` becomes half that row, and half the next two."""
    rows = rows.distinct()
    if len(rows) < 3:
        return atoms
    best, index = atoms.new_empty(len(atoms), 0), torch.empty(len(atoms), 0, dtype=torch.long)
    for start in range(0, len(rows), step := chunk_rows(atoms.shape[1], least=256)):
        chunk = unit_rows(rows[start : start + step].load(atoms)[0])
        cosines, numbers = nearest(atoms, chunk, min(3, len(chunk)), signed=False)
        best, which = torch.cat([best, cosines], 1).topk(3)
        index = torch.cat([index, start + numbers.cpu()], 1).gather(1, which.cpu())
    three = unit_rows(rows[index.flatten().numpy()].load(atoms)[0]).unflatten(0, (-1, 3))
    three *= (three @ atoms[:, :, None]).sign()
    distances = (three - atoms[:, None]).norm(dim=2).sort()
    nearest_row = three[torch.arange(len(atoms)), distances.indices[:, 0]]
    is_copy = distances.values[:, :1] < _CLOSER * distances.values[:, 2:]
    return torch.where(is_copy, unit_rows(nearest_row + three.sum(1)), atoms)

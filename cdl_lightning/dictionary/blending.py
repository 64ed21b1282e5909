"""Keeping any one training row from being read back out of a model."""

from __future__ import annotations

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.rows import Rows

# An atom is a copy of its nearest row if it is this much closer to it than to its third nearest.
_CLOSER = 0.25


def blend_copies(atoms: Tensor, rows: Rows) -> Tensor:
    """Each atom that is one of ``rows`` becomes half that row, and half the next two."""
    rows = rows.distinct()
    if len(rows) < 3:
        return atoms
    best, index = atoms.new_empty(len(atoms), 0), torch.empty(len(atoms), 0, dtype=torch.long)
    for start in range(0, len(rows), step := max(256, 2**22 // max(atoms.shape))):
        cosines = (atoms @ unit_rows(rows[start : start + step].load(atoms)[0]).T).abs_()
        nearest = cosines.topk(min(3, cosines.shape[1]))
        best, which = torch.cat([best, nearest.values], 1).topk(3)
        index = torch.cat([index, start + nearest.indices.cpu()], 1).gather(1, which.cpu())
    three = unit_rows(rows[index.flatten().numpy()].load(atoms)[0]).unflatten(0, (-1, 3))
    three *= (three @ atoms[:, :, None]).sign()
    distances = (three - atoms[:, None]).norm(dim=2).sort()
    nearest_row = three[torch.arange(len(atoms)), distances.indices[:, 0]]
    is_copy = distances.values[:, :1] < _CLOSER * distances.values[:, 2:]
    return torch.where(is_copy, unit_rows(nearest_row + three.sum(1)), atoms)

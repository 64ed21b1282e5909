"""Bringing back the atoms that no row uses."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from cdl_lightning.base.tensors import nearest, unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.rows import Rows
from cdl_lightning.training.state import FitState

_ROWS, _ROUNDS = 3, 40
# The tangent of the angle by which an atom is turned, which grows while it stays unused.
_FIRST_TURN, _GROWTH, _MOST_TURN = 0.1, 1.6, 10


def revive_unused_atoms(state: FitState) -> None:
    """Goes last: afterwards some training row uses each atom, if the rows can fill them all."""
    atoms = revive(state.atoms(), state.layer.coder, state.split.train, state.stream("revival"))
    state.layer.set_atoms(state.ranks.first(atoms))


def revive(atoms: Tensor, coder: Coder, rows: Rows, rng: np.random.Generator) -> Tensor:
    """Turn each unused atom toward what a few rows lack, and no further than until one takes it.

    A new atom that matched whole rows would draw them away from the atoms that were learned.
    """
    sample = (rows := rows.distinct()).sample(rng)
    (x, mask), turns = sample.load(atoms), atoms.new_full((len(atoms), 1), _FIRST_TURN)
    elsewhere: Tensor | int = 0
    if len(sample) < len(rows) and not code_with(coder, x, atoms, mask).usage().all():
        loaded = (chunk.load(atoms) for chunk in rows[~np.isin(rows.index, sample.index)].chunks())
        elsewhere = sum(code_with(coder, part, atoms, seen).usage() for part, seen in loaded)
    for _ in range(_ROUNDS):
        codes = code_with(coder, x, atoms, mask)
        if not len(unused := (codes.usage() + elsewhere == 0).nonzero()[:, 0]):
            break
        left = (x - codes.decode(atoms)) * (1 if mask is None else mask)
        left = left[left.norm(dim=1) > 1e-4 * x.norm(dim=1)]
        if len(left) < _ROWS or (codes.values != 0).sum() < len(atoms):
            break
        # Always the same rows would have two atoms take each other's place, round after round.
        some = rng.permutation(len(left))[: max(_ROWS, len(left) // 4)]
        left = unit_rows(left[some])
        closest = nearest(atoms[unused], left, _ROWS)[1]
        turned = atoms[unused] + turns[unused] * unit_rows(left[closest].sum(1))
        atoms = atoms.index_put((unused,), unit_rows(turned))
        turns[unused] = (_GROWTH * turns[unused]).clamp_max(_MOST_TURN)
    return atoms

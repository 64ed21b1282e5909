"""Stages for dictionaries without groups: interpretable atoms, and the revival of unused ones."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import nearest, unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.ksvd import ksvd_step
from cdl_lightning.dictionary.neighbours import Graph, best_metric
from cdl_lightning.dictionary.starts import blend_copies
from cdl_lightning.training.state import FitState

# The last passes move no atom away, so that all settle.
_PASSES, _SETTLING = 8, 2


def learn_readable_atoms(state: FitState) -> None:
    """Balanced K-SVD on rows that are half themselves and half their neighbours' mean."""
    rng, atoms = state.stream("readable"), state.atoms()
    rows = state.rows.distinct().sample(rng)
    x, mask = rows.load(atoms)
    if len(rows) > 2:
        graph = Graph(best_metric(rows, state.dataset.schema.image_shape, rng)(rows))
        near = torch.from_numpy(graph.neighbours).to(x.device)
        known = 1 if mask is None else F.embedding_bag(near, mask.to(x))
        x = (x + F.embedding_bag(near, x)) / (1 + known)
    x = shortened(x if mask is None else x * mask)
    passes = balanced_passes(x, mask, atoms, state.layer.coder, _PASSES, rng)
    *_, atoms = state.track(passes, _PASSES, "refinement_error")
    state.layer.set_atoms(state.ranks.first(blend_copies(atoms, rows)))


def balanced_passes(
    x: Tensor,
    mask: Tensor | None,
    atoms: Tensor,
    coder: Coder,
    n_iter: int,
    rng: np.random.Generator,
) -> Iterator[tuple[Tensor, float]]:
    """The atoms after each pass, and the relative error with which it coded the rows.

    An atom that leads under half of its share of the rows is only a correction to others, and
    means little. It starts again from a row whose atom leads too many.
    """
    share = len(x) / len(atoms)
    for done in range(n_iter):
        if done < n_iter - _SETTLING:
            leaders = nearest(x, atoms, 1)[1][:, 0].cpu().numpy()
            counts = np.bincount(leaders, minlength=len(atoms))
            crowding = (counts[leaders] - share).clip(0) * x.any(1).cpu().numpy()
            weak = np.flatnonzero(counts < share / 2)[: np.count_nonzero(crowding)]
            if len(weak):
                rows = rng.choice(len(x), len(weak), replace=False, p=crowding / crowding.sum())
                atoms = atoms.index_put((torch.from_numpy(weak),), unit_rows(x[rows]))
        atoms, _, _, error = ksvd_step(x, atoms, coder, mask)
        yield atoms, error**0.5 / max(float(x.norm()), 1e-30)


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

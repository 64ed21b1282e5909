"""Stages for dictionaries without groups: interpretable atoms, and the revival of unused ones."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import nearest, unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.ksvd import ksvd_step, positive_part, refill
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
        atoms, _, _, (error, _) = ksvd_step(x, atoms, coder, mask)
        yield atoms, float(error) ** 0.5 / max(float(x.norm()), 1e-30)


_ROUNDS = 20


def revive_unused_atoms(state: FitState, positive: bool = False) -> None:
    """Goes last: afterwards some training row uses each atom, if the rows can fill them all.

    An unused atom becomes a row's residual. While it stays unused, it tries other rows, and takes
    in more of their fit. A whole row would draw others away from the atoms that were learned.
    """
    atoms, coder, rng = state.atoms(), state.layer.coder, state.stream("revival")
    x, mask = state.split.train.distinct().sample(rng).load(atoms)
    for done in range(_ROUNDS):
        codes = code_with(coder, x, atoms, mask)
        if codes.usage().all() or (codes.values != 0).sum() < len(atoms):
            break
        left = (x - (1 - done / _ROUNDS) * codes.decode(atoms)) * (1 if mask is None else mask)
        atoms = refill(atoms, codes.usage() == 0, left, torch.from_numpy(rng.random(len(x))))
        atoms = positive_part(atoms) if positive else atoms
    state.layer.set_atoms(state.ranks.first(atoms))

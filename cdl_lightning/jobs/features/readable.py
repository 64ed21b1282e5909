"""The stage that learns atoms for a person to read."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.ksvd import ksvd_step
from cdl_lightning.dictionary.neighbours import Graph, best_measure
from cdl_lightning.dictionary.starts import blend_copies
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState


class ReadableAtoms(Work):
    """Balanced K-SVD on rows that are half themselves and half their neighbours' mean."""

    def __init__(self, n_iter: int = 8) -> None:
        self.n_iter = n_iter

    def run(self, state: FitState, runtime: Runtime) -> None:
        rng, atoms = state.stream("readable"), state.atoms(runtime.ranks.device)
        rows = state.split.train.distinct().sample(rng)
        x, mask = rows.load(atoms)
        if len(rows) > 2:
            graph = Graph(best_measure(rows, state.dataset.schema.image_shape, rng)(rows))
            near = torch.from_numpy(graph.neighbours).to(x.device)
            known = 1 if mask is None else F.embedding_bag(near, mask.to(x))
            x = (x + F.embedding_bag(near, x)) / (1 + known)
        x = shortened(x if mask is None else x * mask)
        passes = balanced_passes(x, mask, atoms, state.layer.coder, self.n_iter, rng)
        for atoms, error in runtime.bar(passes, "refining", total=self.n_iter):  # noqa: B007
            runtime.log({"refinement_error": error}, state.record("refinement_error", error))
        state.layer.set_atoms(runtime.ranks.first(blend_copies(atoms, rows)))


# The last passes move no atom away, so that all settle.
_SETTLING = 2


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
            leaders = (
                torch.cat([(part @ atoms.T).argmax(1) for part in x.split(2048)]).cpu().numpy()
            )
            counts = np.bincount(leaders, minlength=len(atoms))
            crowding = (counts[leaders] - share).clip(0) * x.any(1).cpu().numpy()
            weak = np.flatnonzero(counts < share / 2)[: np.count_nonzero(crowding)]
            if len(weak):
                rows = rng.choice(len(x), len(weak), replace=False, p=crowding / crowding.sum())
                atoms = atoms.index_put((torch.from_numpy(weak),), unit_rows(x[rows]))
        atoms, _, _, error = ksvd_step(x, atoms, coder, mask)
        yield atoms, error**0.5 / max(float(x.norm()), 1e-30)

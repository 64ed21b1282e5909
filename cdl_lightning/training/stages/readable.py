"""The stage that learns atoms for a person to read."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.balancing import balanced_passes
from cdl_lightning.dictionary.blending import blend_copies
from cdl_lightning.training.neighbours import Graph, best_measure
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

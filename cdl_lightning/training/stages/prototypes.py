"""The stage that makes a table's classifier: typical rows as atoms, and their votes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.ranks import Ranks
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.assignment import share_atoms
from cdl_lightning.dictionary.prototypes import Likeness, labels_of, places_of, typical_rows
from cdl_lightning.model.heads import PrototypeClassifier
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState


class PrototypeAssignment(Work):
    """The rows must be whole, and end in a constant: the task "classify" sees to that."""

    refit = True

    def check(self, state: FitState, earlier: Sequence[Work]) -> None:
        self.quotas = share_atoms(state.layer.n_atoms, state.class_sizes())

    def run(self, state: FitState, runtime: Runtime) -> None:
        rows = state.split.train.labelled()
        x = rows.sample(state.stream("prototypes")).load()[0].float()
        self._place(state, runtime, rows, Likeness.plain(x[:, :-1]))

    def learn_from_all(self, state: FitState, runtime: Runtime) -> None:
        self._place(state, runtime, state.split.everything.labelled(), head_of(state).likeness)

    def _place(self, state: FitState, runtime: Runtime, rows: Rows, likeness: Likeness) -> None:
        rng, classes = state.stream("prototypes"), zip(rows.by_class(), self.quotas, strict=True)
        atoms = torch.cat([typical_rows(own, quota, likeness, rng) for own, quota in classes])
        state.layer.set_atoms(runtime.ranks.first(atoms))
        groups = torch.repeat_interleave(torch.from_numpy(self.quotas))
        state.head = with_votes(state, groups, rows, likeness, runtime.ranks)


def head_of(state: FitState) -> PrototypeClassifier:
    assert isinstance(state.head, PrototypeClassifier)
    return state.head


def with_votes(
    state: FitState, groups: Tensor, rows: Rows, likeness: Likeness, ranks: Ranks
) -> PrototypeClassifier:
    """The head for the layer's atoms. It keeps the present head's calibration."""
    rows, classes = rows.sample(state.stream("votes")), np.asarray(state.dataset.classes)
    x, (labels, shares) = rows.load()[0], labels_of(rows.targets, len(classes))
    places = places_of(state.atoms().double(), x[0, -1])
    votes = likeness.votes(x[:, :-1], labels, places, rows.usual_repeats())
    # A column matters by how much it adds to the distances.
    parts = (x[:, :-1].var(0, correction=0) * likeness.column_weights**2).double() + 1e-12
    importance = state.preprocessor.sources.bincount(parts / parts.sum())
    fitted = vars(likeness) | {"votes": votes, "shares": shares, "importance": importance}
    kept = (
        vars(state.head) if state.head else {"groups": groups, "classes": tuple(classes.tolist())}
    )
    return PrototypeClassifier(**kept | {name: ranks.first(t) for name, t in fitted.items()})

"""The stages of a table's classifier: place the prototypes, and learn the kernel's metric."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.dictionary.groups import share_atoms
from cdl_lightning.jobs.tables.head import PrototypeClassifier
from cdl_lightning.jobs.tables.kernel import (
    MaternKernel,
    atoms_at,
    centred_one_hot,
    prototypes_of,
    typical_rows,
)
from cdl_lightning.jobs.tables.metric import contrast_columns, contrast_prototypes
from cdl_lightning.model.classifier import is_clearly_lower
from cdl_lightning.training.evaluation import best_on_validation
from cdl_lightning.training.state import FitState


def place_prototypes(state: FitState) -> None:
    """Each class's atoms become typical rows of it, and the head is fitted on them."""
    state.request_refit()
    rows, quotas = state.rows.labelled(), share_atoms(state.layer.n_atoms, state.class_sizes())
    if state.is_refitting:
        kernel = _head(state).kernel
    else:
        kernel = MaternKernel.plain(
            rows.sample(state.stream("prototypes")).load()[0].float()[:, :-1]
        )
    rng, classes = state.stream("prototypes"), zip(rows.by_class(), quotas, strict=True)
    atoms = torch.cat([typical_rows(own, quota, kernel, rng) for own, quota in classes])
    state.layer.set_atoms(state.ranks.first(atoms))
    _fit_head(state, torch.repeat_interleave(torch.from_numpy(quotas)), kernel)


def learn_metric(state: FitState, steps: int) -> None:
    """Learns a weight for each column, and then moves the prototypes, for ``steps`` each.

    The weights are kept unless they clearly hurt the held-out rows, and the moves if they help.
    """
    if state.is_refitting:
        for learn in (_weigh_columns, _move_prototypes)[
            : state.chosen["contrast_steps"] // max(steps, 1)
        ]:
            learn(state, steps)
        return
    state.chosen["contrast_steps"] = 0
    if not steps:
        return
    (plain, head), atoms = best_on_validation(state, [_head(state)], 0), state.atoms()
    _weigh_columns(state, steps)
    weighted, weighted_head = best_on_validation(state, [_head(state)], steps)
    if not is_clearly_lower(plain, weighted):
        head, state.chosen["contrast_steps"] = weighted_head, steps
        if len(atoms) < len(state.rows.labelled().distinct()):  # Else each row has its own atom.
            _move_prototypes(state, steps)
            if best_on_validation(state, [_head(state)], 2 * steps)[0].mean() <= weighted.mean():
                state.chosen["contrast_steps"] = 2 * steps
                return
    state.head = head
    state.layer.set_atoms(atoms)


def _weigh_columns(state: FitState, steps: int) -> None:
    head, rng = _head(state), state.stream("contrast")
    descent = contrast_columns(state.rows.labelled(), len(head.classes), steps, rng)
    *_, kernel = state.track(descent, steps, "contrast_loss")
    _fit_head(state, head.groups, kernel)


def _move_prototypes(state: FitState, steps: int) -> None:
    head, rows = _head(state), state.rows.labelled()
    constant = float(rows[:1].load()[0][0, -1])
    start = (
        prototypes_of(state.atoms("cpu"), constant),
        head.kernel,
        head.coefficients,
        head.intercept,
    )
    descent = contrast_prototypes(*start, rows, steps, state.stream("places"))
    *_, prototypes = state.track(descent, steps, "contrast_loss")
    state.layer.set_atoms(state.ranks.first(atoms_at(prototypes, constant)))
    _fit_head(state, head.groups, head.kernel)


def _head(state: FitState) -> PrototypeClassifier:
    assert isinstance(state.head, PrototypeClassifier)
    return state.head


def _fit_head(state: FitState, groups: Tensor, kernel: MaternKernel) -> None:
    """Solves for the coefficients of the layer's atoms. The present head's calibration stays."""
    rows, classes = (
        state.rows.labelled().sample(state.stream("votes")),
        np.asarray(state.dataset.classes),
    )
    x, (labels, intercept) = rows.load()[0], centred_one_hot(rows.targets, len(classes))
    prototypes = prototypes_of(state.atoms("cpu").double(), x[0, -1])
    # A column matters by how much it adds to the distances.
    parts = (x[:, :-1].var(0, correction=0) * kernel.column_weights**2).double() + 1e-12
    fitted = vars(kernel) | {
        "coefficients": kernel.coefficients(x[:, :-1], labels, prototypes, rows.usual_repeats()),
        "intercept": intercept,
        "importance": state.preprocessor.sources.bincount(parts / parts.sum()),
    }
    kept = (
        vars(state.head) if state.head else {"groups": groups, "classes": tuple(classes.tolist())}
    )
    state.head = PrototypeClassifier(
        **kept | {name: state.ranks.first(t) for name, t in fitted.items()}
    )

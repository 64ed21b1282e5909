"""The work after pretraining, as plain functions of a FitState.

Every rank runs each stage. The callbacks call these functions, and so does a fit with no Trainer.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.ranks import Ranks
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import (
    assign_atoms,
    atoms_by_group,
    blend_copies,
    count_usage,
    share_atoms,
)
from cdl_lightning.dictionary.minibatch import Refinement
from cdl_lightning.dictionary.passes import refine, rows_if_few
from cdl_lightning.model.classifier import Classifier
from cdl_lightning.model.model import Model
from cdl_lightning.model.storage import to_json
from cdl_lightning.training.evaluation import EVALUATIONS
from cdl_lightning.training.state import FitState

MAX_HUNGARIAN_ATOMS = 20_000
_PROVISIONAL_ROWS = 2048
# The tasks whose product is the dictionary itself. For all others, K-SVD blends copies of rows.
DICTIONARY_TASKS = ("features", "reconstruct")


@torch.no_grad()
def run_stages(state: FitState, stages: Iterable[Callable[[FitState], Any]]) -> Model:
    """Runs the stages in order, calibrates and scores the result, and refits if a stage asked."""
    state.end_pretraining()
    for stage in stages:
        stage(state)
        if state.refit_stages is not None:
            state.refit_stages.append(stage)
    measured = (state.evaluate or EVALUATIONS[state.task])(state)
    if not state.held_out_is_unseen:
        measured["held_out"] = None
    if state.refit_stages and len(state.split.held_out):
        if state.plan.pseudo_labels:
            state.split = state.split.relabelled(state.plan.pseudo_labels.final)
        state.is_refitting = measured["refitted"] = True
        for stage in state.refit_stages:
            stage(state)
        state.is_refitting = False
    model = state.model
    state.finished = replace(model, summary_json=to_json(model.summary | measured))
    return state.finished


def class_quotas(n_atoms: int, class_sizes: np.ndarray, method: str) -> np.ndarray:
    """The number of atoms for each class; an error if they cannot be assigned."""
    if method == "hungarian" and n_atoms > MAX_HUNGARIAN_ATOMS:
        raise ValueError(
            f"n_atoms={n_atoms} is over the {MAX_HUNGARIAN_ATOMS:,} that the Hungarian method "
            "takes, as it needs a square table of them; use 'greedy'"
        )
    return share_atoms(n_atoms, class_sizes)


def assign_to_classes(state: FitState, method: str, joint_share: float = 0.0) -> Tensor:
    """Makes the model a classifier, and returns how often each class used each atom."""
    quotas = class_quotas(state.layer.n_atoms, state.class_sizes(), method)
    rows, ranks = state.rows.labelled(), state.ranks
    if state.task == "reconstruct":  # K-SVD came first, and left its atoms as it found them.
        everything = [(torch.arange(state.layer.n_atoms), state.rows)]
        state.layer.set_atoms(_blended(state.atoms(), everything, ranks))
    share = rows[ranks.share(len(rows))]
    usage = ranks.sum(count_usage(share.chunks(), state.atoms(), state.layer.coder, len(quotas)))
    relative = usage.numpy() / np.bincount(rows.targets, rows.weights)[:, None]
    groups = torch.from_numpy(assign_atoms(relative, quotas, method))
    if state.is_refitting and state.head:  # The calibration stays.
        state.head = replace(state.head, groups=groups)
    else:
        classes = tuple(np.asarray(state.dataset.classes).tolist())
        state.head = Classifier(groups, classes, joint_share)
    state.task, state.chosen["assignment"] = "classify", method
    return usage


def refine_atoms(
    state: FitState, settings: Refinement, refit: bool = False, by_group: bool = True
) -> None:
    """K-SVD for each group of atoms on its own rows, or with no groups on all rows."""
    if not state.is_refitting:
        state.chosen["refinement_passes"] = settings.n_iter
    if not settings.n_iter:
        return
    if refit:
        state.request_refit()
    atoms = state.atoms()
    groups = [(torch.arange(len(atoms)), state.rows)]
    if by_group and state.head is not None:
        rows = state.group_rows or state.rows.by_class()
        groups = list(zip(atoms_by_group(state.head.groups), rows, strict=True))
    else:
        settings = replace(settings, moves=state.may_move_atoms)
        if state.plan.task is None and state.head is None:
            state.task = "reconstruct"
    if len(groups) > 1 or not state.has_given_start:
        _give_few_rows_an_atom_each(atoms, groups)
    passes = refine(atoms, state.layer.coder, groups, settings, state.options.seed, state.ranks)
    (atoms,) = deque(state.track(passes, settings.n_iter, "refinement_error"), maxlen=1)
    if state.task not in DICTIONARY_TASKS:
        atoms = _blended(atoms, groups, state.ranks)
    state.layer.set_atoms(atoms)
    record_refinement(state, settings)


def _give_few_rows_an_atom_each(atoms: Tensor, groups: list[tuple[Tensor, Rows]]) -> None:
    for members, rows in groups:
        if len(rows) > len(members):
            continue
        exact = rows_if_few(atoms[members], rows)
        if exact is not None:
            atoms[members] = exact


def record_refinement(state: FitState, settings: Refinement) -> None:
    state.chosen["refine_method"] = settings.method
    if settings.penalty is not None:
        state.chosen["penalty"] = repr(settings.penalty)


def _blended(atoms: Tensor, groups: list[tuple[Tensor, Rows]], ranks: Ranks) -> Tensor:
    """For privacy: no atom is a copy of one of its group's rows."""
    blended = torch.zeros_like(atoms)
    for members, rows in groups[ranks.index :: ranks.size]:
        blended[members] = blend_copies(atoms[members], rows)
    return ranks.sum(blended)


def usage_shares(state: FitState) -> Tensor | None:
    """The share of each class's training rows that use each atom; None without labels."""
    classes, rows = state.dataset.classes, state.split.train.labelled()
    if classes is None or not len(rows) or state.plan.layer:
        return None
    rows = rows.sample(state.stream("monitor"), _PROVISIONAL_ROWS)
    rows = rows.preprocessed(state.to_layer(state.ranks.device))
    counts = count_usage([rows], state.atoms(), state.layer.coder, len(classes))
    sizes = np.bincount(rows.targets, minlength=len(classes)).clip(1)
    return counts / torch.from_numpy(sizes)[:, None]


@torch.no_grad()
def provisional_classifier(state: FitState) -> Model:
    """The model that assigning the present atoms would give, if the labels allow one."""
    classes, n_atoms = state.dataset.classes, state.layer.n_atoms
    if classes is None or not 2 <= len(classes) <= n_atoms:
        return state.model
    if (usage := usage_shares(state)) is None:
        return state.model
    quotas = share_atoms(n_atoms, np.full(len(classes), n_atoms))
    groups = assign_atoms(usage.numpy(), quotas, "hungarian" if n_atoms <= 2000 else "greedy")
    return replace(state.model, head=Classifier(torch.from_numpy(groups), tuple(classes.tolist())))

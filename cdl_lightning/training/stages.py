"""The work after pretraining, as plain functions of a FitState.

Every rank runs each stage. The callbacks call these functions, and so does a fit with no Trainer.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.ranks import Ranks
from cdl_lightning.dictionary.groups import (
    Group,
    as_one_group,
    assign_atoms,
    atoms_by_group,
    blend_copies,
    count_usage,
    share_atoms,
)
from cdl_lightning.dictionary.minibatch import Refinement
from cdl_lightning.dictionary.passes import refine, rows_if_few
from cdl_lightning.model.classifier import ResidualClassifier
from cdl_lightning.model.model import Model
from cdl_lightning.model.tensor_file import to_json
from cdl_lightning.training.state import AtomGroups, FitState, Outcome, StageFunction

# The Hungarian method needs a square table of the atoms.
MAX_HUNGARIAN_ATOMS = 20_000
# The classifier that is scored during pretraining must be quick to make.
_PROVISIONAL_ROWS = 2048
_PROVISIONAL_HUNGARIAN_ATOMS = 2000


@torch.no_grad()
def run_stages(
    state: FitState, stages: Iterable[StageFunction], final_stage: StageFunction
) -> Model:
    """Run the stages in order, refit on all rows if one asks for that, and finish the model."""
    state.end_pretraining()
    outcomes = []
    refits: list[StageFunction] = []
    for stage in stages:
        outcome = _run(stage, state)
        outcomes.append(outcome)
        if refits or outcome.asks_for_refit:
            refits.append(outcome.refit or stage)
    outcomes.append(_run(final_stage, state))

    if refits and len(state.split.held_out):
        state.add_held_out_rows()
        for refit in refits:
            refit(state)
        state.progress.phase = ""
        outcomes.append(Outcome(measured={"refitted": True}))

    state.finished = _finished_model(state, outcomes)
    return state.finished


def _run(stage: StageFunction, state: FitState) -> Outcome:
    outcome = stage(state)
    return outcome if isinstance(outcome, Outcome) else Outcome()


def _finished_model(state: FitState, outcomes: list[Outcome]) -> Model:
    model = state.model
    summary = model.summary
    summary["held_out"] = None
    for outcome in outcomes:
        summary["chosen"] |= outcome.chosen
        summary |= outcome.measured
        summary["notes"] += outcome.notes
    if not state.gives_score:
        summary["held_out"] = None
    return replace(model, summary_json=to_json(summary))


@dataclass(frozen=True, eq=False, kw_only=True)
class Assigned(Outcome):
    usage: Tensor
    """(classes, atoms): how many rows of each class used each atom."""
    quotas: np.ndarray
    """The number of atoms that each class got."""


def class_quotas(n_atoms: int, class_sizes: np.ndarray, method: str) -> np.ndarray:
    """The number of atoms for each class; an error if they cannot be assigned."""
    if method == "hungarian" and n_atoms > MAX_HUNGARIAN_ATOMS:
        raise ValueError(
            f"n_atoms={n_atoms} is over the {MAX_HUNGARIAN_ATOMS:,} that the Hungarian method "
            "takes, as it needs a square table of them; use 'greedy'"
        )
    return share_atoms(n_atoms, class_sizes)


def assign_to_classes(state: FitState, method: str, joint_share: float = 0.0) -> Assigned:
    """Give each class the atoms that its rows use most, and make the model a classifier."""
    quotas = class_quotas(state.layer.n_atoms, state.class_sizes(), method)
    if state.task == "reconstruct":  # Its atoms may be rows, which a classifier must not hold.
        atoms = state.atoms()
        state.layer.set_atoms(_blended(atoms, as_one_group(atoms, state.rows), state.ranks))
    usage, classes_of_atoms = _assignment(state, quotas, method)
    state.groups = AtomGroups(classes_of_atoms)
    state.head = ResidualClassifier(
        classes=state.classes(), groups=classes_of_atoms, joint_share=joint_share
    )
    state.task = "classify"
    return Assigned(
        usage=usage,
        quotas=quotas,
        chosen={"assignment": method},
        refit=partial(_assign_again, method=method),
    )


def _assign_again(state: FitState, method: str) -> None:
    """The same for atoms that a refit has changed. The head keeps its calibration."""
    assert isinstance(state.head, ResidualClassifier)
    quotas = class_quotas(state.layer.n_atoms, state.class_sizes(), method)
    _, classes_of_atoms = _assignment(state, quotas, method)
    state.groups = AtomGroups(classes_of_atoms)
    state.head = replace(state.head, groups=classes_of_atoms)


def _assignment(state: FitState, quotas: np.ndarray, method: str) -> tuple[Tensor, Tensor]:
    """Each class's usage of each atom, and each atom's class."""
    rows = state.rows.labelled()
    our_rows = rows[state.ranks.share(len(rows))]
    our_usage = count_usage(our_rows.chunks(), state.atoms(), state.layer.coder, len(quotas))
    usage = state.ranks.sum(our_usage)
    # By raw counts, a large class would take every good atom.
    shares = usage.numpy() / np.bincount(rows.targets, rows.weights)[:, None]
    return usage, torch.from_numpy(assign_atoms(shares, quotas, method))


@dataclass(frozen=True, eq=False, kw_only=True)
class Refined(Outcome):
    errors: list[float]
    """The relative error at the start of each pass."""


def refine_atoms(state: FitState, settings: Refinement, refit: bool = False) -> Refined:
    """K-SVD for each group of atoms on its own rows, or with no groups on all rows."""
    by_group = state.groups is not None
    return Refined(
        errors=_refine(state, settings, by_group),
        chosen=describe_refinement(settings, n_passes=settings.n_iter),
        asks_for_refit=refit and settings.n_iter > 0,
        refit=partial(_refine_again, settings=settings, by_group=by_group),
    )


def describe_refinement(settings: Refinement, n_passes: int) -> dict[str, object]:
    chosen: dict[str, object] = {"refinement_passes": n_passes}
    if n_passes:
        chosen["refine_method"] = settings.method
        if settings.penalty is not None:
            chosen["penalty"] = repr(settings.penalty)
    return chosen


def _refine_again(state: FitState, settings: Refinement, by_group: bool) -> None:
    """As the first time, even if a later stage has since divided the atoms into groups."""
    _refine(state, settings, by_group)


def _refine(state: FitState, settings: Refinement, by_group: bool) -> list[float]:
    if not settings.n_iter:
        return []
    trainable = state.require_trainable()
    atoms = state.atoms()
    if by_group:
        groups = _groups(state)
    else:
        groups = as_one_group(atoms, state.rows)
        settings = replace(settings, moves=state.may_move_atoms)
    if len(groups) > 1 or not trainable.has_given_start:
        _give_few_rows_an_atom_each(atoms, groups)

    errors = []
    passes = refine(atoms, state.layer.coder, groups, settings, state.seed, state.ranks)
    steps = ((result, result[1]) for result in passes)
    for refined, error in state.progress.track(steps, settings.n_iter, "refinement_error"):
        atoms = refined
        errors.append(error)

    if state.groups is not None or trainable.hides_rows:
        atoms = _blended(atoms, groups, state.ranks)
    state.layer.set_atoms(atoms)
    return errors


def _groups(state: FitState) -> list[Group]:
    assert state.groups is not None
    atom_indices = atoms_by_group(state.groups.of_atom)
    rows = state.groups.bags or state.rows.by_class()
    return [Group(*pair) for pair in zip(atom_indices, rows, strict=True)]


def _give_few_rows_an_atom_each(atoms: Tensor, groups: list[Group]) -> None:
    """In place. A group with no more rows than atoms can fit them all exactly."""
    for atom_indices, rows in groups:
        if len(rows) > len(atom_indices):
            continue
        exact = rows_if_few(atoms[atom_indices], rows)
        if exact is not None:
            atoms[atom_indices] = exact


def _blended(atoms: Tensor, groups: list[Group], ranks: Ranks) -> Tensor:
    """For privacy: the atoms, with none left a copy of one of its group's rows."""
    local_groups = groups[ranks.index :: ranks.size]
    is_local = atoms.new_zeros(len(atoms), 1, dtype=torch.bool)
    for group in local_groups:
        is_local[group.atom_indices] = True
    return ranks.sum(blend_copies(atoms, local_groups) * is_local)


def usage_shares(state: FitState) -> Tensor | None:
    """(classes, atoms): the share of a class's training rows that use an atom.

    It is None without labels, or without a dictionary of rows.
    """
    classes = state.dataset.classes
    rows = state.split.train.labelled()
    if classes is None or not len(rows) or not state.codes_rows:
        return None
    rows = rows.sample(state.rng("monitor"), _PROVISIONAL_ROWS)
    rows = rows.preprocessed(state.up_to_layer(state.ranks.device))
    counts = count_usage([rows], state.atoms(), state.layer.coder, len(classes))
    sizes = np.bincount(rows.targets, minlength=len(classes)).clip(1)
    return counts / torch.from_numpy(sizes)[:, None]


@torch.no_grad()
def provisional_classifier(state: FitState) -> Model:
    """The model that assigning the present atoms would give, if the labels allow one."""
    classes = state.dataset.classes
    if classes is None or not state.codes_rows or not 2 <= len(classes) <= state.layer.n_atoms:
        return state.model
    usage = usage_shares(state)
    if usage is None:
        return state.model
    n_atoms = state.layer.n_atoms
    equal_quotas = share_atoms(n_atoms, np.full(len(classes), n_atoms))
    method = "hungarian" if n_atoms <= _PROVISIONAL_HUNGARIAN_ATOMS else "greedy"
    groups = torch.from_numpy(assign_atoms(usage.numpy(), equal_quotas, method))
    return replace(state.model, head=ResidualClassifier(classes=state.classes(), groups=groups))

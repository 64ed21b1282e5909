"""The stages that learn a dictionary with no classes: for a low error, or to be read."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.progress import bar
from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.coders import OMP, code_with
from cdl_lightning.data.rows import Masked
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.ksvd import positive_part
from cdl_lightning.dictionary.minibatch import Refinement, learning_coder
from cdl_lightning.dictionary.moves import Splitting, move_atoms
from cdl_lightning.dictionary.neighbours import Graph, best_metric
from cdl_lightning.dictionary.passes import FULL_PASS_ELEMENTS, Search, refine, rows_if_few
from cdl_lightning.dictionary.update import CodedRows, update_atoms
from cdl_lightning.training.stages import describe_refinement
from cdl_lightning.training.state import FitState, Outcome

# The refit has one pass for so many of the search.
_PASSES_PER_REFIT = 5
# A non-negative factorisation creeps on after the held-out rows can show it. So its refit goes
# on while a pass lowers the error by this share for each usual batch in it.
_POSITIVE_GAIN = 1e-4
_MOST_POSITIVE_PASSES = 300
# The last passes for readable atoms move none, so that all settle.
_READABLE_PASSES = 8
_SETTLING_PASSES = 2
# Their splits are wide, since clusters lie further apart than twins do.
_READABLE_SPREAD = 0.6
# Unused atoms look for a place among so many rows for each atom, up to so many times.
_ROWS_PER_ATOM = 4
_MOST_TRIES = 20


def learn_dictionary(
    state: FitState, settings: Refinement, stops_early: bool, grows: bool
) -> Outcome:
    """Search for the atoms on the training rows. In the refit they settle on all rows.

    Args:
        state: The fit.
        settings: Those of a pass, and the most passes.
        stops_early: Whether the held-out rows end the search once it stalls.
        grows: Whether the sparsity grows from 1 over the first batches.
    """
    if not settings.n_iter:
        return Outcome(chosen=describe_refinement(settings, n_passes=0))
    exact_atoms = _exact_fit(state)
    search = Search(
        coder=state.layer.coder,
        rows=state.rows,
        held_out=state.split.held_out if stops_early else state.rows[:0],
        settings=_cautious_if_few_rows(state, settings),
        grows=grows and exact_atoms is None,
        seed=state.seed,
        ranks=state.ranks,
    )
    passes = search.passes(state.atoms() if exact_atoms is None else exact_atoms)
    n_passes = 0
    for atoms in state.progress.track(passes, settings.n_iter, "refinement_error"):
        state.layer.set_atoms(atoms)
        n_passes += 1
    return Outcome(
        chosen=describe_refinement(settings, n_passes),
        asks_for_refit=True,
        refit=partial(_settle, settings=settings, n_passes=math.ceil(n_passes / _PASSES_PER_REFIT)),
    )


def _exact_fit(state: FitState) -> Tensor | None:
    """The rows as atoms, if they are that few and the user gave no start."""
    if state.require_trainable().has_given_start:
        return None
    return rows_if_few(state.atoms(), state.rows)


def _cautious_if_few_rows(state: FitState, settings: Refinement) -> Refinement:
    """A given atom that only one row uses would otherwise take in all of that row's noise."""
    if state.may_move_atoms:
        return settings
    return replace(settings, moves=False, damping=1.0)


def _settle(state: FitState, settings: Refinement, n_passes: int) -> None:
    """Passes in large batches, since the atoms begin them with no inertia."""
    atoms = _exact_fit(state)
    if atoms is None:
        atoms = state.atoms()
    settings = _cautious_if_few_rows(state, settings)
    n_rows = len(state.rows)
    usual_size = settings.batch_size or n_rows
    usual_batches = math.ceil(n_rows / usual_size)
    settings = replace(
        settings,
        n_iter=_MOST_POSITIVE_PASSES if settings.positive else n_passes,
        batch_size=max(8 * usual_size, min(n_rows // 2, FULL_PASS_ELEMENTS // atoms.shape[1])),
    )
    everything = [(torch.arange(len(atoms)), state.rows.on(atoms.device))]
    passes = refine(atoms, state.layer.coder, everything, settings, state.seed, state.ranks)
    if settings.positive:
        passes = _until_flat(passes, n_passes, _POSITIVE_GAIN * usual_batches)
    for settled in state.progress.track(passes, settings.n_iter, "refinement_error"):
        state.layer.set_atoms(settled)


def _until_flat(
    passes: Iterator[tuple[Tensor, float]], fewest: int, gain: float
) -> Iterator[tuple[Tensor, float]]:
    """Ends the passes once the later half of them has gained under this share for each."""
    errors = []
    for atoms, error in passes:
        yield atoms, error
        errors.append(error)
        half = len(errors) // 2
        if len(errors) >= max(fewest, 2) and error >= (1 - gain * half) * errors[-1 - half]:
            return


def learn_readable_atoms(state: FitState) -> None:
    """Learns from rows that are half themselves and half their neighbours' mean.

    An atom that is the best match of under half its share of the rows is only a correction to
    others, and means little. It moves as an unused one does.
    """
    atoms = state.atoms()
    x, mask = _smoothed_rows(state, atoms)
    coder = learning_coder(state.layer.coder, atoms)
    generator = torch_stream(state.seed, "readable")
    for done in bar(range(_READABLE_PASSES), "refinement", state.progress.shows_progress):
        if done < _READABLE_PASSES - _SETTLING_PASSES:
            matches = CodedRows.of(x, mask, atoms, OMP(1, non_negative=True))
            is_weak = matches.codes.usage() < len(x) / len(atoms) / 2
            splitting = Splitting(matches.energies, generator, _READABLE_SPREAD)
            atoms = move_atoms(atoms, matches, is_weak, splitting).atoms
        coded = CodedRows.of(x, mask, atoms, coder)
        atoms = update_atoms(atoms, coded, inertia=atoms.new_zeros(len(atoms)))
        state.log("refinement_error", float(coded.residual.norm() / x.norm().clamp_min(1e-30)))
    state.layer.set_atoms(state.ranks.first(atoms))


def _smoothed_rows(state: FitState, like: Tensor) -> Masked:
    rng = state.rng("readable")
    rows = state.rows.distinct().sample(rng)
    x, mask = rows.load(like)
    if len(rows) > 2:
        graph = Graph(best_metric(rows, state.dataset.schema.image_shape, rng)(rows))
        neighbours = torch.from_numpy(graph.neighbours).to(x.device)
        observed = 1 if mask is None else F.embedding_bag(neighbours, mask.to(x))
        x = (x + F.embedding_bag(neighbours, x)) / (1 + observed)
    return shortened(x if mask is None else x * mask), mask


def use_every_atom(state: FitState) -> None:
    """Moves unused atoms until some training row uses each, if the rows can fill them all.

    An unused atom first becomes a row's residual, and takes in more of the row with each try. A
    whole row would draw others away from the learned atoms, and would be stored in the model.
    """
    if not state.may_move_atoms:
        return
    atoms = state.atoms()
    coder = state.layer.coder
    rows = state.rows.distinct()
    sample = rows.sample(state.rng("unused atoms"), max(1024, _ROWS_PER_ATOM * len(atoms)))
    x, mask = sample.load(atoms)
    coded = CodedRows.of(x, mask, atoms, coder)
    is_idle = coded.codes.usage() == 0
    is_used_elsewhere = torch.zeros_like(is_idle)
    for chunk in rows[~np.isin(rows.index, sample.index)].chunks():
        if not (is_idle & ~is_used_elsewhere).any():
            break
        part, visible = chunk.load(atoms)
        is_used_elsewhere |= code_with(coder, part, atoms, visible).usage() > 0
    is_positive = bool((atoms >= 0).all())
    for done in range(_MOST_TRIES):
        is_unused = (coded.codes.usage() == 0) & ~is_used_elsewhere
        if not is_unused.any() or coded.n_values < len(atoms):
            break
        places = coded.residual.lerp(x, done / _MOST_TRIES)
        atoms = move_atoms(atoms, replace(coded, x=places), is_unused).atoms
        if is_positive:
            atoms = positive_part(atoms)
        coded = CodedRows.of(x, mask, atoms, coder)
    state.layer.set_atoms(state.ranks.first(atoms))


def make_positive(state: FitState) -> None:
    """Goes last, since a start, pretraining or a move may each leave negative entries."""
    state.layer.set_atoms(positive_part(state.atoms()))

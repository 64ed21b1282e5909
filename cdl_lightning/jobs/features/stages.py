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
from cdl_lightning.coders import OMP, Coder, code_with
from cdl_lightning.data.rows import Masked, Rows
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.ksvd import positive_part
from cdl_lightning.dictionary.minibatch import Refinement, learning_coder
from cdl_lightning.dictionary.moves import Splitting, move_atoms
from cdl_lightning.dictionary.neighbours import Graph, best_metric
from cdl_lightning.dictionary.passes import FULL_PASS_ELEMENTS, Search, refine, rows_if_few
from cdl_lightning.dictionary.update import CodedRows, update_atoms
from cdl_lightning.training.stages import describe_refinement
from cdl_lightning.training.state import FitState, Outcome

# The refit makes one pass for each this many passes of the search.
_SEARCH_PASSES_PER_REFIT_PASS = 5
# A batch of the refit is at least this many times as large as one of the search.
_REFIT_BATCH_FACTOR = 8
# A non-negative factorisation keeps improving by steps too small for the held-out rows to show. So
# its refit goes on while a pass lowers the error by this share for each batch of the search's size.
_POSITIVE_GAIN = 1e-4
_MOST_POSITIVE_PASSES = 300

# Readable atoms take so many updates, each on the whole sample of smoothed rows.
_READABLE_PASSES = 8
# The last of those passes move no atoms, so that all settle.
_SETTLING_PASSES = 2
# Readable atoms split widely, since clusters lie further apart than near twins do.
_READABLE_SPREAD = 0.6

# Unused atoms look for a place in a sample of the rows.
_SAMPLE_ROWS_PER_ATOM = 4
_SMALLEST_SAMPLE = 1024
_MOST_TRIES = 20


def learn_dictionary(
    state: FitState, settings: Refinement, stops_early: bool, grows: bool
) -> Outcome:
    """Search for the atoms on the training rows. In the refit they settle on all rows.

    Args:
        state: The fit.
        settings: The settings of a pass, and in ``n_iter`` the most passes.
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

    n_refit_passes = math.ceil(n_passes / _SEARCH_PASSES_PER_REFIT_PASS)
    return Outcome(
        chosen=describe_refinement(settings, n_passes),
        asks_for_refit=True,
        refit=partial(_settle, settings=settings, n_passes=n_refit_passes),
    )


def _exact_fit(state: FitState) -> Tensor | None:
    """The rows as atoms, if there are no more rows than atoms and the user gave no start."""
    if state.require_trainable().has_given_start:
        return None
    return rows_if_few(state.atoms(), state.rows)


def _cautious_if_few_rows(state: FitState, settings: Refinement) -> Refinement:
    """Damped updates and no moves, if the user gave the atoms and the rows are too few to judge.

    An atom that only one row uses would otherwise take in all of that row's noise.
    """
    if state.may_move_atoms:
        return settings
    return replace(settings, moves=False, damping=1.0)


def _settle(state: FitState, settings: Refinement, n_passes: int) -> None:
    """The refit: a few passes over the training and the held-out rows together.

    The batches are large, since the atoms begin with no inertia, and a small batch would pull them
    away from what they have learned. Positive atoms go on past ``n_passes`` until they converge.
    """
    atoms = _exact_fit(state)
    if atoms is None:
        atoms = state.atoms()
    settings = _cautious_if_few_rows(state, settings)
    n_rows = len(state.rows)
    search_batch_size = settings.batch_size or n_rows
    half_of_rows_if_they_fit = min(n_rows // 2, FULL_PASS_ELEMENTS // atoms.shape[1])
    settings = replace(
        settings,
        n_iter=_MOST_POSITIVE_PASSES if settings.positive else n_passes,
        batch_size=max(_REFIT_BATCH_FACTOR * search_batch_size, half_of_rows_if_they_fit),
    )

    whole_dictionary = [(torch.arange(len(atoms)), state.rows.on(atoms.device))]
    passes = refine(atoms, state.layer.coder, whole_dictionary, settings, state.seed, state.ranks)
    if settings.positive:
        least_gain = _POSITIVE_GAIN * math.ceil(n_rows / search_batch_size)
        passes = _until_flat(passes, fewest_passes=n_passes, least_gain=least_gain)
    for settled in state.progress.track(passes, settings.n_iter, "refinement_error"):
        state.layer.set_atoms(settled)


def _until_flat(
    passes: Iterator[tuple[Tensor, float]], fewest_passes: int, least_gain: float
) -> Iterator[tuple[Tensor, float]]:
    """Hand on each pass's atoms and error, until the error stops falling.

    That is when the later half of the passes so far has lowered it by no more than the share
    ``least_gain`` for each pass.
    """
    errors = []
    for atoms, error in passes:
        yield atoms, error
        errors.append(error)
        if len(errors) < max(fewest_passes, 2):
            continue
        n_later_passes = len(errors) // 2
        error_at_halfway = errors[-1 - n_later_passes]
        if error >= (1 - least_gain * n_later_passes) * error_at_halfway:
            return


def learn_readable_atoms(state: FitState) -> None:
    """Learn from rows that are averaged with their neighbours, so that atoms look like rows."""
    atoms = state.atoms()
    x, mask = _smoothed_rows(state, like=atoms)
    coder = learning_coder(state.layer.coder, atoms)
    generator = torch_stream(state.seed, "readable")
    for n_done in bar(range(_READABLE_PASSES), "refinement", state.progress.shows_progress):
        if n_done < _READABLE_PASSES - _SETTLING_PASSES:
            atoms = _move_weak_atoms(atoms, x, mask, generator)
        coded = CodedRows.of(x, mask, atoms, coder)
        atoms = update_atoms(atoms, coded, inertia=atoms.new_zeros(len(atoms)))
        relative_error = coded.residual.norm() / x.norm().clamp_min(1e-30)
        state.log("refinement_error", float(relative_error))
    state.layer.set_atoms(state.ranks.first(atoms))


def _smoothed_rows(state: FitState, like: Tensor) -> Masked:
    """A sample of the rows, each averaged with the mean of its nearest neighbours.

    A neighbour's missing entry is left out of that average. The result has the float type and the
    device of ``like``.
    """
    rng = state.rng("readable")
    rows = state.rows.distinct().sample(rng)
    x, mask = rows.load(like)
    if len(rows) > 2:  # Fewer would make no graph.
        metric = best_metric(rows, state.dataset.schema.image_shape, rng)
        neighbours = torch.from_numpy(Graph(metric(rows)).neighbours).to(x.device)
        neighbour_means = F.embedding_bag(neighbours, x, mode="mean")
        if mask is None:
            x = (x + neighbour_means) / 2
        else:
            observed_shares = F.embedding_bag(neighbours, mask.to(x), mode="mean")
            x = (x + neighbour_means) / (1 + observed_shares)
    if mask is not None:
        x = x * mask
    return shortened(x), mask


def _move_weak_atoms(
    atoms: Tensor, x: Tensor, mask: Tensor | None, generator: torch.Generator
) -> Tensor:
    """Move each atom that is the best match of under half its share of the rows.

    Such an atom is only a correction to others, and means little. It moves as an unused one does.
    """
    best_matches = CodedRows.of(x, mask, atoms, OMP(1, non_negative=True))
    rows_per_atom = len(x) / len(atoms)
    is_weak = best_matches.codes.usage() < rows_per_atom / 2
    splitting = Splitting(best_matches.energies, generator, _READABLE_SPREAD)
    return move_atoms(atoms, best_matches, is_weak, splitting).atoms


def use_every_atom(state: FitState) -> None:
    """Move unused atoms until some training row uses each, if the rows can fill them all.

    An unused atom first becomes a row's residual, and takes in more of the row with each try. A
    whole row would draw others away from the learned atoms, and would be stored in the model.
    """
    if not state.may_move_atoms:
        return
    atoms = state.atoms()
    coder = state.layer.coder
    is_positive = not atoms.is_complex() and bool((atoms >= 0).all())

    rows = state.rows.distinct()
    sample_size = max(_SMALLEST_SAMPLE, _SAMPLE_ROWS_PER_ATOM * len(atoms))
    sample = rows.sample(state.rng("unused atoms"), sample_size)
    x, mask = sample.load(atoms)
    coded = CodedRows.of(x, mask, atoms, coder)
    other_rows = rows[~np.isin(rows.index, sample.index)]
    is_used_elsewhere = _find_used_atoms(other_rows, atoms, coder, coded.codes.usage() == 0)

    for n_tries in range(_MOST_TRIES):
        is_unused = (coded.codes.usage() == 0) & ~is_used_elsewhere
        can_fill_all_atoms = coded.n_values >= len(atoms)
        if not is_unused.any() or not can_fill_all_atoms:
            break
        destinations = coded.residual.lerp(x, n_tries / _MOST_TRIES)
        atoms = move_atoms(atoms, replace(coded, x=destinations), is_unused).atoms
        if is_positive:
            atoms = positive_part(atoms)
        coded = CodedRows.of(x, mask, atoms, coder)
    state.layer.set_atoms(state.ranks.first(atoms))


def _find_used_atoms(rows: Rows, atoms: Tensor, coder: Coder, is_sought: Tensor) -> Tensor:
    """Which atoms the rows use. The search ends early once all that are sought have turned up."""
    is_used = torch.zeros_like(is_sought)
    for chunk in rows.chunks():
        if is_used[is_sought].all():
            break
        x, mask = chunk.load(atoms)
        is_used |= code_with(coder, x, atoms, mask).usage() > 0
    return is_used


def make_positive(state: FitState) -> None:
    """Drop the negative entries that a start, pretraining or a move may have left in the atoms."""
    state.layer.set_atoms(positive_part(state.atoms()))

"""The plans and stages of the two tasks that need no labels and give only codes."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from cdl_lightning.base.progress import bar
from cdl_lightning.base.tensors import nearest, unit_rows
from cdl_lightning.coders import OMP, code_with
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.groups import blend_copies
from cdl_lightning.dictionary.ksvd import ksvd_step, positive_part, refill
from cdl_lightning.dictionary.layer import default_sparsity
from cdl_lightning.dictionary.neighbours import Graph, best_metric
from cdl_lightning.jobs.recipe import Recipe, steps_for
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.evaluation import evaluate_reconstruction
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.state import FitState, Plan

MOST_ATOMS = 256
_ROWS_SEEN = 300 * 256
# The last passes move no atom away, so that all settle.
_PASSES, _SETTLING = 8, 2
_ROUNDS = 20


def plan_features(dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool) -> Plan:
    """NT-Xent with neighbours as positives. K-SVD would trade the features for a low error.

    Non-negative OMP's codes are for reading, so their atoms stay like the rows instead.
    """
    asked = recipe.steps is not None or recipe.asked_of_pretraining(data) or recipe.fixed
    scale = Preprocessing(centre=True, scale="columns" if data.has_mixed_units(dataset) else "none")
    augment = [Noise(0.6)] if recipe.positives == "views" else []
    data = data.filled(preprocessing=scale, augment=augment, batch_size=256)
    width = data.n_features(dataset)
    usual = min(128, len(dataset.rows) // 2, 8 * width)
    n_atoms = recipe.n_atoms or max(recipe.sparsity or 2, usual)
    sparsity, refinement = default_sparsity(2 * width, n_atoms), recipe.refinement(0)
    if isinstance(recipe.coder, OMP) and recipe.coder.non_negative and not asked:
        readable = refinement, learn_readable_atoms, revive_unused_atoms
        return Plan(data, n_atoms, sparsity, readable, evaluate_reconstruction)
    most_steps = min(1500, math.ceil(_ROWS_SEEN / data.rows_per_step))
    pretraining = Pretraining(
        temperature=0.2,
        positives="neighbours",
        pair_noise=0.0 if recipe.positives == "views" else 1.0,
        learning_rate=0.15 / math.sqrt(width),  # Centred rows bear a high rate.
    )
    steps = steps_for(len(data.split(dataset).train), data, most_steps, epochs=150)
    is_trained = not recipe.fixed and (recipe.steps != 0 or recipe.refine_iter)
    stages = (refinement, revive_unused_atoms) if is_trained else (refinement,)
    return Plan(data, n_atoms, sparsity, stages, None, pretraining, steps)


def plan_reconstruction(dataset: Dataset, data: DataOptions, recipe: Recipe, _: bool) -> Plan:
    """Mini-batch K-SVD in the input's units, so that ``codes @ atoms`` is near the rows."""
    data = data.filled(preprocessing=Preprocessing(), augment=[])
    n_rows, width = len(dataset.rows), data.n_features(dataset)
    n_atoms = recipe.n_atoms or max(recipe.sparsity or 1, min(MOST_ATOMS, 4 * width, n_rows // 4))
    batch = max(1024, n_atoms)  # Atoms that few rows use in a batch move far, and so improve fast.
    stops_early = recipe.refine_iter is None and len(data.split(dataset).held_out) > 0
    n_iter = max(1, min(round(300 * batch / n_rows), 100 if stops_early else 30))
    is_trained = not recipe.fixed and (recipe.steps or recipe.refine_iter != 0)
    refinement = recipe.refinement(n_iter, refit=True, batch_size=batch, stops_early=stops_early)
    stages = (refinement, revive_unused_atoms) if is_trained else (refinement,)
    pretraining = Pretraining(reconstruction=10.0)
    return Plan(data, n_atoms, default_sparsity(width, n_atoms), stages, None, pretraining)


def learn_readable_atoms(state: FitState) -> None:
    """Balanced K-SVD on rows that are half themselves and half their neighbours' mean.

    An atom that leads under half of its share of the rows is only a correction to others, and
    means little. It starts again from a row whose atom leads too many.
    """
    rng, atoms = state.stream("readable"), state.atoms()
    rows = state.rows.distinct().sample(rng)
    x, mask = rows.load(atoms)
    if len(rows) > 2:
        graph = Graph(best_metric(rows, state.dataset.schema.image_shape, rng)(rows))
        near = torch.from_numpy(graph.neighbours).to(x.device)
        known = 1 if mask is None else F.embedding_bag(near, mask.to(x))
        x = (x + F.embedding_bag(near, x)) / (1 + known)
    x = shortened(x if mask is None else x * mask)
    share = len(x) / len(atoms)
    for done in bar(range(_PASSES), "refinement", state.shows_progress):
        if done < _PASSES - _SETTLING:
            leaders = nearest(x, atoms, 1)[1][:, 0].cpu().numpy()
            counts = np.bincount(leaders, minlength=len(atoms))
            crowding = (counts[leaders] - share).clip(0) * x.any(1).cpu().numpy()
            weak = np.flatnonzero(counts < share / 2)[: np.count_nonzero(crowding)]
            if len(weak):
                drawn = rng.choice(len(x), len(weak), replace=False, p=crowding / crowding.sum())
                atoms = atoms.index_put((torch.from_numpy(weak),), unit_rows(x[drawn]))
        atoms, _, _, (error, _) = ksvd_step(x, atoms, state.layer.coder, mask)
        state.log("refinement_error", float(error) ** 0.5 / max(float(x.norm()), 1e-30))
    state.layer.set_atoms(state.ranks.first(blend_copies(atoms, rows)))


def revive_unused_atoms(state: FitState) -> None:
    """Goes last: afterwards some training row uses each atom, if the rows can fill them all.

    An unused atom becomes a row's residual. While it stays unused, it tries other rows, and takes
    in more of their fit. A whole row would draw others away from the atoms that were learned.
    """
    atoms, coder, rng = state.atoms(), state.layer.coder, state.stream("revival")
    sample = (rows := state.rows.distinct()).sample(rng)
    (x, mask), elsewhere = sample.load(atoms), torch.tensor(0)
    if len(sample) < len(rows) and not code_with(coder, x, atoms, mask).usage().all():
        for chunk in rows[~np.isin(rows.index, sample.index)].chunks():
            part, seen = chunk.load(atoms)
            elsewhere = elsewhere + code_with(coder, part, atoms, seen).usage()
    positive = bool((atoms >= 0).all())
    for done in range(_ROUNDS):
        codes = code_with(coder, x, atoms, mask)
        unused = codes.usage() + elsewhere == 0
        if not unused.any() or (codes.values != 0).sum() < len(atoms):
            break
        left = (x - (1 - done / _ROUNDS) * codes.decode(atoms)) * (1 if mask is None else mask)
        atoms = refill(atoms, unused, left, torch.from_numpy(rng.random(len(x))))
        atoms = positive_part(atoms) if positive else atoms
    state.layer.set_atoms(state.ranks.first(atoms))

"""A detector's ensemble: dividing the atoms among its members, and calibrating its threshold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import folds
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.dictionary.starts import data_start
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.model.model import Model
from cdl_lightning.training.evaluation import Measured, score
from cdl_lightning.training.state import FitState


def assign_to_members(
    state: FitState, sizes: Sequence[int], bags: int | Sequence[ndarray], restart: bool = True
) -> None:
    """Gives each member of an ensemble some atoms and its own bag of rows.

    Args:
        state: The fit.
        sizes: The number of atoms in each member.
        bags: The numbers of the rows that each member is fitted on; or how many to draw for it,
            which is at most half, so that each row can be held out.
        restart: Start each member from rows of its bag, instead of from the layer's atoms.
    """
    if sum(sizes) != state.layer.n_atoms:
        raise ValueError(f"a detector needs n_atoms={state.layer.n_atoms} for this start")
    rows, rng, atoms = state.rows, state.stream("bags"), state.atoms("cpu")
    if isinstance(bags, int):
        # Repeated rows are drawn as often as they stand, but must not make the bags larger.
        bags = draw_bags(rows, len(sizes), min(bags, len(rows.distinct()) // 2), rng)
    groups = torch.repeat_interleave(torch.tensor(sizes))
    state.group_rows, state.head = [rows[np.sort(bag)] for bag in bags], Detector(groups)
    if restart:
        members = zip(atoms_by_group(groups), state.group_rows, strict=True)
        state.layer.set_atoms(torch.cat([data_start(atoms[own], bag, rng) for own, bag in members]))


def draw_bags(rows: Rows, n_bags: int, size: int, rng: np.random.Generator) -> list[ndarray]:
    """Bags cut from successive shuffles, so that no row or group is in more than half of them."""
    size, bags = max(1, min(size, len(rows) // 2)), list[ndarray]()
    while len(bags) < n_bags:
        if rows.all_groups is None:
            n_cut = min(len(rows) // size, n_bags - len(bags))
            bags.extend(rng.choice(len(rows), (n_cut, size), replace=False))
        else:
            fold = folds(rows.changed(in_time_order=False), 2, rng)
            bags.extend(rng.permutation(np.flatnonzero(fold == k))[:size] for k in np.unique(fold))
    return bags[:n_bags]


def evaluate_detector(state: FitState, contamination: float, clean: bool) -> Measured:
    model, rows = state.model, state.split.train.sample(state.stream("evaluation"))
    rows = rows[~rows.raw().isnan().all(1).numpy()]
    scores, as_fitted = _unseen_scores(model, rows, state.group_rows or [])
    x = rows.load()[0]
    plain = (x - x.mean(0)).norm(dim=1).median()
    interval = median_interval(scores, len(np.unique(rows.groups)))
    result = score(rows, "median residual", np.median(scores), interval, "column means", plain)
    counts, edges = np.histogram(scores, bins=60)
    result |= {"score_counts": counts.tolist(), "score_edges": edges.tolist()}
    threshold, asked = threshold_for(scores, contamination), contamination * len(rows)
    # Tiny members hardly know their own rows. Within chance, then, flag just the share asked for.
    if not clean and abs((as_fitted > threshold).sum() - asked) <= asked**0.5:
        threshold = threshold_for(as_fitted, contamination)
    state.head = replace(model.require(Detector), threshold=threshold)
    return {"contamination": contamination, "held_out": result}


def _unseen_scores(model: Model, rows: Rows, bags: list[Rows]) -> tuple[ndarray, ndarray]:
    """And the scores by all members. Equal rows get one score, as they will in prediction."""
    head, raw = model.require(Detector), rows.raw()
    scores = torch.cat([head.member_scores(model.dictionary, *b) for b in model.blocks(raw)])
    unseen = np.stack([~np.isin(rows.groups, bag.groups) for bag in bags], 1)
    unseen |= ~unseen.any(1, keepdims=True)
    kinds = np.unique(row_hashes(raw.numpy()), return_inverse=True)[1]
    means = (scores.numpy() * unseen).sum(1) / unseen.sum(1)
    return (np.bincount(kinds, means) / np.bincount(kinds))[kinds], scores.mean(1).numpy()


def median_interval(values: ndarray, n_independent: int) -> ndarray:
    half = min(0.98 / n_independent**0.5, 0.5)
    return np.quantile(values, [0.5 - half, 0.5 + half])


def threshold_for(scores: ndarray, contamination: float) -> float:
    """Rows that tie at the quantile are flagged together if they are few, and else not at all."""
    # At this plotting position, a new row exceeds the quantile with just the asked probability.
    quantile = float(np.quantile(scores, 1 - contamination, method="weibull"))
    if (scores == quantile).sum() < 2:
        return quantile
    lower, higher = scores[scores < quantile], scores[scores > quantile]
    if 1 - len(lower) / len(scores) <= max(1.5 * contamination, 0.01):
        return (quantile + float(lower.max())) / 2
    return (quantile + float(higher.min(initial=1.2 * quantile + 1e-6))) / 2

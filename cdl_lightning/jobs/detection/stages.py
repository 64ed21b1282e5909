"""A detector's ensemble: dividing the atoms among its members, and calibrating its threshold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import folds
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.dictionary.starts import data_start
from cdl_lightning.jobs.detection.head import Detector, cells_of
from cdl_lightning.jobs.detection.relations import fit_relations
from cdl_lightning.training.evaluation import Measured, score
from cdl_lightning.training.state import FitState

# A column, and the lowest and highest of some of its values.
Segment = tuple[Any, ...]
_JUDGED_ROWS, _FEWEST_ALARMS, _LEAST_GROUP = 8000, 10, 0.01
_HANDICAP = 1.0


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
    """Finds the common values and the relations, and sets the threshold."""
    model, rows = state.model, state.split.train.sample(state.stream("evaluation"), _JUDGED_ROWS)
    rows = rows[~rows.raw().isnan().all(1).numpy()]
    raw, bags = rows.raw().double(), state.group_rows or []
    preprocessed = model.preprocess(raw)
    is_whole = (raw.nan_to_num() % 1 == 0).all(0)
    head = replace(model.require(Detector), whole_numbers=tuple(is_whole.nonzero()[:, 0].tolist()))
    unseen = np.stack([~np.isin(rows.groups, bag.groups) for bag in bags], 1)
    unseen |= ~unseen.any(1, keepdims=True)
    kinds = np.unique(row_hashes(raw.numpy()), return_inverse=True)[1]

    def alike(scores: ndarray) -> ndarray:
        """Equal rows get one score, as they will in prediction."""
        return (np.bincount(kinds, scores) / np.bincount(kinds))[kinds]

    def ensemble_scores() -> tuple[ndarray, ndarray]:
        """By the members that have not seen each row, and by all."""
        each = head.member_scores(model, raw, preprocessed).numpy()
        return alike((each * unseen).sum(1) / unseen.sum(1)), each.mean(1)

    scores, as_fitted = ensemble_scores()
    if model.preprocessor.keeps_columns and not model.schema.image_shape:
        sources, segments, common = model.preprocessor.sources, _segments(raw, contamination), []
        cells = cells_of(preprocessed, sources)
        while found := _take_the_alarms(segments, raw, scores, contamination):
            segments, common = [s for s in segments if s not in found], common + found
            median_row = cells.nanmedian(0).values.nan_to_num()
            head = replace(head, common=raw.new_tensor(common), median_row=median_row)
            scores, as_fitted = ensemble_scores()
        first = np.unique(kinds, return_index=True)[1]
        relations, errors = fit_relations(cells[first], sources, state.stream("relations"))
        if relations.centres is not None:
            intercept, slope = line = _line_between(errors.numpy(), scores)
            head = replace(head, **vars(relations), relation_line=line)
            scores = np.maximum(scores, intercept + slope * errors.numpy()[kinds])
            as_fitted = head.scores(model, raw, preprocessed).numpy()
    interval = median_interval(scores, len(np.unique(rows.groups)))
    result = score(rows, "median anomaly score", np.median(scores), interval, "", 0)
    counts, edges = np.histogram(scores, bins=60)
    result |= {"score_counts": counts.tolist(), "score_edges": edges.tolist()}
    threshold, asked = threshold_for(scores, contamination), contamination * len(rows)
    # Tiny members hardly know their own rows. Within chance, then, flag just the share asked for.
    if not clean and abs((as_fitted > threshold).sum() - asked) <= asked**0.5:
        threshold = threshold_for(as_fitted, contamination)
    state.head = replace(head, threshold=threshold)
    return {"contamination": contamination, "held_out": result}


def _segments(raw: Tensor, contamination: float) -> list[Segment]:
    """The levels and separate modes of each column that more rows hold than are to be flagged."""
    ordered, segments = np.sort(raw.numpy(), 0), []
    for column, values in enumerate(ordered.T):
        values = values[~np.isnan(values)]
        quantiles = values[:: max(1, len(values) // 200)]
        gaps = np.diff(quantiles, append=np.inf)
        near = 10 * np.median(gaps) if len(values) > 2 else 0
        ends = np.flatnonzero(gaps > near)
        for low, high in zip(quantiles[np.append(0, ends + 1)[:-1]], quantiles[ends], strict=True):
            bounds = low - near / 2, high + near / 2
            count = values.searchsorted(bounds[1], "right") - values.searchsorted(bounds[0])
            if max(contamination, _LEAST_GROUP) < count / len(raw) < 0.5:
                segments.append((column, *map(float, bounds)))
    return segments


def _take_the_alarms(
    segments: list[Segment], raw: Tensor, scores: ndarray, contamination: float
) -> list[Segment]:
    """The segments that hold the most alarms, if that is a quarter and well over their share."""
    flagged = scores >= np.quantile(scores, 1 - contamination)
    if not segments or flagged.sum() < _FEWEST_ALARMS:
        return []
    columns, low, high = np.array(segments).T
    values = raw.numpy()[:, columns.astype(int)]
    holds = (low <= values) & (values <= high)
    taken = holds[flagged].mean(0)
    taken *= taken > np.maximum(0.25, 2 * holds.mean(0))
    return [s for s, share in zip(segments, taken, strict=True) if share > 0.95 * taken.max()]


def _line_between(errors: ndarray, scores: ndarray) -> tuple[float, float]:
    """Matches the medians and 90th percentiles, and then lowers the errors by that distance."""
    (error, high_error), (usual, high) = (np.quantile(v, [0.5, 0.9]) for v in (errors, scores))
    slope = (high - usual) / max(high_error - error, 0.1)
    return float(usual - slope * error - _HANDICAP * (high - usual)), float(slope)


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

"""A detector's stages: dividing the atoms among members, and fitting the head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import in_words
from cdl_lightning.data.split import folds
from cdl_lightning.dictionary.groups import atoms_by_group, data_start
from cdl_lightning.jobs.detection.head import Detector, Ensemble, cells_of
from cdl_lightning.jobs.detection.relations import Relations, fit_relations
from cdl_lightning.training.evaluation import score
from cdl_lightning.training.state import AtomGroups, FitState, Outcome

_JUDGED_ROWS, _FEWEST_ALARMS, _LEAST_GROUP = 8000, 10, 0.01
# The share of the alarms that a group may take, if it has fewer of the rows.
_GROUP_ALARMS = 0.25
# A mode's margin, in median gaps between quantiles: if it is narrow, and if as wide as the bulk.
_REACHES = np.array([5, 100])
# By how much a relation's error must stand out more than a residual, if training is contaminated
# and if it is clean. The large members of a clean detector see mild breaks themselves.
_HANDICAPS = 0.65, 4.0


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
    rows, rng, atoms = state.rows, state.rng("bags"), state.atoms("cpu")
    if isinstance(bags, int):
        # Repeated rows are drawn as often as they stand, but must not make the bags larger.
        bags = draw_bags(rows, len(sizes), min(bags, len(rows.distinct()) // 2), rng)
    groups = torch.repeat_interleave(torch.tensor(sizes))
    member_rows = [rows[np.sort(bag)] for bag in bags]
    state.groups = AtomGroups(groups, member_rows)
    if restart:
        members = zip(atoms_by_group(groups), member_rows, strict=True)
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


def fit_detector(state: FitState, share: float, clean: bool) -> Outcome:
    """The final stage: fit the relations, discount large groups, and set the threshold."""
    assert state.groups is not None and state.groups.bags is not None
    model, rows = state.model, state.split.train.sample(state.rng("evaluation"), _JUDGED_ROWS)
    rows = rows[~rows.raw().isnan().all(1).numpy()]
    raw, ensemble = rows.raw().double(), Ensemble(groups=state.groups.of_atom)
    preprocessed, is_whole = model.preprocess(raw), (raw.nan_to_num() % 1 == 0).all(0)
    relations, line, discounts = Relations(), (0.0, 0.0), None
    # Each row is scored by the members that have not seen it, and equal rows get one score.
    unseen = np.stack([~np.isin(rows.groups, bag.groups) for bag in state.groups.bags], 1)
    unseen |= ~unseen.any(1, keepdims=True)
    kinds = np.unique(row_hashes(raw.numpy()), return_inverse=True)[1]
    scores = np.average(ensemble.member_scores(model, raw, preprocessed), 1, unseen)
    scores = (np.bincount(kinds, scores) / np.bincount(kinds))[kinds]
    if model.preprocessor.keeps_columns and not model.schema.image_shape:
        # Rows count as often as they stand, over the number of copies that is usual.
        order, step = kinds.argsort(), int(rows.usual_repeats())
        sources = model.preprocessor.sources
        cells, kinds = cells_of(preprocessed, sources)[order[::step]], order.argsort() // step
        relations, errors = fit_relations(cells, sources, state.rng("relations"))
        if relations.centres is not None:
            intercept, slope = line = _line_between(errors.numpy(), scores, _HANDICAPS[clean])
            scores = np.maximum(scores, intercept + slope * errors.numpy()[kinds])
        discounts, scores = _discounted(raw.numpy(), scores, share)
    head = Detector(
        groups=ensemble.groups,
        **vars(relations),
        relation_line=line,
        discounts=discounts,
        whole_numbers=tuple(is_whole.nonzero()[:, 0].tolist()),
        threshold=0.0,  # At 0, discounts apply in full.
    )
    interval = median_interval(scores, len(np.unique(rows.groups)))
    result = score(rows, "median anomaly score", np.median(scores), interval, "", 0)
    counts, edges = np.histogram(scores, bins=60)
    result |= {"score_counts": counts.tolist(), "score_edges": edges.tolist()}
    threshold, asked = threshold_for(scores, share), share * len(rows)
    # Tiny members hardly know their own rows. Within chance, then, flag just the share asked for.
    as_fitted = scores if clean else head.scores(model, raw, preprocessed).numpy()
    if abs((as_fitted > threshold).sum() - asked) <= asked**0.5:
        threshold = threshold_for(as_fitted, share)
    state.head = replace(head, threshold=threshold)
    chosen = {}
    for c, low, high, _ in () if head.discounts is None else head.discounts.tolist():
        usual = in_words(model.schema, int(c), round((low + high) / 2, 3))
        chosen[f"large group, by {model.schema.title_of(int(c))}"] = f"around {usual}"
    return Outcome(chosen=chosen, measured={"contamination": share, "held_out": result})


def _modes(raw: ndarray, least: float) -> Iterator[tuple[int, float, float]]:
    """Each level or separate mode that holds ``least`` to half of the rows: column, low, high."""
    for column, values in enumerate(np.sort(raw, 0).T):
        values = values[~np.isnan(values)]
        gaps = np.diff(quantiles := values[:: max(1, len(values) // 200)], append=np.inf)
        for reach in np.unique(_REACHES * np.median(gaps)) if len(gaps) > 2 else ():
            ends = np.flatnonzero(gaps > 2 * reach)
            lows, highs = quantiles[np.append(0, ends[:-1] + 1)] - reach, quantiles[ends] + reach
            shares = (values.searchsorted(highs, "right") - values.searchsorted(lows)) / len(raw)
            for mode in np.flatnonzero((least < shares) & (shares < 0.5)):
                yield column, lows[mode], highs[mode]


def _discounted(raw: ndarray, scores: ndarray, share: float) -> tuple[Tensor | None, ndarray]:
    """Lowers the scores of a mode with more rows than are to be flagged, if it takes the alarms."""
    modes, n_alarms = list(_modes(raw, max(share, _LEAST_GROUP))), share * len(raw)
    found: list[tuple] = []
    holds = np.array([(low <= raw[:, c]) & (raw[:, c] <= high) for c, low, high in modes])
    for _ in range(8 if modes and n_alarms >= _FEWEST_ALARMS else 0):
        allowed = np.maximum(2.4 * holds.mean(1), _GROUP_ALARMS)
        excess = holds[:, scores >= np.quantile(scores, 1 - share)].mean(1) / allowed
        if excess[worst := excess.argmax()] < 1.15:
            break
        own, quota = holds[worst], allowed[worst] * n_alarms
        others = np.sort(scores[~own])[-max(int(n_alarms - quota), 1)]
        factor = min(others / np.sort(scores[own])[-int(quota) - 1], 0.99)
        scores, found = np.where(own, factor * scores, scores), [*found, (*modes[worst], factor)]
    return torch.tensor(found, dtype=torch.float64) if found else None, scores


def _line_between(errors: ndarray, scores: ndarray, handicap: float) -> tuple[float, float]:
    """Matches the medians and 90th percentiles, less ``handicap`` times their distance."""
    (error, high_error), (usual, high) = (np.quantile(v, [0.5, 0.9]) for v in (errors, scores))
    slope = (high - usual) / max(high_error - error, 0.1)
    return float(usual - slope * error - handicap * (high - usual)), float(slope)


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

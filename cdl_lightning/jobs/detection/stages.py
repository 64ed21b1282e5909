"""A detector's stages: dividing the atoms among members, and fitting the head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.preprocessing.categories import Categories
from cdl_lightning.data.preprocessing.table_steps import Deviations
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema, in_words
from cdl_lightning.data.split import folds
from cdl_lightning.dictionary.groups import Group, atoms_by_group, data_start
from cdl_lightning.jobs.detection.ensemble import Ensemble
from cdl_lightning.jobs.detection.head import Detector, fault_code_cells
from cdl_lightning.jobs.detection.minorities import (
    discount_minorities,
    one_hot_columns,
    pack_discounts,
    unpack_discounts,
)
from cdl_lightning.jobs.detection.relations import FittedRelations, fit_relations, relation_inputs
from cdl_lightning.model.body import Chunk, ModelBody
from cdl_lightning.report.summary import ANOMALY_MEASURE
from cdl_lightning.training.evaluation import Measured, kind_of_split
from cdl_lightning.training.state import AtomGroups, FitState, Outcome

_CALIBRATION_ROWS = 8000
_HISTOGRAM_BINS = 60
# This share of contaminated rows, which a first ensemble scores highest, is in no final bag.
_UNUSUAL_SHARE = 0.2
# However many rows hold a fault's code, the others get this share of the alarms that were asked.
_LEAST_ALARM_SHARE = 0.5
# If more rows than this hold a code, too few would be left to calibrate on without them.
_MOST_FAULTY_SHARE = 0.9

# A row is normal if any clean bag has one like it, so the members' lowest scores count most.
_CLEAN_POWER = -4.0

# A relation's score is lowered by this many times the distance from the ensemble's median score to
# its 90th percentile. The large members of a clean detector see mild breaks themselves.
_CONTAMINATED_HANDICAP = 0.55
_CLEAN_HANDICAP = 4.0
# The distance from the relations' median error to their 90th percentile counts as at least this.
_LEAST_ERROR_SPREAD = 0.1

# Rows that tie at the threshold are flagged if the alarms then are at most this multiple of the
# share that was asked for,
_MOST_TIED_EXCESS = 1.5
# or at most this share of the rows.
_HARMLESS_ALARM_SHARE = 0.01
# Where no score is above a tie, the next score counts as this multiple of the tied one.
_HEADROOM = 1.2


def assign_to_members(
    state: FitState, sizes: Sequence[int], bags: int | Sequence[ndarray], restart: bool = True
) -> None:
    """Give each member of an ensemble some atoms and its own bag of rows.

    Args:
        state: The fit.
        sizes: The number of atoms in each member.
        bags: The positions of the rows that each member is fitted on; or how many to draw for it,
            which is cut to half of the rows, so that each row can be held out.
        restart: Start each member from rows of its bag, instead of from the layer's atoms.
    """
    if sum(sizes) != state.layer.n_atoms:
        raise ValueError(f"a detector needs n_atoms={state.layer.n_atoms} for this start")
    rng = state.rng("bags")
    if isinstance(bags, int):
        bags = _draw_bags(state.rows, len(sizes), _largest_bag(state.rows, bags), rng)
    member_of_atom = torch.repeat_interleave(torch.tensor(sizes))
    bag_rows = [state.rows[np.sort(bag)] for bag in bags]
    state.groups = AtomGroups(member_of_atom, bag_rows)

    if restart:
        members = list(map(Group, atoms_by_group(member_of_atom), bag_rows))
        state.layer.set_atoms(data_start(state.atoms("cpu"), members, rng))


def redraw_from_usual_rows(state: FitState, bag_size: int, restart: bool) -> None:
    """Give each member a new bag, without the rows that the present members score highest.

    Anomalies that are alike would otherwise win atoms of their own.
    """
    assert state.groups is not None
    rng = state.rng("usual rows")
    rows = state.rows
    positions = np.sort(rng.choice(len(rows), min(len(rows), _CALIBRATION_ROWS), replace=False))
    ensemble = Ensemble(groups=state.groups.of_atom)
    model = state.model
    chunks = model.chunks(model.block_of(rows[positions]))
    scores = torch.cat([ensemble.member_scores(model, chunk).mean(1) for chunk in chunks]).numpy()
    usual = positions[scores <= np.quantile(scores, 1 - _UNUSUAL_SHARE)]

    sizes = state.groups.of_atom.bincount().tolist()
    bags = _draw_bags(rows[usual], len(sizes), _largest_bag(rows[usual], bag_size), rng)
    assign_to_members(state, sizes, [usual[bag] for bag in bags], restart)


def _largest_bag(rows: Rows, size: int) -> int:
    """Repeated rows are drawn as often as they occur, but must not make the bags larger."""
    return max(1, min(size, len(rows.distinct()) // 2))


def _draw_bags(rows: Rows, n_bags: int, size: int, rng: np.random.Generator) -> list[ndarray]:
    """Bags cut from successive shuffles, so that no row or group is in more than half of them."""
    bags: list[ndarray] = []
    while len(bags) < n_bags:
        if rows.all_groups is None:
            n_disjoint_bags = min(len(rows) // size, n_bags - len(bags))
            bags.extend(rng.choice(len(rows), (n_disjoint_bags, size), replace=False))
        else:
            half_of_row = folds(rows.changed(in_time_order=False), n_folds=2, rng=rng)
            for half in np.unique(half_of_row):
                positions = np.flatnonzero(half_of_row == half)
                bags.append(rng.permutation(positions)[:size])
    return bags[:n_bags]


class _Sample(NamedTuple):
    """The training rows on which the head is calibrated."""

    rows: Rows
    chunk: Chunk
    """Their values."""
    value_ids: ndarray
    """For each row, a number from 0 that it shares with just the rows that equal it."""


class _Scored(NamedTuple):
    """A head that is partly fitted, and its out-of-bag scores of the sample."""

    head: Detector
    scores: ndarray


def fit_detector(state: FitState, contamination: float, is_clean: bool) -> Outcome:
    """The final stage: fit the relations, discount large minorities, and set the threshold.

    Args:
        state: The fit, whose members have been trained.
        contamination: The share of the rows to flag.
        is_clean: Whether the training rows are all normal.
    """
    assert state.groups is not None and state.groups.bags is not None
    model = state.model
    sample, faulty_share = _calibration_sample(state, model)
    # Rows with a fault's code use up the alarms that were asked for, but not all of them.
    alarm_share = max(contamination - faulty_share, _LEAST_ALARM_SHARE * contamination)
    head = Detector(
        groups=state.groups.of_atom,
        whole_numbers=_whole_number_columns(sample.chunk),
        power=_CLEAN_POWER if is_clean else 1.0,
        threshold=0.0,  # Until the threshold is set, discounts apply in full.
    )
    scores = _out_of_bag_scores(head, model, sample, state.groups.bags)

    is_table = model.preprocessor.keeps_columns and not model.schema.image_shape
    if is_table:
        fitted = _fit_sample_relations(model, sample, state.rng("relations"))
        head, scores = _with_relations(head, scores, fitted, is_clean)
        raw = sample.chunk.raw.numpy()
        categories = [*model.schema.categories, *one_hot_columns(raw)]
        discounts, scores = discount_minorities(raw, categories, scores, alarm_share)
        head = replace(head, discounts=pack_discounts(discounts))

    threshold = threshold_for(scores, alarm_share)
    if not is_clean:
        training_scores = head.scores(model, sample.chunk).numpy()
        threshold = _tuned_to_training(threshold, training_scores, alarm_share)
    state.head = replace(head, threshold=threshold)

    held_out = _describe_scores(scores, sample.rows)
    return Outcome(
        chosen=_describe_minorities(head, model.schema),
        measured={"contamination": contamination, "held_out": held_out},
        notes=tuple(_notes(head, model, faulty_share)),
    )


def _calibration_sample(state: FitState, model: ModelBody) -> tuple[_Sample, float]:
    """A sample of the training rows that have values and no fault's code; and the codes' share."""
    rows = state.split.train.sample(state.rng("evaluation"), _CALIBRATION_ROWS)
    raw = rows.raw()
    is_faulty = fault_code_cells(model, raw).any(1).numpy()
    is_usable = ~raw.isnan().all(1).numpy()
    if is_faulty.mean() < _MOST_FAULTY_SHARE:
        is_usable &= ~is_faulty
    rows = rows[is_usable]
    raw = rows.raw().double()
    _, value_ids = np.unique(row_hashes(raw.numpy()), return_inverse=True)
    return _Sample(rows, Chunk(raw, model.preprocess(raw)), value_ids), float(is_faulty.mean())


def _whole_number_columns(chunk: Chunk) -> tuple[int, ...]:
    has_no_fractions = (chunk.raw.nan_to_num() % 1 == 0).all(0)
    return tuple(np.flatnonzero(has_no_fractions.numpy()).tolist())


def _out_of_bag_scores(
    ensemble: Ensemble, model: ModelBody, sample: _Sample, bags: list[Rows]
) -> ndarray:
    """Each row's mean score by the members whose bags hold neither it nor a row of its group.

    A row that is in every bag is scored by all members. Equal rows get the mean of their scores,
    since they will also tie when they come as new rows.
    """
    is_out_of_bag = _is_out_of_bag(sample.rows, bags)
    is_in_every_bag = ~is_out_of_bag.any(1, keepdims=True)
    is_counted = torch.from_numpy(is_out_of_bag | is_in_every_bag)
    scores = ensemble.combined(ensemble.member_scores(model, sample.chunk), is_counted).numpy()

    mean_by_value = np.bincount(sample.value_ids, weights=scores) / np.bincount(sample.value_ids)
    return mean_by_value[sample.value_ids]


def _is_out_of_bag(rows: Rows, bags: list[Rows]) -> ndarray:
    """(rows, bags): whether the bag holds no row of that row's group."""
    groups, group_of_row = np.unique(rows.groups, return_inverse=True)
    lacks_group = np.ones((len(groups), len(bags)), bool)
    for member, bag in enumerate(bags):
        places = np.searchsorted(groups, bag.groups).clip(max=len(groups) - 1)
        is_among_rows = groups[places] == bag.groups
        lacks_group[places[is_among_rows], member] = False
    return lacks_group[group_of_row]


def _fit_sample_relations(
    model: ModelBody, sample: _Sample, rng: np.random.Generator
) -> FittedRelations:
    """Fit the relations so that repeating every row of a table changes nothing.

    If rows usually occur r times, they are sorted so that copies are adjacent, and only every r-th
    is fitted. Each row then gets the error of the last fitted row up to it in that order.
    """
    repeats = int(sample.rows.usual_repeats())
    order = sample.value_ids.argsort()
    sources = model.preprocessor.sources
    x = relation_inputs(sample.chunk.preprocessed, sources)
    relations, worst_errors = fit_relations(x[order[::repeats]], sources, rng)

    position_in_order = order.argsort()
    representatives = position_in_order // repeats
    return FittedRelations(relations, worst_errors[representatives])


def _with_relations(
    head: Detector, scores: ndarray, fitted: FittedRelations, is_clean: bool
) -> _Scored:
    """Give the head the relations, and raise each row's score to that of its worst relation."""
    if not fitted.relations.has_relations:
        return _Scored(head, scores)
    errors = fitted.worst_errors.numpy()
    handicap = _CLEAN_HANDICAP if is_clean else _CONTAMINATED_HANDICAP
    intercept, slope = _line_from_errors_to_scores(errors, scores, handicap)
    head = replace(head, relation_line=(intercept, slope), **vars(fitted.relations))
    return _Scored(head, np.maximum(scores, intercept + slope * errors))


def _line_from_errors_to_scores(
    errors: ndarray, scores: ndarray, handicap: float
) -> tuple[float, float]:
    """The intercept and slope that map the errors' median and 90th percentile to the scores'.

    The line is then lowered by ``handicap`` times the distance between those two scores.
    """
    median_error, high_error = np.quantile(errors, [0.5, 0.9])
    median_score, high_score = np.quantile(scores, [0.5, 0.9])
    score_spread = high_score - median_score
    slope = score_spread / max(high_error - median_error, _LEAST_ERROR_SPREAD)
    intercept = median_score - slope * median_error - handicap * score_spread
    return float(intercept), float(slope)


def threshold_for(scores: ndarray, contamination: float) -> float:
    """The score that a share ``contamination`` of rows like these will exceed.

    Rows that tie at that quantile are flagged together if they are few, and else not at all. The
    threshold then lies halfway between their score and the next one below or above it.
    """
    # At this plotting position, a new row exceeds the quantile with just the asked probability.
    quantile = float(np.quantile(scores, 1 - contamination, method="weibull"))
    n_tied = (scores == quantile).sum()
    if n_tied < 2:
        return quantile

    lower_scores = scores[scores < quantile]
    alarm_share_with_ties = 1 - len(lower_scores) / len(scores)
    if alarm_share_with_ties <= max(_MOST_TIED_EXCESS * contamination, _HARMLESS_ALARM_SHARE):
        return (quantile + float(lower_scores.max())) / 2
    next_higher = scores[scores > quantile].min(initial=_HEADROOM * quantile + 1e-6)
    return (quantile + float(next_higher)) / 2


def _tuned_to_training(threshold: float, training_scores: ndarray, contamination: float) -> float:
    """Move the threshold to flag just the asked share of the training rows, if chance allows.

    Tiny members fit their own rows hardly better than others. So a count of alarms that is within
    a standard deviation of the asked one is taken to differ from it only by sampling error.
    """
    n_asked = contamination * len(training_scores)
    n_flagged = (training_scores > threshold).sum()
    if abs(n_flagged - n_asked) <= n_asked**0.5:
        return threshold_for(training_scores, contamination)
    return threshold


def _describe_scores(scores: ndarray, rows: Rows) -> Measured:
    """For the summary: the median score with its 95% interval, and a histogram of the scores."""
    # The share of n independent rows that lie below the true median has a standard deviation of
    # 0.5 / sqrt(n), and the interval spans 1.96 of those on each side.
    n_independent = len(np.unique(rows.groups))
    half_width = min(0.98 / n_independent**0.5, 0.5)
    median = {
        "rows": len(rows.distinct()),
        "split": kind_of_split(rows),
        "measure": ANOMALY_MEASURE,
        "value": float(np.median(scores)),
        "interval": np.quantile(scores, [0.5 - half_width, 0.5 + half_width]).tolist(),
    }
    counts, edges = np.histogram(scores, bins=_HISTOGRAM_BINS)
    return median | {"score_counts": counts.tolist(), "score_edges": edges.tolist()}


def _describe_minorities(head: Detector, schema: Schema) -> dict[str, str]:
    """For the summary: the column and the level of each discounted minority."""
    descriptions = {}
    for mode, _ in unpack_discounts(head.discounts):
        level = in_words(schema, mode.column, mode.low)
        descriptions[f"large group, by {schema.title_of(mode.column)}"] = str(level)
    return descriptions


def _notes(head: Detector, model: ModelBody, faulty_share: float) -> Iterator[str]:
    """Say which values are always flagged, and which count for less."""
    schema = model.schema
    deviations = model.preprocessor.find(Deviations)
    if deviations is not None and deviations.fault_codes:
        codes = [
            f"{code:.10g} in {schema.title_of(place)!r}" for place, code in deviations.fault_codes
        ]
        yield (
            f"These values look like codes of faults: {', '.join(codes)}. The {faulty_share:.1%} "
            "of the rows that hold one are always flagged, beside the most unusual of the others."
        )
    categories = model.preprocessor.find(Categories)
    identifiers = set(deviations.numeric_ids if deviations else ())
    identifiers.update(categories.identifiers if categories else ())
    if identifiers:
        names = ", ".join(repr(schema.title_of(place)) for place in sorted(identifiers))
        yield f"These columns are ids or names, so only an unseen name counts in them: {names}."
    for mode, _ in unpack_discounts(head.discounts):
        level = in_words(schema, mode.column, mode.low)
        yield (
            f"The rows whose {schema.title_of(mode.column)!r} is {level!r} would take most of the "
            "alarms, so their scores are discounted."
        )

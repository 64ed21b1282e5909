"""The stages that fit a classifier of sequences by ridge regression, and that score it."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.data.labels import stratified
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import folds, kind_of_split
from cdl_lightning.jobs.sequences.features import (
    SequenceFeatures,
    fit_features,
    standardised_features,
)
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.jobs.sequences.ridge import (
    Regression,
    Solver,
    averaged_regression,
    mean_candidate,
    mean_regression,
)
from cdl_lightning.jobs.sequences.windows import Scales
from cdl_lightning.jobs.tables.head import centred_one_hot
from cdl_lightning.training.evaluation import (
    accuracy_interval,
    classifier_score,
    evaluate_classifier,
)
from cdl_lightning.training.state import FitState, Outcome

# The time of a regression is cubic in its samples. More than this many are dealt into parts, whose
# regressions are averaged.
_MAX_SAMPLES_AT_ONCE = 2500
# Comparing the candidates takes four eigendecompositions, so it is done on about this many samples
# at most. A larger part is then solved once, for the mean candidate.
_MAX_COMPARED_SAMPLES = 700
# Up to this many groups, the score comes from leaving out each in turn.
_MAX_GROUPS_IN_TURN = 30


class _Regressions(NamedTuple):
    of_training: Regression
    of_everything: Regression
    """That of the training and the held-out samples."""


def fit_ridge(state: FitState, scales: Scales) -> Outcome:
    """Fit the head on the labelled samples. A refit keeps its features and its calibration."""
    extractor = fit_features(state, scales)
    of_everything = None
    if len(state.split.everything.labelled()) > _MAX_SAMPLES_AT_ONCE:
        regression, of_everything = _regressions_by_parts(state, extractor)
    else:
        regression = _ridge_regression(state, extractor)
    state.head = SequenceHead(
        **vars(extractor),
        classes=state.classes(),
        coefficients=state.ranks.first(regression.coefficients),
        intercept=state.ranks.first(regression.intercept),
    )
    notes = extractor.notes_on(state.split.everything)
    refit = partial(_refit_ridge, regression=of_everything)
    return Outcome(notes=tuple(notes), asks_for_refit=True, refit=refit)


def _refit_ridge(state: FitState, regression: Regression | None) -> None:
    """Give the head the regression of all samples, which is fitted now unless it is known."""
    assert isinstance(state.head, SequenceHead)
    coefficients, intercept = regression or _ridge_regression(state, state.head)
    state.head = replace(
        state.head,
        coefficients=state.ranks.first(coefficients),
        intercept=state.ranks.first(intercept),
    )


def score_by_groups(state: FitState) -> Outcome:
    """The final stage. Where groups are few, each is left out in turn to give the score.

    The held-out samples would then be of one or two speakers, who say little about the next. The
    interval is that of one new group.
    """
    outcome = evaluate_classifier(state)
    rows = state.split.everything.labelled()
    n_groups = len(np.unique(rows.groups))
    has_few_groups = kind_of_split(rows) == "groups" and n_groups <= _MAX_GROUPS_IN_TURN
    if not has_few_groups or not outcome.measured or len(rows) > _MAX_SAMPLES_AT_ONCE:
        return outcome

    head = state.head
    assert isinstance(head, SequenceHead) and head.offsets is not None
    logits = _logits_without_own_group(head, rows, len(head.classes), state.rng("compared"))
    probabilities = (logits / head.temperature + head.offsets).softmax(1)
    result = classifier_score(state, rows, probabilities.numpy(), baselines={})
    is_correct = probabilities.argmax(1).numpy() == rows.targets
    interval = accuracy_interval(is_correct, rows, rows.weights, of_one_group=True)
    return Outcome(measured={"held_out": result | {"interval": list(interval)}})


def _logits_without_own_group(
    extractor: SequenceFeatures, rows: Rows, n_classes: int, rng: np.random.Generator
) -> Tensor:
    """Each sample's logits by the regression on all other groups.

    With G the inverse of the system, a group g that is left out has the residuals
    ``inv(G[g, g]) @ (G @ targets)[g]``.
    """
    blocks = standardised_features(extractor, rows).blocks
    targets, class_shares = centred_one_hot(rows.targets, n_classes)
    system = mean_candidate(blocks, targets, _compared_samples(rows, rng)).system(blocks)
    inverse = torch.linalg.inv(system)
    duals = inverse @ targets.double()

    logits = targets.double() + class_shares
    for group in np.unique(rows.groups):
        is_member = torch.from_numpy(rows.groups == group)
        logits[is_member] -= torch.linalg.solve(inverse[is_member][:, is_member], duals[is_member])
    return logits


def _ridge_regression(state: FitState, extractor: SequenceFeatures) -> Regression:
    """Ridge regression from the raw features to one-hot labels, solved in the dual."""
    rows = state.rows.labelled()
    features = standardised_features(extractor, rows)
    targets, class_shares = centred_one_hot(rows.targets, len(state.classes()))
    if len(rows) <= _MAX_COMPARED_SAMPLES:
        return averaged_regression(features, targets, class_shares)

    compared = _compared_samples(rows, state.rng("compared"))
    candidate = mean_candidate(features.blocks, targets, compared)
    solver = Solver(features, candidate, targets, class_shares)
    return solver.regression(torch.arange(len(rows)))


def _regressions_by_parts(state: FitState, extractor: SequenceFeatures) -> _Regressions:
    """The means of the regressions on parts of the samples, without and with the held-out ones.

    The two share each part's features and Gram matrix, which take most of the time. Of a held-out
    sample, only its share in the features' means and deviations reaches the first. The candidates
    are compared once, in the part with the most training samples.
    """
    rows = state.split.everything.labelled()
    is_training = np.isin(rows.index, state.rows.index)
    part_of_row = folds(rows, math.ceil(len(rows) / _MAX_SAMPLES_AT_ONCE), state.rng("parts"))
    n_training = np.bincount(part_of_row, weights=is_training)

    candidate = None
    of_training = []
    of_everything = []
    for number in sorted(np.unique(part_of_row), key=lambda number: -n_training[number]):
        part = rows[part_of_row == number]
        training = torch.from_numpy(np.flatnonzero(is_training[part_of_row == number]))
        features = standardised_features(extractor, part)
        targets, class_shares = centred_one_hot(part.targets, len(state.classes()))
        if candidate is None:
            compared = training[_compared_samples(part[training.numpy()], state.rng("compared"))]
            candidate = mean_candidate(features.blocks, targets, compared)
        solver = Solver(features, candidate, targets, class_shares)
        of_everything.append(solver.regression(torch.arange(len(part))))
        if len(training):
            of_training.append(solver.regression(training))
        del features, solver  # Only one part's are held at a time.
    return _Regressions(mean_regression(of_training), mean_regression(of_everything))


def _compared_samples(rows: Rows, rng: np.random.Generator) -> Tensor:
    if len(rows) <= _MAX_COMPARED_SAMPLES:
        return torch.arange(len(rows))
    share = _MAX_COMPARED_SAMPLES / len(rows)
    return torch.from_numpy(stratified(rows.targets, share, rng, min_per_class=2))

"""The stage that fits a classifier of sequences, by ridge regression on their features."""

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
    StandardisedFeatures,
    fit_features,
    standardised_features,
)
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.jobs.sequences.windows import Scales
from cdl_lightning.jobs.tables.head import centred_one_hot
from cdl_lightning.training.evaluation import (
    accuracy_interval,
    classifier_score,
    evaluate_classifier,
)
from cdl_lightning.training.state import FitState, Outcome

# Each row is a candidate weighting of the blocks, which are in the order of ``FeatureBlocks``.
# The first row cares least about when a pattern occurs, and the last cares most.
_BLOCK_WEIGHTS = torch.tensor(
    [
        [1, 2, 1, 0.2, 0.4, 0.1, 0.1],
        [1, 2, 1, 1.0, 2.0, 0.5, 0.5],
        [0.3, 0.6, 0.3, 1.0, 2.0, 2.0, 2.0],
        [0.3, 0.6, 0.3, 0.3, 0.6, 4.0, 4.0],
    ]
)
_PENALTIES = torch.tensor([0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0])
# The time of a regression is cubic in its samples. More than this many are dealt into parts, whose
# regressions are averaged.
_MAX_SAMPLES_AT_ONCE = 2500
# Comparing the candidates takes four eigendecompositions, so it is done on about this many samples
# at most. A larger part is then solved once, for the mean candidate.
_MAX_COMPARED_SAMPLES = 700
# Up to this many groups, the score comes from leaving out each in turn.
_MAX_GROUPS_IN_TURN = 30
# A Gram matrix is computed in strips of this many rows, so that one triangle is nearly enough.
_GRAM_STRIP_ROWS = 256


class _Regression(NamedTuple):
    """It predicts one-hot labels as ``features @ coefficients + intercept``."""

    coefficients: Tensor
    intercept: Tensor


class _Regressions(NamedTuple):
    of_training: _Regression
    of_everything: _Regression
    """That of the training and the held-out samples."""


class _DualSolutions(NamedTuple):
    """Kernel ridge regressions, one for each penalty."""

    duals: Tensor
    """The dual coefficients, (penalties, samples, classes)."""
    errors: Tensor
    """The sums of squared leave-one-out errors, (penalties,)."""


class _MeanCandidate(NamedTuple):
    """One weighting of the blocks, and one penalty."""

    block_weights: Tensor
    penalty: Tensor

    def system(self, blocks: list[Tensor]) -> Tensor:
        """The weighted sum of the blocks' Gram matrices, with the penalty on its diagonal."""
        system = _weighted_gram(blocks, self.block_weights).double()
        system.diagonal().add_(self.penalty)
        return system


class _Candidates(NamedTuple):
    """The regressions for every weighting of the blocks with every penalty."""

    duals: Tensor
    """(weightings, penalties, samples, classes)."""
    shares: Tensor
    """(weightings, penalties): in proportion to ``(leave-one-out error) ** (-samples / 4)``."""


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


def _refit_ridge(state: FitState, regression: _Regression | None) -> None:
    """Give the head the regression of all samples, which is fitted now unless it is known."""
    assert isinstance(state.head, SequenceHead)
    coefficients, intercept = regression or _ridge_regression(state, state.head)
    first = state.ranks.first
    state.head = replace(state.head, coefficients=first(coefficients), intercept=first(intercept))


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
    system = _mean_candidate(blocks, targets, _compared_samples(rows, rng)).system(blocks)
    inverse = torch.linalg.inv(system + 1)  # The 1 stands for an intercept.
    duals = inverse @ targets.double()

    logits = targets.double() + class_shares
    for group in np.unique(rows.groups):
        is_member = torch.from_numpy(rows.groups == group)
        logits[is_member] -= torch.linalg.solve(inverse[is_member][:, is_member], duals[is_member])
    return logits


def _ridge_regression(state: FitState, extractor: SequenceFeatures) -> _Regression:
    """Ridge regression from the raw features to one-hot labels, solved in the dual."""
    rows = state.rows.labelled()
    features = standardised_features(extractor, rows)
    targets, class_shares = centred_one_hot(rows.targets, len(state.classes()))
    if len(rows) <= _MAX_COMPARED_SAMPLES:
        duals = _averaged_duals(_block_grams(features.blocks), targets)
        return _regression_of_duals(features, duals, class_shares)

    compared = _compared_samples(rows, state.rng("compared"))
    candidate = _mean_candidate(features.blocks, targets, compared)
    solver = _Solver(features, candidate, targets, class_shares)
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
            candidate = _mean_candidate(features.blocks, targets, compared)
        solver = _Solver(features, candidate, targets, class_shares)
        of_everything.append(solver.regression(torch.arange(len(part))))
        if len(training):
            of_training.append(solver.regression(training))
        del features, solver  # Only one part's are held at a time.
    return _Regressions(_mean_of(of_training), _mean_of(of_everything))


def _mean_of(regressions: list[_Regression]) -> _Regression:
    coefficients = torch.stack([regression.coefficients for regression in regressions]).mean(0)
    intercept = torch.stack([regression.intercept for regression in regressions]).mean(0)
    return _Regression(coefficients, intercept)


class _Solver:
    """Solves one candidate's regression on any of the samples, from one Gram matrix of them all."""

    def __init__(
        self,
        features: StandardisedFeatures,
        candidate: _MeanCandidate,
        targets: Tensor,
        class_shares: Tensor,
    ) -> None:
        self._features = features
        self._block_weights = candidate.block_weights
        self._system = candidate.system(features.blocks) + 1  # The 1 stands for an intercept.
        self._targets = targets.double()
        self._class_shares = class_shares

    def regression(self, samples: Tensor) -> _Regression:
        system = self._system[samples][:, samples]
        duals = torch.zeros(self._targets.shape)
        # Rounding can leave the kernel slightly indefinite, which would break a Cholesky factor.
        duals[samples] = torch.linalg.solve(system, self._targets[samples]).float()
        by_block = self._block_weights[:, None, None] * duals
        return _regression_of_duals(self._features, by_block, self._class_shares + duals.sum(0))


def _regression_of_duals(
    features: StandardisedFeatures, duals: Tensor, offsets: Tensor
) -> _Regression:
    """From each block's dual coefficients, and the prediction for the mean sample."""
    # This reads each block along its rows, which is several times as fast as block.T @ dual.
    by_block = [(dual.T @ block).T for block, dual in zip(features.blocks, duals, strict=True)]
    coefficients = torch.cat(by_block)
    coefficients /= features.divisors[:, None]  # This undoes the standardisation.
    intercept = offsets - features.mean.double() @ coefficients.double()
    return _Regression(coefficients, intercept)


def _block_grams(blocks: list[Tensor]) -> Tensor:
    return torch.stack([block @ block.T for block in blocks])


def _averaged_duals(grams: Tensor, targets: Tensor) -> Tensor:
    """Each block's dual coefficients, (blocks, samples, classes), averaged over the candidates."""
    duals, shares = _candidates(grams, targets)
    # The axes are weightings, penalties, blocks, samples and classes.
    return torch.einsum("wp,wb,wpsc->bsc", shares, _BLOCK_WEIGHTS, duals)


def _compared_samples(rows: Rows, rng: np.random.Generator) -> Tensor:
    if len(rows) <= _MAX_COMPARED_SAMPLES:
        return torch.arange(len(rows))
    return torch.from_numpy(stratified(rows.targets, _MAX_COMPARED_SAMPLES / len(rows), rng, 2))


def _mean_candidate(blocks: list[Tensor], targets: Tensor, compared: Tensor) -> _MeanCandidate:
    """The candidates' mean on the ``compared`` samples."""
    grams = _block_grams([block[compared] for block in blocks])
    shares = _candidates(grams, targets[compared]).shares
    block_weights = shares.sum(1) @ _BLOCK_WEIGHTS
    penalty = (shares.sum(0) @ _PENALTIES.log()).exp()
    return _MeanCandidate(block_weights, penalty)


def _weighted_gram(blocks: list[Tensor], weights: Tensor) -> Tensor:
    """The sum of ``weight * block @ block.T``."""
    n_samples = len(blocks[0])
    upper = torch.zeros(n_samples, n_samples)
    for start in range(0, n_samples, _GRAM_STRIP_ROWS):
        strip = slice(start, start + _GRAM_STRIP_ROWS)
        for block, weight in zip(blocks, weights.tolist(), strict=True):
            upper[strip, start:].addmm_(block[strip], block[start:].T, alpha=weight)
    return upper.triu() + upper.triu(1).T


def _candidates(grams: Tensor, targets: Tensor) -> _Candidates:
    solutions = []
    for block_weights in _BLOCK_WEIGHTS:
        kernel = torch.tensordot(block_weights, grams, 1) + 1  # The 1 stands for an intercept.
        solutions.append(_solve_for_each_penalty(kernel, targets))
    duals = torch.stack([solution.duals for solution in solutions])
    errors = torch.cat([solution.errors for solution in solutions])

    log_shares = -len(targets) / 4 * errors.log()
    shares = log_shares.softmax(0).view(len(_BLOCK_WEIGHTS), len(_PENALTIES))
    return _Candidates(duals, shares)


def _solve_for_each_penalty(kernel: Tensor, targets: Tensor) -> _DualSolutions:
    """One eigendecomposition gives ``G = (kernel + penalty * I)^-1`` for every penalty.

    The dual coefficients are ``G @ targets``, and sample i's leave-one-out residual is its dual
    coefficient over ``G[i, i]``.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(kernel)
    inverse_eigenvalues = 1 / (eigenvalues.clamp_min(0) + _PENALTIES[:, None])
    duals = eigenvectors @ (inverse_eigenvalues[..., None] * (eigenvectors.T @ targets))
    inverse_diagonals = inverse_eigenvalues @ eigenvectors.square().T
    residuals = duals / inverse_diagonals[..., None]
    return _DualSolutions(duals, errors=residuals.square().sum((1, 2)) + 1e-12)

"""The stage that fits a classifier of sequences, by ridge regression on their features."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.data.labels import stratified
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import folds
from cdl_lightning.jobs.sequences.features import (
    SequenceFeatures,
    fit_features,
    standardised_features,
)
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.jobs.sequences.windows import Scales
from cdl_lightning.jobs.tables.head import centred_one_hot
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
# A Gram matrix is computed in strips of this many rows, so that one triangle is nearly enough.
_GRAM_STRIP_ROWS = 256


class _Regression(NamedTuple):
    """It predicts one-hot labels as ``features @ coefficients + intercept``."""

    coefficients: Tensor
    intercept: Tensor


class _DualSolutions(NamedTuple):
    """Kernel ridge regressions, one for each penalty."""

    duals: Tensor
    """The dual coefficients, (penalties, samples, classes)."""
    errors: Tensor
    """The sums of squared leave-one-out errors, (penalties,)."""


class _Candidates(NamedTuple):
    """The regressions for every weighting of the blocks with every penalty."""

    duals: Tensor
    """(weightings, penalties, samples, classes)."""
    shares: Tensor
    """(weightings, penalties): in proportion to ``(leave-one-out error) ** (-samples / 4)``."""


def fit_ridge(state: FitState, scales: Scales) -> Outcome:
    """Fit the head on the labelled samples. A refit keeps its features and its calibration."""
    if isinstance(state.head, SequenceHead):
        coefficients, intercept = _averaged_regression(state, state.head)
        state.head = replace(state.head, coefficients=coefficients, intercept=intercept)
        return Outcome()

    extractor = fit_features(state, scales)
    coefficients, intercept = _averaged_regression(state, extractor)
    state.head = SequenceHead(
        **vars(extractor),
        classes=state.classes(),
        coefficients=coefficients,
        intercept=intercept,
    )
    notes = extractor.notes_on(state.split.everything)
    return Outcome(notes=tuple(notes), asks_for_refit=True)


def _averaged_regression(state: FitState, extractor: SequenceFeatures) -> _Regression:
    """The mean of the regressions on parts of the labelled samples. All ranks get the first's."""
    rows = state.rows.labelled()
    n_classes = len(state.classes())
    n_parts = math.ceil(len(rows) / _MAX_SAMPLES_AT_ONCE)
    part_of_row = folds(rows, n_parts, state.rng("parts"))
    regressions = [
        _ridge_regression(extractor, rows[part_of_row == part], n_classes, state.rng("compared"))
        for part in np.unique(part_of_row)
    ]

    coefficients = torch.stack([regression.coefficients for regression in regressions]).mean(0)
    intercept = torch.stack([regression.intercept for regression in regressions]).mean(0)
    return _Regression(state.ranks.first(coefficients), state.ranks.first(intercept))


def _ridge_regression(
    extractor: SequenceFeatures, rows: Rows, n_classes: int, rng: np.random.Generator
) -> _Regression:
    """Ridge regression from the raw features to one-hot labels, solved in the dual."""
    features = standardised_features(extractor, rows)
    targets, class_shares = centred_one_hot(rows.targets, n_classes)
    if len(rows) <= _MAX_COMPARED_SAMPLES:
        duals = _averaged_duals(_block_grams(features.blocks), targets)
    else:
        compared = stratified(rows.targets, _MAX_COMPARED_SAMPLES / len(rows), rng, 2)
        duals = _duals_of_mean_candidate(features.blocks, targets, torch.from_numpy(compared))

    by_block = [block.T @ dual for block, dual in zip(features.blocks, duals, strict=True)]
    coefficients = torch.cat(by_block)
    coefficients /= features.divisors[:, None]  # This undoes the standardisation.
    intercept = class_shares - features.mean.double() @ coefficients.double()
    return _Regression(coefficients, intercept)


def _block_grams(blocks: list[Tensor]) -> Tensor:
    return torch.stack([block @ block.T for block in blocks])


def _averaged_duals(grams: Tensor, targets: Tensor) -> Tensor:
    """Each block's dual coefficients, (blocks, samples, classes), averaged over the candidates."""
    duals, shares = _candidates(grams, targets)
    # The axes are weightings, penalties, blocks, samples and classes.
    return torch.einsum("wp,wb,wpsc->bsc", shares, _BLOCK_WEIGHTS, duals)


def _duals_of_mean_candidate(blocks: list[Tensor], targets: Tensor, compared: Tensor) -> Tensor:
    """The same for one weighting and penalty: the candidates' mean on the ``compared`` samples."""
    grams = _block_grams([block[compared] for block in blocks])
    shares = _candidates(grams, targets[compared]).shares
    block_weights = shares.sum(1) @ _BLOCK_WEIGHTS
    penalty = (shares.sum(0) @ _PENALTIES.log()).exp()

    system = _weighted_gram(blocks, block_weights).double()
    system.diagonal().add_(penalty)
    # Rounding can leave the kernel slightly indefinite, which a Cholesky factor would not survive.
    duals = torch.linalg.solve(system, targets.double()).float()
    return block_weights[:, None, None] * duals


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

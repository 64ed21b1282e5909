"""Ridge regression on weighted blocks of features, solved in the dual.

With blocks X_b and weights w_b, the kernel is ``K = 1 + sum(w_b * X_b @ X_b.T)``, where the 1
stands for an intercept. The dual coefficients are ``inv(K + penalty * I) @ targets``. A *candidate*
is one weighting of the blocks with one penalty. Candidates are averaged, and none is picked.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cdl_lightning.jobs.sequences.features import StandardisedFeatures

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
# A Gram matrix is computed in strips of this many rows, so that one triangle is nearly enough.
_GRAM_STRIP_ROWS = 256


class Regression(NamedTuple):
    """It predicts one-hot labels as ``features @ coefficients + intercept``."""

    coefficients: Tensor
    intercept: Tensor


class _DualSolutions(NamedTuple):
    """Kernel ridge regressions, one for each penalty."""

    duals: Tensor
    """The dual coefficients, (penalties, samples, classes)."""
    errors: Tensor
    """The sums of squared leave-one-out errors, (penalties,)."""


class MeanCandidate(NamedTuple):
    """One weighting of the blocks, and one penalty."""

    block_weights: Tensor
    penalty: Tensor

    def system(self, blocks: list[Tensor]) -> Tensor:
        """``K + penalty * I``."""
        system = _weighted_gram(blocks, self.block_weights).double()
        system.diagonal().add_(self.penalty)
        return system + 1


class _Candidates(NamedTuple):
    """The regressions for every weighting of the blocks with every penalty."""

    duals: Tensor
    """(weightings, penalties, samples, classes)."""
    shares: Tensor
    """(weightings, penalties): in proportion to ``(leave-one-out error) ** (-samples / 4)``."""


def averaged_regression(
    features: StandardisedFeatures, targets: Tensor, class_shares: Tensor
) -> Regression:
    """The mean of all candidates' regressions on ``targets``, which are centred one-hot labels."""
    duals = _averaged_duals(_block_grams(features.blocks), targets)
    return _regression_of_duals(features, duals, class_shares)


def mean_regression(regressions: list[Regression]) -> Regression:
    coefficients = torch.stack([regression.coefficients for regression in regressions]).mean(0)
    intercept = torch.stack([regression.intercept for regression in regressions]).mean(0)
    return Regression(coefficients, intercept)


class Solver:
    """Solves one candidate's regression on any of the samples, from one Gram matrix of them all."""

    def __init__(
        self,
        features: StandardisedFeatures,
        candidate: MeanCandidate,
        targets: Tensor,
        class_shares: Tensor,
    ) -> None:
        self._features = features
        self._block_weights = candidate.block_weights
        self._system = candidate.system(features.blocks)
        self._targets = targets.double()
        self._class_shares = class_shares

    def regression(self, samples: Tensor) -> Regression:
        system = self._system[samples][:, samples]
        duals = torch.zeros(self._targets.shape)
        # Rounding can leave the kernel slightly indefinite, which would break a Cholesky factor.
        duals[samples] = torch.linalg.solve(system, self._targets[samples]).float()
        by_block = self._block_weights[:, None, None] * duals
        return _regression_of_duals(self._features, by_block, self._class_shares + duals.sum(0))


def _regression_of_duals(
    features: StandardisedFeatures, duals: Tensor, offsets: Tensor
) -> Regression:
    """From each block's dual coefficients, and the prediction for the mean sample."""
    # This reads each block along its rows, which is several times as fast as block.T @ dual.
    by_block = [(dual.T @ block).T for block, dual in zip(features.blocks, duals, strict=True)]
    coefficients = torch.cat(by_block)
    coefficients /= features.divisors[:, None]  # This undoes the standardisation.
    intercept = offsets - features.mean.double() @ coefficients.double()
    return Regression(coefficients, intercept)


def _block_grams(blocks: list[Tensor]) -> Tensor:
    return torch.stack([block @ block.T for block in blocks])


def _averaged_duals(grams: Tensor, targets: Tensor) -> Tensor:
    """Each block's dual coefficients, (blocks, samples, classes), averaged over the candidates."""
    duals, shares = _candidates(grams, targets)
    # The axes are weightings, penalties, blocks, samples and classes.
    return torch.einsum("wp,wb,wpsc->bsc", shares, _BLOCK_WEIGHTS, duals)


def mean_candidate(blocks: list[Tensor], targets: Tensor, compared: Tensor) -> MeanCandidate:
    """The mean of the candidates, by their shares on the ``compared`` samples.

    The mean of the penalties is geometric.
    """
    grams = _block_grams([block[compared] for block in blocks])
    shares = _candidates(grams, targets[compared]).shares
    block_weights = shares.sum(1) @ _BLOCK_WEIGHTS
    penalty = (shares.sum(0) @ _PENALTIES.log()).exp()
    return MeanCandidate(block_weights, penalty)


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
        kernel = torch.tensordot(block_weights, grams, 1) + 1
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

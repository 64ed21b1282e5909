"""Calibrating a classifier's probabilities on held-out rows, and comparing classifiers there.

Calibrated probabilities are ``softmax(logits / temperature + multiple * log prior)``. The multiple
is fitted, since a class with more rows may already have more atoms, and so how much of the prior
the logits still lack depends on the data.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

_MIN_TEMPERATURE = math.exp(-9)
_MAX_TEMPERATURE = math.exp(5)
# The search starts at the standard deviation of the logits, clipped to these temperatures.
_START_TEMPERATURE_BOUNDS = (1e-3, 10)
_START_MULTIPLE = 0.5
_MAX_MULTIPLE = 2
# The multiple may be as low as -1 only if every class has this many held-out rows.
_MIN_ROWS_FOR_NEGATIVE_MULTIPLE = 3
# The weight of the squared multiple in the loss, relative to the label smoothing.
_MULTIPLE_PENALTY = 0.1
# SciPy's general minimisers take several times as long, and a fit calibrates hundreds of times.
_MAX_NEWTON_STEPS = 50
_NEGLIGIBLE_DECREASE = 1e-8
# A step is cut to these shares in turn, until the loss falls.
_STEP_SHARES = tuple(0.5**halvings for halvings in range(30))
# This keeps a step finite where all logits are equal.
_LEAST_CURVATURE = 1e-12
# A gain in log likelihood that one more parameter reaches by chance about one time in six.
_CHANCE_GAIN = 1.0
# A mean loss is clearly lower if it leads by two standard errors, and by this much more.
_NEGLIGIBLE_LEAD = 1e-3


class Calibration(NamedTuple):
    """Turns logits into the probabilities ``softmax(logits / temperature + offsets)``."""

    temperature: float
    offsets: ndarray


def calibrate(
    logits: ndarray,
    targets: ndarray,
    class_sizes: ndarray,
    row_weights: ndarray,
    class_weight_ratio: float = 1,
) -> Calibration:
    """The temperature and class offsets of least log loss, on classes as common as in training.

    Args:
        logits: Those of the held-out rows, (rows, classes).
        targets: Each held-out row's class number.
        class_sizes: The total weight of each class's training rows, which gives the prior.
        row_weights: Each held-out row's weight within its class.
        class_weight_ratio: The largest factor by which class weights will later shift the odds.
    """
    n_rows = len(targets)
    # As in Platt's scaling, the labels are smoothed by one row's worth, so that a few rows, all
    # classified correctly, do not claim certainty. Class weights will multiply that doubt, and
    # would overturn every answer unless it is divided by their ratio.
    smoothing = 1 / (n_rows + 2) / class_weight_ratio
    loss = _LogLoss(logits, targets, class_sizes, row_weights, smoothing)

    allows_negative = loss.class_counts.min() >= _MIN_ROWS_FOR_NEGATIVE_MULTIPLE
    best = loss.minimise(min_multiple=-1 if allows_negative else 0, max_multiple=_MAX_MULTIPLE)

    # Offsets move decisions, so they shrink as far as chance could explain their gain.
    has_unequal_classes = loss.log_prior.any()
    if has_unequal_classes:
        without_offsets = loss.minimise(min_multiple=0, max_multiple=0, start=best)
        gain = n_rows * (without_offsets.loss - best.loss)
        multiple = best.multiple * max(0, 1 - _CHANCE_GAIN / max(gain, 1e-9))
        best = loss.minimise(min_multiple=multiple, max_multiple=multiple, start=best)
    return Calibration(best.temperature, offsets=best.multiple * loss.log_prior)


class _Minimum(NamedTuple):
    temperature: float
    multiple: float
    loss: float


class _Point(NamedTuple):
    parameters: ndarray
    """The sharpness, which is 1 / temperature, and the multiple."""
    value: float
    gradient: ndarray
    hessian: ndarray


class _LogLoss:
    """The held-out rows' log loss, which is convex in 1 / temperature and the prior's multiple.

    The rows are weighted so that each class counts by its share of the training rows.
    """

    def __init__(
        self,
        logits: ndarray,
        targets: ndarray,
        class_sizes: ndarray,
        row_weights: ndarray,
        smoothing: float,
    ) -> None:
        self.logits = (logits - logits.max(1, keepdims=True)).astype(float)
        self.penalty_weight = _MULTIPLE_PENALTY * smoothing

        class_shares = class_sizes / class_sizes.sum()
        self.log_prior = np.log(class_shares / class_shares.max())
        self.class_counts = np.bincount(targets, row_weights, minlength=logits.shape[1])
        self.row_weights = row_weights * class_shares[targets] / self.class_counts[targets]
        labels = _smoothed_labels(self.logits, targets, smoothing) * self.row_weights[:, None]

        # A class with no held-out row still adds ``-share * offset`` to the loss, as its rows
        # would have. That draws the mean of its probability toward its share.
        is_absent = self.class_counts == 0
        absent_log_prior = (class_shares * self.log_prior)[is_absent].sum()

        # The calibrated logits are ``parameters @ features``, as (classes, rows). NumPy sums
        # fastest across the first axis.
        priors = np.broadcast_to(self.log_prior, logits.shape)
        self.features = np.ascontiguousarray([self.logits.T, priors.T])
        self.features_of_labels = np.einsum("fcn,nc->f", self.features, labels)
        self.features_of_labels[1] += absent_log_prior

    def minimise(
        self, min_multiple: float, max_multiple: float, start: _Minimum | None = None
    ) -> _Minimum:
        """The best temperature, and the best multiple within these bounds, by Newton's method."""
        if start is None:
            temperature = np.clip(self.logits.std(), *_START_TEMPERATURE_BOUNDS)
            start = _Minimum(temperature, _START_MULTIPLE, loss=np.inf)
        lower = np.array([1 / _MAX_TEMPERATURE, min_multiple])
        upper = np.array([1 / _MIN_TEMPERATURE, max_multiple])
        point = self.at(np.clip([1 / start.temperature, start.multiple], lower, upper))

        for _ in range(_MAX_NEWTON_STEPS):
            step = _bounded_newton_step(point, lower, upper)
            if -(point.gradient @ step) < _NEGLIGIBLE_DECREASE:
                break
            for share in _STEP_SHARES:
                trial = self.at(point.parameters + share * step)
                if trial.value < point.value:
                    break
            else:
                break
            point = trial
        sharpness, multiple = point.parameters.tolist()
        return _Minimum(1 / sharpness, multiple, point.value)

    def at(self, parameters: ndarray) -> _Point:
        """The cross-entropy plus ``penalty_weight * multiple ** 2``, and its derivatives.

        Those of ``log(sum(exp(parameters @ features)))`` are the features' mean and covariance
        under the probabilities. It uses ``einsum``, since BLAS's threads compete with torch's.
        """
        probabilities = np.exp(np.einsum("f,fcn->cn", parameters, self.features))
        totals = probabilities.sum(0)
        probabilities /= totals
        weighted = self.features * probabilities
        means = weighted.sum(1)
        weighted *= self.row_weights
        second_moments = np.einsum("fcn,gcn->fg", weighted, self.features)
        weighted_means = means * self.row_weights

        penalty = np.array([0, self.penalty_weight])
        normalisers = (self.row_weights * np.log(totals)).sum()
        covariance = second_moments - np.einsum("fn,gn->fg", weighted_means, means)
        return _Point(
            parameters,
            value=normalisers + parameters @ (penalty * parameters - self.features_of_labels),
            gradient=weighted_means.sum(1) - self.features_of_labels + 2 * penalty * parameters,
            hessian=covariance + np.diag(2 * penalty + _LEAST_CURVATURE),
        )


def _bounded_newton_step(point: _Point, lower: ndarray, upper: ndarray) -> ndarray:
    """The step within the bounds to the minimum of the loss's quadratic model.

    With the multiple's step given, the sharpness has its own best step, and the reverse. A bound
    that stops one of them leaves the other to be found again.
    """
    (sharpness_curvature, coupling), (_, multiple_curvature) = point.hessian.tolist()
    sharpness_slope, multiple_slope = point.gradient.tolist()
    lowest = (lower - point.parameters).tolist()
    highest = (upper - point.parameters).tolist()

    def best_sharpness_step(multiple_step: float) -> float:
        step = -(sharpness_slope + coupling * multiple_step) / sharpness_curvature
        return min(max(step, lowest[0]), highest[0])

    def best_multiple_step(sharpness_step: float) -> float:
        step = -(multiple_slope + coupling * sharpness_step) / multiple_curvature
        return min(max(step, lowest[1]), highest[1])

    determinant = sharpness_curvature * multiple_curvature - coupling**2
    free_step = (coupling * sharpness_slope - sharpness_curvature * multiple_slope) / determinant
    sharpness_step = best_sharpness_step(min(max(free_step, lowest[1]), highest[1]))
    return np.array([sharpness_step, best_multiple_step(sharpness_step)])


def _smoothed_labels(logits: ndarray, targets: ndarray, smoothing: float) -> ndarray:
    """One-hot labels, (rows, classes), of which ``smoothing`` goes to the likeliest wrong class."""
    row_indices = np.arange(len(targets))
    wrong_logits = logits.copy()
    wrong_logits[row_indices, targets] = -np.inf

    labels = np.zeros_like(logits)
    labels[row_indices, wrong_logits.argmax(1)] = smoothing
    labels[row_indices, targets] = 1 - smoothing
    return labels


def brier_scores(logits: ndarray, targets: ndarray, weights: ndarray) -> ndarray:
    """Each row's weighted Brier score, ``||probabilities - one-hot label||^2``.

    The logits are first calibrated on these same rows, so that their scale does not matter.
    """
    class_sizes = np.bincount(targets, weights, minlength=logits.shape[1]).clip(min=1)
    temperature, offsets = calibrate(logits, targets, class_sizes, weights)
    errors = torch.from_numpy(logits / temperature + offsets).softmax(1).numpy()
    errors[np.arange(len(targets)), targets] -= 1
    return np.square(errors).sum(1) * weights / weights.mean()


def is_clearly_lower(losses: ndarray, other_losses: ndarray) -> bool:
    """Whether ``losses`` are lower than ``other_losses`` of the same rows, by a paired test."""
    leads = other_losses - losses
    standard_error = leads.std() / np.sqrt(len(leads))
    return bool(leads.mean() > 2 * standard_error + _NEGLIGIBLE_LEAD)


def best_trust(log_probabilities: ndarray, log_prior: ndarray, targets: ndarray) -> float:
    """The t in [0, 1] of least log loss for ``softmax(t log_probabilities + (1-t) log_prior)``."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    def log_loss(trust: float) -> float:
        shrunk = log_softmax(trust * log_probabilities + (1 - trust) * log_prior, axis=1)
        return -shrunk[np.arange(len(targets)), targets].mean()

    return float(minimize_scalar(log_loss, bounds=(0, 1), options={"xatol": 0.01}).x)

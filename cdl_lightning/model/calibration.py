"""Calibrating a classifier's probabilities on held-out rows, and comparing classifiers there.

Calibrated probabilities are ``softmax(logits / temperature + multiple * log prior)``. The multiple
is fitted, since a class with more rows may already have more atoms, and so how much of the prior
the logits still lack depends on the data.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

_LOG_TEMPERATURE_BOUNDS = (-9, 5)
# The search starts at the standard deviation of the logits, clipped to these temperatures.
_START_TEMPERATURE_BOUNDS = (1e-3, 10)
_START_MULTIPLE = 0.5
_MAX_MULTIPLE = 2
# The multiple may be as low as -1 only if every class has this many held-out rows.
_MIN_ROWS_FOR_NEGATIVE_MULTIPLE = 3
# The weight of the squared multiple in the loss, relative to the label smoothing.
_MULTIPLE_PENALTY = 0.1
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
        without_offsets = loss.minimise(min_multiple=0, max_multiple=0)
        gain = n_rows * (without_offsets.loss - best.loss)
        multiple = best.multiple * max(0, 1 - _CHANCE_GAIN / max(gain, 1e-9))
        best = loss.minimise(min_multiple=multiple, max_multiple=multiple)
    return Calibration(best.temperature, offsets=best.multiple * loss.log_prior)


class _Minimum(NamedTuple):
    temperature: float
    multiple: float
    loss: float


class _LogLoss:
    """The held-out rows' log loss, as a function of the log temperature and the prior's multiple.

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
        labels = _smoothed_labels(self.logits, targets, smoothing)
        self.weighted_labels = labels * self.row_weights[:, None]

        # A class with no held-out row still adds ``-share * offset`` to the loss, as its rows
        # would have. That draws the mean of its probability toward its share.
        is_absent = self.class_counts == 0
        self.absent_log_prior = float((class_shares * self.log_prior)[is_absent].sum())

    def minimise(self, min_multiple: float, max_multiple: float) -> _Minimum:
        """The best temperature, and the best multiple within these bounds."""
        from scipy.optimize import minimize

        start_temperature = np.clip(self.logits.std(), *_START_TEMPERATURE_BOUNDS)
        result = minimize(
            self.value_and_gradient,
            x0=(np.log(start_temperature), _START_MULTIPLE),
            jac=True,
            bounds=(_LOG_TEMPERATURE_BOUNDS, (min_multiple, max_multiple)),
            tol=1e-6,
        )
        log_temperature, multiple = result.x
        return _Minimum(float(np.exp(log_temperature)), multiple, result.fun)

    def value_and_gradient(self, parameters: ndarray) -> tuple[float, ndarray]:
        """The cross-entropy plus ``(penalty_weight * multiple - absent_log_prior) * multiple``."""
        log_temperature, multiple = parameters
        scaled = self.logits * np.exp(-log_temperature)
        calibrated = scaled + multiple * self.log_prior
        exponentials = np.exp(calibrated)
        totals = np.einsum("nc->n", exponentials)  # BLAS's threads would compete with torch's.

        normalisers = (self.row_weights * np.log(totals)).sum()
        cross_entropy = normalisers - (self.weighted_labels * calibrated).sum()
        penalty_rate = self.penalty_weight * multiple
        value = cross_entropy + (penalty_rate - self.absent_log_prior) * multiple

        # The cross-entropy's gradient in the calibrated logits is probabilities minus labels.
        errors = exponentials * (self.row_weights / totals)[:, None] - self.weighted_labels
        temperature_slope = -(errors * scaled).sum()
        multiple_slope = (errors * self.log_prior).sum() + 2 * penalty_rate - self.absent_log_prior
        return value, np.array([temperature_slope, multiple_slope])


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
    from scipy.special import softmax

    class_sizes = np.bincount(targets, weights, minlength=logits.shape[1]).clip(min=1)
    temperature, offsets = calibrate(logits, targets, class_sizes, weights)
    errors = softmax(logits / temperature + offsets, axis=1)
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

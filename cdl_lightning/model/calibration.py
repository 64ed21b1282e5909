"""Turning the classes' logits into probabilities, by rows that were held out."""

from __future__ import annotations

import numpy as np
from numpy import ndarray
from scipy.optimize import minimize_scalar
from scipy.special import softmax

_LEAST_HELD_OUT = 5


def calibrate(logits: ndarray, targets: ndarray, class_sizes: ndarray) -> tuple[float, ndarray]:
    """The temperature and class offsets of least log loss.

    The offsets are none, half or all of the log prior: a class with more rows may already have
    more atoms, so how much of the prior is still missing depends on the data. As in Platt's
    scaling the targets are softened by one row's worth, so that a few rows, all classified
    correctly, do not claim certainty; that doubt goes to the likeliest wrong class.
    """
    rows, doubt = np.arange(len(targets)), 1 / (len(targets) + 2)
    wrong = logits.astype(float)
    wrong[rows, targets] = -np.inf
    rivals, below_top = wrong.argmax(1), logits - logits.max(1, keepdims=True)

    def loss(log_temperature: float, offsets: ndarray) -> float:
        scaled = below_top / np.exp(log_temperature) + offsets
        aimed = (1 - doubt) * scaled[rows, targets] + doubt * scaled[rows, rivals]
        return float(np.mean(np.log(np.exp(scaled).sum(1)) - aimed))

    # Held-out rows cannot speak for a class that has hardly any among them, so it is not counted
    # as rarer than those that have.
    represented = np.bincount(targets, minlength=len(class_sizes)) >= _LEAST_HELD_OUT
    floor = class_sizes[represented].min(initial=class_sizes.max())
    prior = np.log(np.maximum(class_sizes, floor) / class_sizes.max())
    candidates = [share * prior for share in ((0, 0.5, 1) if prior.min() < -0.2 else (0,))]
    fits = [
        minimize_scalar(loss, bounds=(-9, 5), args=(offsets,), options={"xatol": 0.02})
        for offsets in candidates
    ]
    best = int(np.argmin([fit.fun for fit in fits]))
    return float(np.exp(fits[best].x)), candidates[best]


def brier_score(logits: ndarray, targets: ndarray) -> float:
    """The squared error of the calibrated probabilities: like the error rate, but less noisy."""
    temperature, offsets = calibrate(logits, targets, np.bincount(targets))
    probabilities = softmax(logits / temperature + offsets, axis=1)
    probabilities[np.arange(len(targets)), targets] -= 1
    return float(np.square(probabilities).sum(1).mean())

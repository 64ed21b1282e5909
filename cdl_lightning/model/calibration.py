"""Calibrating a classifier's probabilities on held-out rows, and comparing classifiers there."""

from typing import Any

import numpy as np
from numpy import ndarray

# A gain in log likelihood that one more parameter reaches by chance about one time in six.
_CHANCE = 1.0


def calibrate(
    logits: ndarray, targets: ndarray, class_sizes: ndarray, row_weights: ndarray, odds: float = 1
) -> tuple[float, ndarray]:
    """The temperature and class offsets of least log loss, on classes as common as in training.

    The offsets are a multiple of the log prior: a class with more rows may already have more
    atoms, so how much of the prior is still missing depends on the data. As in Platt's scaling
    the targets are softened by one row's worth, so that a few rows, all classified correctly, do
    not claim certainty; that doubt goes to the likeliest wrong class. It is divided by the ``odds``
    by which class weights will shift the answers, or they would overturn every one.
    """
    from scipy.optimize import minimize

    rows, doubt = np.arange(len(targets)), 1 / (len(targets) + 2) / odds
    logits = (logits - logits.max(1, keepdims=True)).astype(float)
    wrong, aims = logits.copy(), np.zeros_like(logits)
    wrong[rows, targets] = -np.inf
    aims[rows, wrong.argmax(1)], aims[rows, targets] = doubt, 1 - doubt
    shares = class_sizes / class_sizes.sum()
    counts = np.bincount(targets, row_weights, logits.shape[1])
    aims *= (weights := row_weights * shares[targets] / counts[targets])[:, None]
    prior = np.log(shares / shares.max())
    # For a class with no held-out row, this makes the mean of its probability its share.
    absent = float((shares * prior)[counts == 0].sum())

    def loss(parameters: ndarray) -> tuple[float, ndarray]:
        scaled, multiple = logits * np.exp(-parameters[0]), parameters[1]
        ratios, pull = np.exp(logs := scaled + multiple * prior), 0.1 * doubt * multiple
        totals = np.einsum("nc->n", ratios)  # Not BLAS, whose threads would compete with torch's.
        excess = ratios * (weights / totals)[:, None] - aims
        value = (weights * np.log(totals)).sum() - (aims * logs).sum()
        slopes = -(excess * scaled).sum(), (excess * prior).sum() + 2 * pull - absent
        return value + (pull - absent) * multiple, np.array(slopes)

    start = np.log(np.clip(logits.std(), 1e-3, 10)), 0.5

    def fit(*multiples: float) -> Any:
        return minimize(loss, start, jac=True, bounds=((-9, 5), multiples), tol=1e-6)

    best = fit(-1 if counts.min() > 2 else 0, 2)
    if prior.any():  # Offsets move decisions, so they shrink as far as chance could explain them.
        gain = len(targets) * (fit(0, 0).fun - best.fun)
        multiple = best.x[1] * max(0, 1 - _CHANCE / max(gain, 1e-9))
        best = fit(multiple, multiple)
    return float(np.exp(best.x[0])), best.x[1] * prior


def brier_scores(logits: ndarray, targets: ndarray, weights: ndarray) -> ndarray:
    """Each row's weighted squared error of calibrated probabilities."""
    from scipy.special import softmax

    sizes = np.bincount(targets, weights, logits.shape[1]).clip(1)
    temperature, offsets = calibrate(logits, targets, sizes, weights)
    probabilities = softmax(logits / temperature + offsets, axis=1)
    probabilities[np.arange(len(targets)), targets] -= 1
    return np.square(probabilities).sum(1) * weights / weights.mean()


def is_clearly_lower(losses: ndarray, others: ndarray) -> bool:
    """By more than two standard errors, over the same rows."""
    gains = others - losses
    return bool(gains.mean() > 2 * gains.std() / np.sqrt(len(gains)) + 1e-3)


def trust_in(logs: ndarray, log_prior: ndarray, targets: ndarray) -> float:
    """The weight of log probabilities against the prior that gives the least log loss."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    def loss(trust: float) -> float:
        mixed = log_softmax(trust * logs + (1 - trust) * log_prior, axis=1)
        return -mixed[np.arange(len(targets)), targets].mean()

    return float(minimize_scalar(loss, bounds=(0, 1), options={"xatol": 0.01}).x)

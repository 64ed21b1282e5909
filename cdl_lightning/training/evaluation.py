"""Scoring a model on the held-out rows, beside a simple baseline.

Each public function is a final stage. It may calibrate the head, and its outcome has the score.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator
from torch import Tensor

from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.coders import Lasso
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import kind_of_split
from cdl_lightning.data.statistics import column_moments, has_mixed_units, principal_axes
from cdl_lightning.dictionary.ksvd import objective
from cdl_lightning.model.calibration import brier_scores, calibrate, trust_in
from cdl_lightning.model.heads import ClassifyingHead
from cdl_lightning.model.model import Model
from cdl_lightning.model.scores import per_class_scores
from cdl_lightning.training.losses import contrast
from cdl_lightning.training.state import FitState, Outcome
from cdl_lightning.training.views import NearPartners

Measured = dict[str, Any]
H = TypeVar("H", bound=ClassifyingHead)
# A confusion matrix is kept for at most this many classes.
_CONFUSION_CLASSES = 200
# Trust is measured with these shares of the cells left, on this many rows each.
_LEFT, _HIDING_ROWS = (0.1, 0.3, 0.65), 300
# Classes are unequal when one has this many times the rows of another.
_UNEQUAL = 1.5
_BRIER_ROWS = 2000


def calibrate_and_score(state: FitState) -> Outcome:
    """The final stage of a plan that names no other. It goes by what the model has become."""
    if isinstance(state.head, ClassifyingHead):
        return evaluate_classifier(state)
    if state.task == "reconstruct":
        return evaluate_reconstruction(state)
    return evaluate_contrast(state)


def score(
    rows: Rows, measure: str, value: Any, interval: Any, baseline: str, baseline_value: Any
) -> Measured:
    """``interval`` holds the score of new rows with a probability of about 95%."""
    return {
        "rows": len(rows.distinct()),
        "split": kind_of_split(rows),
        "measure": measure,
        "value": float(value),
        "interval": [float(end) for end in interval],
        "baseline": baseline,
        "baseline_value": float(baseline_value),
    }


def mean_and_error(values: ndarray, rows: Rows, weights: ndarray) -> tuple[float, float]:
    """The weighted mean and its standard error, where a group's rows are not independent."""
    mean = np.average(values, weights=weights)
    groups = np.unique(rows.groups, return_inverse=True)[1]
    sums = np.bincount(groups, weights * (values - mean)) / weights.sum()
    return float(mean), float(np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)))


def _accuracy_interval(right: ndarray, rows: Rows, weights: ndarray) -> tuple[float, float]:
    """Wilson's interval, for as many independent rows as would give the same standard error."""
    p, error = mean_and_error(right, rows, weights)
    n, n_groups = weights.sum() ** 2 / (weights @ weights), len(np.unique(rows.groups))
    n = min(n, p * (1 - p) / error**2 if error > 1e-9 else n_groups)
    z = 1.96 + 4 / max(n_groups, 2) * (rows.all_groups is not None)  # Nearly Student's t.
    centre, half = p + z**2 / (2 * n), z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    return max((centre - half) / (1 + z**2 / n), 0), min((centre + half) / (1 + z**2 / n), 1)


def evaluate_reconstruction(state: FitState) -> Outcome:
    model, rng = state.model, state.rng("evaluation")
    train, held_out = state.split.train.sample(rng, 4000), state.split.held_out.sample(rng, 2000)
    dictionary = model.require_dictionary()
    atoms, coder, measured = dictionary.atoms, dictionary.coder, Measured()
    if isinstance(coder, Lasso):
        measured["lasso_objective"] = objective(*(held_out or train).load(atoms), atoms, coder)
    if not len(held_out):
        return Outcome(measured=measured)
    x, mask = held_out.load(atoms)
    codes, seen = dictionary.code(x, mask), 1 if mask is None else mask
    n_axes = max(1, round(float((codes.values != 0).sum()) / len(x)))
    axes = principal_axes(train.load(x)[0], n_axes)[0]
    energies = x.square().sum(1).numpy() + 1e-300
    (ours, error), (plain, _) = (
        mean_and_error(((x - fit) * seen).square().sum(1).numpy() / energies, held_out, energies)
        for fit in (codes.decode(atoms), x @ axes.T @ axes)
    )
    interval = np.sqrt([max(ours - 2 * error, 0), ours + 2 * error])
    pca = f"PCA, {n_axes} components"
    measured["held_out"] = score(held_out, "relative error", ours**0.5, interval, pca, plain**0.5)
    return Outcome(measured=measured)


def evaluate_contrast(state: FitState) -> Outcome:
    """NT-Xent between held-out rows and their neighbours, as codes and as they are."""
    model, rng = state.model, state.rng("evaluation")
    rows = state.split.held_out.sample(rng, 2000)
    if not len(rows):
        return Outcome()
    shape = model.schema.image_shape
    partners = NearPartners(rows, shape, rng)(rows, rng) if len(rows) > 2 else rows
    others = np.searchsorted(rows.index, partners.index)
    z, x = model.encode(rows.raw()).to_dense(), rows.load()[0]
    views = (unit_rows(torch.cat([v, v[others]]).double()) for v in (z, x))
    losses = (contrast(v @ v.T, 0.2, reduction="none").view(2, -1).mean(0).numpy() for v in views)
    (ours, error), (plain, _) = (mean_and_error(loss, rows, rows.weights) for loss in losses)
    measure = "NT-Xent of neighbours (lower is better)"
    interval = (ours - 2 * error, ours + 2 * error)
    result = score(rows, measure, ours, interval, "the rows as they are", plain)
    return Outcome(measured={"held_out": result})


def evaluate_classifier(state: FitState) -> Outcome:
    model, rng = state.model, state.rng("evaluation")
    train, held_out = state.split.train.labelled(), state.split.held_out.labelled()
    head, sizes = model.require(ClassifyingHead), np.bincount(train.targets, train.weights)
    head = replace(head, log_prior=torch.from_numpy(np.log(sizes / sizes.sum())))
    raw, targets, factors = held_out.raw(), held_out.targets, state.dataset.class_weights
    factors = np.ones(len(sizes)) if factors is None else factors
    block = model.block_of(held_out)
    trust, offsets = torch.tensor([[0.0, 1.0], [0.0, 1.0]], dtype=torch.float64), 0 * sizes
    if len(held_out):
        parts = [head.class_logits(model, *x) for _, x in model.chunks(block)]
        logits, odds = torch.cat(parts).numpy(), 1 / factors.min()
        temperature, offsets = calibrate(logits, targets, sizes, held_out.weights, odds)
        head = replace(head, temperature=temperature, offsets=torch.from_numpy(offsets))
        if head.input_kind == "rows":
            trust = _trust(replace(model, head=head), raw, targets, rng)
    # By Bayes' rule, a weight for a whole class multiplies its probability.
    shifts = torch.from_numpy(offsets + np.log(factors))
    log_prior = torch.from_numpy(np.log(sizes * factors / (sizes @ factors)))
    state.head = replace(head, offsets=shifts, log_prior=log_prior, trust=trust)
    if not len(held_out):
        return Outcome()
    probabilities = replace(model, head=state.head).predict_proba(block)
    weights, predicted = held_out.weights * factors[targets], probabilities.argmax(1)
    guesses = {
        "nearest class mean": _nearest_mean(train.thinned(rng).sample(rng), raw),
        "commonest class": (sizes * factors).argmax(),
    }
    baselines = {name: np.average(y == targets, weights=weights) for name, y in guesses.items()}
    baseline, right = max(baselines, key=baselines.__getitem__), predicted == targets
    accuracy = np.average(right, weights=weights)
    interval = _accuracy_interval(right, held_out, weights)
    result = score(held_out, "accuracy", accuracy, interval, baseline, baselines[baseline])
    if len(sizes) <= _CONFUSION_CLASSES:
        cells = np.bincount(targets * len(sizes) + predicted, minlength=len(sizes) ** 2)
        result["confusion"] = cells.reshape(len(sizes), -1).tolist()
    if sizes.max() >= _UNEQUAL * sizes.min():
        result |= per_class_scores(probabilities, targets, head.classes, held_out.weights)
    return Outcome(measured={"held_out": result})


def _trust(model: Model, raw: Tensor, targets: ndarray, rng: Generator) -> Tensor:
    """How far to believe a row with cells missing, found by hiding cells of held-out rows."""
    head, points = model.require(ClassifyingHead), [(0.0, 0.0)]
    drawn = np.resize(rng.permutation(len(raw)), _HIDING_ROWS)
    log_prior = np.asarray(head.log_prior)
    usual = max(float(head.observed_share(raw).mean()), 1e-6)
    for left in _LEFT:
        seen = rng.random((len(drawn), raw.shape[1])) < left
        seen[np.arange(len(drawn)), rng.integers(raw.shape[1], size=len(drawn))] = True
        logs = np.log(model.predict_proba(raw[drawn], seen) + 1e-300)
        if (share := usual * seen.mean()) < 0.9 * usual:
            points.append((share, trust_in(logs, log_prior, targets[drawn])))
    return torch.tensor([*sorted(points), (usual, 1.0)], dtype=torch.float64).T.contiguous()


def _nearest_mean(train: Rows, raw: torch.Tensor) -> np.ndarray:
    x, targets = train.raw().double(), torch.from_numpy(train.targets)
    mean, spread = column_moments(x)
    scale = torch.where(spread > 0, spread, 1) if has_mixed_units(x) else 1
    x, raw = (((rows - mean) / scale).nan_to_num() for rows in (x, raw))
    return torch.cdist(raw, class_means(x, targets)).argmin(1).numpy()


def best_on_validation(state: FitState, heads: Sequence[H], step: int) -> tuple[ndarray, H]:
    """The head with the lowest Brier score on held-out rows, and its score on each of them.

    With no such rows it is the first head, with a score of 0.
    """
    rows = state.split.held_out.labelled().sample(state.rng("judges"), _BRIER_ROWS)
    if not len(rows):
        return np.zeros(1), heads[0]
    model = state.model
    x = rows.load(torch.empty(0, dtype=torch.float64))
    logits = (head.class_logits(model, *x).numpy() for head in heads)
    scores = [brier_scores(each, rows.targets, rows.weights) for each in logits]
    agreed = state.ranks.first(torch.from_numpy(np.stack(scores)))
    least, best = agreed.mean(1).min(0)
    state.log("contrast_val_brier", float(least), step)
    return agreed[best].numpy(), heads[int(best)]

"""Judging a model on held-out rows, beside a simple baseline, and calibrating its head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator
from scipy.stats import rankdata
from torch import Tensor

from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.data.statistics import column_moments, has_mixed_units, principal_axes
from cdl_lightning.model.classifier import Classifier, calibrate, trust_in
from cdl_lightning.model.model import Head, Model
from cdl_lightning.training.batches import partners_among
from cdl_lightning.training.losses import nt_xent

# The calibrated head, and what to add to the model's summary.
Verdict = tuple[Head | None, dict[str, Any]]


class Trial(NamedTuple):
    """The rows that a model is judged on."""

    split: Split
    bags: list[Rows] | None


Evaluate = Callable[[Model, Trial, Generator], Verdict]


def score(n_rows: int, measure: str, value: Any, baseline: str, baseline_value: Any) -> dict:
    return {
        "rows": n_rows,
        "measure": measure,
        "value": float(value),
        "baseline": baseline,
        "baseline_value": float(baseline_value),
    }


def evaluate_reconstruction(model: Model, trial: Trial, rng: Generator) -> Verdict:
    train, held_out = trial.split.train.sample(rng, 4000), trial.split.held_out.sample(rng, 2000)
    if not len(held_out):
        return None, {"held_out": None}
    x, mask = held_out.load(model.dictionary.atoms)
    codes, seen = model.dictionary.code(x, mask), 1 if mask is None else mask
    n_axes = max(1, round(float((codes.values != 0).sum()) / len(x)))
    axes = principal_axes(train.load(x)[0], n_axes)[0]
    ours, plain = (
        ((x - estimate) * seen).norm() / x.norm().clamp_min(1e-300)
        for estimate in (codes.decode(model.dictionary.atoms), x @ axes.T @ axes)
    )
    baseline = f"PCA, {n_axes} components"
    return None, {"held_out": score(len(x), "relative error", ours, baseline, plain)}


def evaluate_contrast(model: Model, trial: Trial, rng: Generator) -> Verdict:
    """NT-Xent between held-out rows and their neighbours, as codes and as they are."""
    rows = trial.split.held_out.sample(rng, 2000)
    if not len(rows):
        return None, {"held_out": None}
    partners = partners_among(rows, "neighbours", model.schema.image_shape, rng)(rows, rng)
    others = np.searchsorted(rows.index, partners.index)
    z, x = model.encode(rows.raw()).to_dense(), rows.load()[0]
    ours, plain = (nt_xent(v, v[others], temperature=0.2) for v in (z, x))
    measure = "NT-Xent of neighbours (lower is better)"
    return None, {"held_out": score(len(x), measure, ours, "the rows as they are", plain)}


# A confusion matrix is kept for at most this many classes.
_CONFUSION_CLASSES = 200
# Trust is measured with these shares of the cells left, on this many rows each.
_LEFT, _HIDING_ROWS = (0.1, 0.3, 0.65), 300
# Classes are unequal when one has this many times the rows of another.
_UNEQUAL = 1.5


def evaluate_classifier(model: Model, trial: Trial, rng: Generator) -> Verdict:
    train, held_out = trial.split.train.labelled(), trial.split.held_out.labelled()
    head, sizes = model.require(Classifier), np.bincount(train.targets)
    log_prior = torch.from_numpy(np.log(sizes / sizes.sum()))
    if not len(held_out):
        trust = torch.tensor([[0.0, 1.0], [0.0, 1.0]], dtype=torch.float64)
        return replace(head, log_prior=log_prior, trust=trust), {"held_out": None}
    raw, targets = held_out.raw(), held_out.targets
    logits = torch.cat([head.class_logits(model.dictionary, *x) for _, x in model.blocks(raw)])
    temperature, offsets = calibrate(logits.numpy(), targets, sizes)
    head = replace(
        head, temperature=temperature, offsets=torch.from_numpy(offsets), log_prior=log_prior
    )
    head = replace(head, trust=_trust(replace(model, head=head), raw, targets, rng))
    probabilities = replace(model, head=head).predict_proba(raw)
    baselines = {
        "nearest class mean": (_nearest_mean(train.sample(rng), raw) == targets).mean(),
        "commonest class": (targets == sizes.argmax()).mean(),
    }
    baseline, predicted = max(baselines, key=baselines.__getitem__), probabilities.argmax(1)
    result = score(
        len(held_out.distinct()),
        "accuracy",
        (predicted == targets).mean(),
        baseline,
        baselines[baseline],
    )
    if len(sizes) <= _CONFUSION_CLASSES:
        cells = np.bincount(targets * len(sizes) + predicted, minlength=len(sizes) ** 2)
        result["confusion"] = cells.reshape(len(sizes), -1).tolist()
    if sizes.max() >= _UNEQUAL * sizes.min():
        result |= _by_class(probabilities, targets, head.classes)
    return head, {"held_out": result}


def _trust(model: Model, raw: Tensor, targets: ndarray, rng: Generator) -> Tensor:
    """How far to believe a row with cells missing, found by hiding cells of held-out rows."""
    head, points = model.require(Classifier), [(0.0, 0.0)]
    drawn, log_prior = (
        np.resize(rng.permutation(len(raw)), _HIDING_ROWS),
        np.asarray(head.log_prior),
    )
    usual = max(float(head.known_share(raw).mean()), 1e-6)
    for left in _LEFT:
        seen = rng.random((len(drawn), raw.shape[1])) < left
        seen[np.arange(len(drawn)), rng.integers(raw.shape[1], size=len(drawn))] = True
        logs = np.log(model.predict_proba(raw[drawn], seen) + 1e-300)
        if (share := usual * seen.mean()) < 0.9 * usual:
            points.append((share, trust_in(logs, log_prior, targets[drawn])))
    return torch.tensor([*sorted(points), (usual, 1.0)], dtype=torch.float64).T.contiguous()


def _by_class(probabilities: ndarray, targets: ndarray, classes: tuple) -> dict[str, Any]:
    """Recall; and ROC-AUC of each class against the rest, in the mean."""
    recall, areas = {}, []
    for group in np.unique(targets):
        own = targets == group
        recall[str(classes[group])] = float((probabilities[own].argmax(1) == group).mean())
        if not own.all():
            mean_rank = rankdata(probabilities[:, group])[own].mean()
            areas.append((mean_rank - (own.sum() + 1) / 2) / (~own).sum())
    return {"recall": recall} | ({"roc_auc": float(np.mean(areas))} if areas else {})


def _nearest_mean(train: Rows, raw: torch.Tensor) -> np.ndarray:
    x, targets = train.raw().double(), torch.from_numpy(train.targets)
    mean, spread = column_moments(x)
    scale = torch.where(spread > 0, spread, 1) if has_mixed_units(x) else 1
    x, raw = (((rows - mean) / scale).nan_to_num() for rows in (x, raw))
    sizes = targets.bincount()
    means = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, targets, x) / sizes[:, None]
    return torch.cdist(raw, means).argmin(1).numpy()

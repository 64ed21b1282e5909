"""Judging a model on held-out rows, beside a simple baseline, and calibrating its head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.data.statistics import principal_axes
from cdl_lightning.model.heads import Head
from cdl_lightning.model.model import Model
from cdl_lightning.training.losses import nt_xent
from cdl_lightning.training.partners import partners_among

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

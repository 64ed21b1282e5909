"""The last step of a run: calibrate the model, and score it beside a simple baseline."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.preprocessing import column_moments, has_mixed_units, principal_axes
from cdl_lightning.data.rows import Examples
from cdl_lightning.dictionary.residuals import residual
from cdl_lightning.model.calibration import calibrate
from cdl_lightning.model.model import Model
from cdl_lightning.training.losses import nt_xent
from cdl_lightning.training.partners import NearPartners

# A confusion matrix is kept for at most this many classes.
_CONFUSION_CLASSES = 200


def conclude(model: Model, train: Examples, held_out: Examples, seed: int) -> None:
    """Set the model's calibration or threshold, and ``model.summary["held_out"]``."""
    rng = numpy_stream(seed, "evaluation")
    result = None
    if model.task == "detect":
        result = _set_threshold(model, train.sample(rng))
    elif model.task == "classify":
        if len(held_out.labelled()):
            result = _calibrate(model, train.labelled(), held_out.labelled(), rng)
    elif len(held_out) >= 2:
        judge = _reconstruction if model.task == "reconstruct" else _contrast
        result = judge(model, train.sample(rng, 4000), held_out.sample(rng, 2000), rng)
    model.summary["held_out"] = result


def _result(
    n_rows: int, measure: str, value: Any, baseline: str, baseline_value: Any
) -> dict[str, Any]:
    return {
        "rows": n_rows,
        "measure": measure,
        "value": float(value),
        "baseline": baseline,
        "baseline_value": float(baseline_value),
    }


def _calibrate(model: Model, train: Examples, held_out: Examples, rng: np.random.Generator) -> dict:
    raw, targets, sizes = held_out.raw(), held_out.targets, np.bincount(train.targets)
    evidence = model.evidence(raw).numpy()
    model.temperature, offsets = calibrate(evidence, targets, sizes)
    model.offsets = torch.from_numpy(offsets)
    predicted = (evidence / model.temperature + offsets).argmax(1)
    plain = _nearest_mean(train.sample(rng), raw)
    accuracy = (predicted == targets).mean()
    result = _result(
        len(raw), "accuracy", accuracy, "nearest class mean", (plain == targets).mean()
    )
    if len(sizes) <= _CONFUSION_CLASSES:
        cells = np.bincount(targets * len(sizes) + predicted, minlength=len(sizes) ** 2)
        result["confusion"] = cells.reshape(len(sizes), -1).tolist()
    return result


def _nearest_mean(train: Examples, raw: torch.Tensor) -> np.ndarray:
    x, targets = train.raw().double(), torch.from_numpy(train.targets)
    mean, spread = column_moments(x)
    scale = torch.where(spread > 0, spread, 1) if has_mixed_units(x) else 1
    x, raw = (((rows - mean) / scale).nan_to_num() for rows in (x, raw))
    sizes = targets.bincount()
    means = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, targets, x) / sizes[:, None]
    return torch.cdist(raw, means).argmin(1).numpy()


def _set_threshold(model: Model, rows: Examples) -> dict:
    """Every row is held out from the members that score it, so all rows can set the threshold."""
    scores = model.anomaly_score(rows.raw())
    # At this plotting position, a new row exceeds the quantile with just the asked probability.
    model.threshold = float(
        np.quantile(scores, 1 - model.summary["contamination"], method="weibull")
    )
    x = rows.load()[0][:, : model.preprocessor.n_inputs]
    plain = (x - x.mean(0)).norm(dim=1).median()
    result = _result(len(rows), "median residual", np.median(scores), "column means", plain)
    counts, edges = np.histogram(scores, bins=60)
    return result | {"score_counts": counts.tolist(), "score_edges": edges.tolist()}


def _reconstruction(model: Model, train: Examples, held_out: Examples, _: object) -> dict:
    x, mask = held_out.load(model.atoms)
    codes = model.encode(held_out.raw())
    n_axes = max(1, round(float((codes.values != 0).sum()) / len(x)))
    axes = principal_axes(train.load(x)[0], n_axes)[0]
    plain = (x - x @ axes.T @ axes) * (1 if mask is None else mask)
    size = x.norm().clamp_min(1e-300)
    error = residual(x, mask, model.atoms, model.layer.coder).norm() / size
    return _result(
        len(x), "relative error", error, f"PCA, {n_axes} components", plain.norm() / size
    )


def _contrast(model: Model, train: Examples, held_out: Examples, rng: np.random.Generator) -> dict:
    """NT-Xent between held-out rows and their neighbours, as codes and as they are."""
    rows = np.arange(len(held_out))
    partners = NearPartners(held_out, rng)(rows, rng)
    z, x = model.encode(held_out.raw()).to_dense(), held_out.load()[0]
    ours, plain = (nt_xent(v, v[partners], temperature=0.2) for v in (z, x))
    return _result(
        len(x), "NT-Xent of neighbours (lower is better)", ours, "the rows as they are", plain
    )

"""The sparse representation classifier, its reasons, and the calibration of its probabilities."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.rows import Masked
from cdl_lightning.data.schema import in_words
from cdl_lightning.dictionary.groups import blend, error_logits, joint_errors, separate_errors
from cdl_lightning.model.model import Dictionary, Head, Model
from cdl_lightning.model.scores import class_scores, cluster_scores

# A column is named if it has this part of the largest weight.
_LEAST_PART, _MOST_REASONS = 0.25, 3


class Reason(NamedTuple):
    column: str
    value: float | str
    weight: float
    """What the cell adds to the answer's logit, over that of the runner-up."""

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else f"{self.value:.7g}"
        return f"{self.column} is {value}"


class Explanation(tuple[Any, ...]):
    """The reasons for one row's answer, the strongest first. ``str`` gives them in words."""

    def __str__(self) -> str:
        return "; ".join(map(str, self)) or "it has no values"


def by_occlusion(
    model: Model, x: Any, mask: Any, logits: Callable[[Tensor, Tensor | None], Tensor]
) -> list[Explanation]:
    """Hides one column after another, and sees how far the answer's margin falls."""
    schema, found = model.schema, []
    if schema.image_shape or len(schema.shape) > 1 or not model.preprocessor.keeps_columns:
        raise ValueError("only a model of a table's rows can name the columns that weighed most")
    for raw, (rows, seen) in model.blocks(x, mask):
        sources, whole = model.preprocessor.sources, logits(rows, seen)
        leaders, weights = whole.topk(min(2, whole.shape[1])).indices, torch.zeros_like(raw)
        for place in range(raw.shape[1]):
            kept = torch.ones_like(rows, dtype=torch.bool) if seen is None else seen.clone()
            kept[:, : len(sources)] &= sources != place
            falls = (whole - logits(rows * kept, kept)).gather(1, leaders)
            weights[:, place] = falls[:, 0] - falls[:, -1]
        top = weights.masked_fill(raw.isnan(), -math.inf).topk(min(_MOST_REASONS, raw.shape[1]))
        parts = top.indices, raw.gather(1, top.indices), top.values
        for cells in zip(*(part.tolist() for part in parts), strict=True):
            least = min(max(_LEAST_PART * cells[2][0], 1e-9), cells[2][0])
            own = (cell for cell in zip(*cells, strict=True) if cell[2] >= least > -math.inf)
            reasons = (Reason(schema.title_of(p), in_words(schema, p, v), w) for p, v, w in own)
            found.append(Explanation(reasons))
    return found


@dataclass(frozen=True, eq=False)
class Classifier(Head):
    """Predicts the class whose atoms leave the smallest residual."""

    classes: tuple[Any, ...]
    joint_share: float = 0.0
    """The weight of one ridge code over all atoms, against a sparse code for each class."""
    temperature: float = 0.2
    offsets: Tensor | None = None
    """Added to the logits after the temperature."""
    log_prior: Tensor | None = None
    trust: Tensor | None = None
    """Two rows: shares of a row that are known, and the answer's weight against the prior there."""
    importance: Tensor | None = None
    """Each input column's part in that share, if they are not all alike."""

    def predict(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        return np.array(self.classes)[self.predict_proba(model, x, mask).argmax(1)]

    def predict_proba(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        logs = [self.log_probabilities(model.dictionary, *block) for block in model.blocks(x, mask)]
        return torch.cat(logs).exp().numpy()

    def evaluate(self, model: Model, x: Any, y: Any) -> dict[str, Any]:
        if model.task == "cluster":
            return cluster_scores(self.predict(model, x), y)
        return class_scores(self.predict_proba(model, x), self.classes, y)

    def explain(self, model: Model, x: Any, mask: Any = None) -> list[Explanation]:
        """For each row of a table, the columns that weighed most."""

        def logits(rows: Tensor, seen: Tensor | None) -> Tensor:
            scaled = self.class_logits(model.dictionary, rows, seen) / self.temperature
            return scaled if self.offsets is None else scaled + self.offsets

        return by_occlusion(model, x, mask, logits)

    def class_logits(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        """Before calibration."""
        atoms = dictionary.atoms
        separate = separate_errors(x, mask, atoms, self.groups, dictionary.coder)
        if not self.joint_share:
            return error_logits(separate)
        whole = dictionary.complete(x, mask)
        joint = joint_errors(whole, atoms, self.groups, dictionary.projector)
        return blend(separate, joint, self.joint_share)

    def known_share(self, raw: Tensor) -> Tensor:
        known = (~raw.isnan()).double()
        return known.mean(1) if self.importance is None else known @ self.importance

    def log_probabilities(self, dictionary: Dictionary, raw: Tensor, rows: Masked) -> Tensor:
        logits = self.class_logits(dictionary, *rows) / self.temperature
        logs = (logits if self.offsets is None else logits + self.offsets).log_softmax(1)
        if self.trust is None or self.log_prior is None:
            return logs
        trust = torch.from_numpy(np.interp(self.known_share(raw), *self.trust.numpy()))
        return self.log_prior.lerp(logs, trust[:, None]).log_softmax(1)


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

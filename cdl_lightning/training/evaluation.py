"""Scoring a model on the held-out rows, beside a simple baseline.

The ``evaluate_...`` functions are final stages. Such a stage may calibrate the head, and its
outcome has the score.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator
from torch import Tensor

from cdl_lightning.base.complex_numbers import squared_magnitudes
from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.coders import GroupLasso, Lasso
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import kind_of_split
from cdl_lightning.data.statistics import column_moments, has_mixed_units, principal_axes
from cdl_lightning.dictionary.ksvd import objective
from cdl_lightning.model.body import Dictionary
from cdl_lightning.model.calibration import best_trust, brier_scores, calibrate
from cdl_lightning.model.heads import ClassifyingHead
from cdl_lightning.model.model import Model
from cdl_lightning.model.scores import per_class_scores
from cdl_lightning.training.losses import contrast
from cdl_lightning.training.partners import NearPartners
from cdl_lightning.training.state import FitState, Outcome

Measured = dict[str, object]
"""Entries of a model's summary, which can be written as JSON."""
HeadT = TypeVar("HeadT", bound=ClassifyingHead)

# Reconstructions, features and the candidates of a stage are scored on a sample of this size.
_SCORED_ROWS = 2000
# The PCA that is a reconstruction's baseline is fitted on this many training rows.
_BASELINE_ROWS = 4000
_ROWS_FOR_EMPTY_CODES = 64
_NT_XENT_TEMPERATURE = 0.2
# The normal distribution's quantile for an interval of 95%.
_Z_95 = 1.96
# A confusion matrix is kept for at most this many classes.
_MAX_CONFUSION_CLASSES = 200
# Each class gets scores of its own when one has this many times the rows of another.
_UNEQUAL_CLASS_RATIO = 1.5
# Trust is measured with each of these shares of the cells observed, on this many rows.
_OBSERVED_SHARES = (0.1, 0.3, 0.65)
_TRUST_ROWS = 300
# A measurement is left out if it observed this share of the cells, as in very narrow rows.
_NEARLY_ALL_CELLS = 0.9


# Scores and their intervals.


def score(
    rows: Rows,
    measure: str,
    value: float | np.floating,
    interval: Iterable[float],
    baseline: str,
    baseline_value: float,
) -> Measured:
    """The entry ``held_out`` of a model's summary.

    Args:
        rows: The rows that were scored.
        measure: The name of what was measured.
        value: The model's score.
        interval: The ends of a range that holds the score of new rows about 95% of the time.
        baseline: The name of a simple method to compare with.
        baseline_value: That method's score.
    """
    return {
        "rows": len(rows.distinct()),
        "split": kind_of_split(rows),
        "measure": measure,
        "value": float(value),
        "interval": [float(end) for end in interval],
        "baseline": baseline,
        "baseline_value": float(baseline_value),
    }


class Estimate(NamedTuple):
    mean: float
    standard_error: float

    def interval(self) -> tuple[float, float]:
        """Two standard errors to each side of the mean."""
        return self.mean - 2 * self.standard_error, self.mean + 2 * self.standard_error


def estimate_mean(values: ndarray, rows: Rows, weights: ndarray) -> Estimate:
    """The weighted mean of a value for each row, with its cluster-robust standard error.

    The rows of a group are not independent, so their deviations are summed before being squared.
    """
    mean = np.average(values, weights=weights)
    _, group_of_row = np.unique(rows.groups, return_inverse=True)
    group_deviations = np.bincount(group_of_row, weights * (values - mean)) / weights.sum()
    n_groups = len(group_deviations)
    variance = group_deviations @ group_deviations * n_groups / max(n_groups - 1, 1)
    return Estimate(float(mean), float(np.sqrt(variance)))


def accuracy_interval(
    is_correct: ndarray, rows: Rows, weights: ndarray, of_one_group: bool = False
) -> tuple[float, float]:
    """Wilson's interval, for as many independent rows as would give the same standard error.

    With ``of_one_group`` it is for a single new group, which varies more than the mean of all.
    """
    accuracy, standard_error = estimate_mean(is_correct, rows, weights)
    n_groups = len(np.unique(rows.groups))
    if of_one_group:
        standard_error *= (n_groups + 1) ** 0.5
    if standard_error > 1e-9:
        n_independent = accuracy * (1 - accuracy) / standard_error**2
    else:
        n_independent = n_groups
    kish_sample_size = weights.sum() ** 2 / (weights @ weights)

    z = _Z_95
    if rows.all_groups is not None:  # This is nearly the quantile of Student's t.
        z += 4 / max(n_groups, 2)
    return _wilson_interval(accuracy, n=min(kish_sample_size, n_independent), z=z)


def _wilson_interval(p: float, n: float, z: float) -> tuple[float, float]:
    """Wilson's score interval for a share ``p`` of ``n`` trials, at the normal quantile ``z``."""
    centre = p + z**2 / (2 * n)
    half_width = z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    scale = 1 + z**2 / n
    return max((centre - half_width) / scale, 0), min((centre + half_width) / scale, 1)


# Reconstructions.


def evaluate_reconstruction(state: FitState) -> Outcome:
    """The relative error of the held-out rows, and for a Lasso also its objective."""
    dictionary = state.model.require_dictionary()
    rng = state.rng("evaluation")
    train = state.split.train.sample(rng, _BASELINE_ROWS)
    held_out = state.split.held_out.sample(rng, _SCORED_ROWS)

    measured: Measured = {}
    if isinstance(dictionary.coder, Lasso | GroupLasso):
        rows = held_out if len(held_out) else train
        x, mask = rows.load(dictionary.atoms)
        measured["lasso_objective"] = objective(x, mask, dictionary.atoms, dictionary.coder)
    if len(held_out):
        measured["held_out"] = _reconstruction_score(dictionary, train, held_out)
    notes = _notes_on_empty_codes(dictionary, train, state.rng("empty codes"))
    return Outcome(measured=measured, notes=notes)


def _notes_on_empty_codes(dictionary: Dictionary, train: Rows, rng: Generator) -> tuple[str, ...]:
    x, mask = train.sample(rng, _ROWS_FOR_EMPTY_CODES).load(dictionary.atoms)
    if dictionary.code(x, mask).values.any():
        return ()
    return ("The codes of the training rows are empty: lower the coder's alpha or tolerance.",)


def _reconstruction_score(dictionary: Dictionary, train: Rows, held_out: Rows) -> Measured:
    """``||X - Z D|| / ||X||``, beside that of a PCA with as many components as a code has atoms."""
    x, mask = held_out.load(dictionary.atoms)
    codes = dictionary.code(x, mask)
    squared_error = _squared_relative_error(x, mask, codes.decode(dictionary.atoms), held_out)
    lower, upper = squared_error.interval()

    atoms_per_row = float((codes.values != 0).sum()) / len(x)
    n_components = max(1, round(atoms_per_row))
    train_x, _ = train.load(x)
    axes = principal_axes(train_x, n_components).axes
    pca_squared_error = _squared_relative_error(x, mask, x @ axes.mH @ axes, held_out)
    return score(
        held_out,
        measure="relative error",
        value=squared_error.mean**0.5,
        interval=np.sqrt([max(lower, 0), upper]),
        baseline=f"PCA, {n_components} components",
        baseline_value=pca_squared_error.mean**0.5,
    )


def _squared_relative_error(
    x: Tensor, mask: Tensor | None, reconstruction: Tensor, rows: Rows
) -> Estimate:
    """The ratio of residual to total energy: the rows' own ratios, weighted by their energies."""
    residual = x - reconstruction
    if mask is not None:
        residual = residual * mask
    energies = squared_magnitudes(x).sum(1).numpy() + 1e-300
    errors = squared_magnitudes(residual).sum(1).numpy()
    return estimate_mean(errors / energies, rows, weights=energies)


# Features.


def evaluate_contrast(state: FitState) -> Outcome:
    """NT-Xent between held-out rows and their neighbours, as codes and as they are."""
    model = state.model
    rng = state.rng("evaluation")
    rows = state.split.held_out.sample(rng, _SCORED_ROWS)
    if not len(rows):
        return Outcome()

    partners = rows
    if len(rows) > 2:
        draw_partners = NearPartners(rows, model.schema.image_shape, rng)
        partners = draw_partners(rows, rng)
    partner_positions = np.searchsorted(rows.index, partners.index)

    codes = model.encode(rows.raw()).to_dense()
    x, _ = rows.load()
    loss = _nt_xent_of_pairs(codes, partner_positions, rows)
    result = score(
        rows,
        measure="NT-Xent of neighbours (lower is better)",
        value=loss.mean,
        interval=loss.interval(),
        baseline="the rows as they are",
        baseline_value=_nt_xent_of_pairs(x, partner_positions, rows).mean,
    )
    return Outcome(measured={"held_out": result})


def _nt_xent_of_pairs(features: Tensor, partner_positions: ndarray, rows: Rows) -> Estimate:
    """The mean NT-Xent, where the positive of row i is the row at ``partner_positions[i]``."""
    directions = unit_rows(torch.cat([features, features[partner_positions]]).double())
    losses = contrast(directions @ directions.T, _NT_XENT_TEMPERATURE, reduction="none")
    pair_losses = losses.view(2, -1).mean(0)
    return estimate_mean(pair_losses.numpy(), rows, rows.weights)


# Classifiers.


def evaluate_classifier(state: FitState) -> Outcome:
    """Calibrate the head on the held-out rows, apply the class weights, and score it there."""
    model = state.model
    rng = state.rng("evaluation")
    train = state.split.train.labelled()
    held_out = state.split.held_out.labelled()
    class_sizes, class_weights = _class_sizes_and_weights(state)

    head = _calibrated_head(model, held_out, class_sizes, class_weights, rng)
    state.head = _with_class_weights(head, class_sizes, class_weights)
    if not len(held_out):
        return Outcome()

    probabilities = replace(model, head=state.head).predict_proba(model.block_of(held_out))
    nearest_means = _nearest_class_mean(
        train.cut_short().thinned(rng).sample(rng), held_out.cut_short().raw()
    )
    result = classifier_score(state, held_out, probabilities, {"nearest class mean": nearest_means})
    return Outcome(measured={"held_out": result})


def classifier_score(
    state: FitState, rows: Rows, probabilities: ndarray, baselines: Mapping[str, ndarray]
) -> Measured:
    """The entry ``held_out`` for these rows, of which the classifier had not learned.

    Args:
        state: The fit.
        rows: Labelled rows.
        probabilities: The classifier's, (rows, classes).
        baselines: The classes that simple methods predict, beside the commonest class, by name.
    """
    class_sizes, class_weights = _class_sizes_and_weights(state)
    predicted = probabilities.argmax(1)
    commonest = {"commonest class": (class_sizes * class_weights).argmax()}
    result = _accuracy_score(rows, predicted, {**baselines, **commonest}, class_weights)
    if len(class_sizes) <= _MAX_CONFUSION_CLASSES:
        result["confusion"] = _confusion(rows.targets, predicted, len(class_sizes)).tolist()
    if class_sizes.max() >= _UNEQUAL_CLASS_RATIO * class_sizes.min():
        result |= per_class_scores(probabilities, rows.targets, state.classes(), rows.weights)
    return result


def _class_sizes_and_weights(state: FitState) -> tuple[ndarray, ndarray]:
    train = state.split.train.labelled()
    class_sizes = np.bincount(train.targets, train.weights)
    class_weights = state.dataset.class_weights
    return class_sizes, np.ones(len(class_sizes)) if class_weights is None else class_weights


def _calibrated_head(
    model: Model, held_out: Rows, class_sizes: ndarray, class_weights: ndarray, rng: Generator
) -> ClassifyingHead:
    """The model's head with its prior, temperature, offsets and trust, before any class weights."""
    log_prior = torch.from_numpy(np.log(class_sizes / class_sizes.sum()))
    head = replace(model.require(ClassifyingHead), log_prior=log_prior)
    # Unless it is measured, the trust in a row equals the share of it that is observed.
    trust = torch.tensor([[0.0, 1.0], [0.0, 1.0]], dtype=torch.float64)
    if not len(held_out):
        return replace(head, offsets=torch.zeros_like(log_prior), trust=trust)

    chunks = model.chunks(model.block_of(held_out))
    logits = torch.cat([head.class_logits(model, *chunk.preprocessed) for chunk in chunks])
    temperature, offsets = calibrate(
        logits.numpy(),
        held_out.targets,
        class_sizes,
        row_weights=held_out.weights,
        class_weight_ratio=1 / class_weights.min(),  # The largest is 1.
    )
    head = replace(head, temperature=temperature, offsets=torch.from_numpy(offsets))
    if head.input_kind == "rows":
        trust = _measure_trust(replace(model, head=head), held_out, rng)
    return replace(head, trust=trust)


def _with_class_weights(
    head: ClassifyingHead, class_sizes: ndarray, class_weights: ndarray
) -> ClassifyingHead:
    """By Bayes' rule, a weight for a whole class multiplies its probability and its prior."""
    assert head.offsets is not None
    offsets = head.offsets + torch.from_numpy(np.log(class_weights))
    prior = class_sizes * class_weights / (class_sizes @ class_weights)
    return replace(head, offsets=offsets, log_prior=torch.from_numpy(np.log(prior)))


def _measure_trust(model: Model, held_out: Rows, rng: Generator) -> Tensor:
    """How far to believe a row with cells missing, found by hiding cells of held-out rows.

    The result is ``ClassifyingHead.trust``, (2, points). It runs from no trust in an empty row to
    full trust in a row that is as complete as the held-out rows usually are.
    """
    head = model.require(ClassifyingHead)
    log_prior = np.asarray(head.log_prior)
    raw = held_out.raw()
    usual_share = max(float(head.observed_share(raw).mean()), 1e-6)
    positions = np.resize(rng.permutation(len(raw)), _TRUST_ROWS)  # Few rows are used repeatedly.
    targets = held_out.targets[positions]

    points = [(0.0, 0.0), (usual_share, 1.0)]
    for chance_observed in _OBSERVED_SHARES:
        mask = _random_mask(_TRUST_ROWS, raw.shape[1], chance_observed, rng)
        observed_share = usual_share * mask.mean()
        if observed_share < _NEARLY_ALL_CELLS * usual_share:
            log_probabilities = np.log(model.predict_proba(raw[positions], mask) + 1e-300)
            points.append((observed_share, best_trust(log_probabilities, log_prior, targets)))
    return torch.tensor(sorted(points), dtype=torch.float64).T.contiguous()


def _random_mask(n_rows: int, n_columns: int, chance_observed: float, rng: Generator) -> ndarray:
    """A mask that observes each cell with the given chance, and at least one cell of each row."""
    mask = rng.random((n_rows, n_columns)) < chance_observed
    mask[np.arange(n_rows), rng.integers(n_columns, size=n_rows)] = True
    return mask


def _accuracy_score(
    held_out: Rows,
    predicted: ndarray,
    baselines: dict[str, ndarray | np.integer],
    class_weights: ndarray,
) -> Measured:
    """The weighted accuracy, beside the best of the ``baselines``, which map names to classes."""
    targets = held_out.targets
    weights = held_out.weights * class_weights[targets]
    baseline_accuracies = {
        name: np.average(classes == targets, weights=weights) for name, classes in baselines.items()
    }
    best_baseline = max(baselines, key=lambda name: baseline_accuracies[name])
    is_correct = predicted == targets
    return score(
        held_out,
        measure="accuracy",
        value=np.average(is_correct, weights=weights),
        interval=accuracy_interval(is_correct, held_out, weights),
        baseline=best_baseline,
        baseline_value=baseline_accuracies[best_baseline],
    )


def _nearest_class_mean(train: Rows, raw: Tensor) -> ndarray:
    """For each ``raw`` row, the class whose mean among the training rows is nearest.

    Columns in mixed units are standardised first. A missing cell counts as its column's mean.
    """
    train_raw = train.raw().double()
    mean, spread = column_moments(train_raw)
    scale = torch.where(spread > 0, spread, 1) if has_mixed_units(train_raw) else 1

    def standardised(rows: Tensor) -> Tensor:
        return ((rows - mean) / scale).nan_to_num()

    centroids = class_means(standardised(train_raw), torch.from_numpy(train.targets))
    return torch.cdist(standardised(raw), centroids).argmin(1).numpy()


def _confusion(targets: ndarray, predicted: ndarray, n_classes: int) -> ndarray:
    """The number of rows for each pair of classes, (true, predicted)."""
    counts = np.bincount(targets * n_classes + predicted, minlength=n_classes**2)
    return counts.reshape(n_classes, n_classes)


# Comparing the candidates of a stage.


@dataclass(frozen=True, eq=False)
class ValidatedHead(Generic[HeadT]):
    head: HeadT
    brier_scores: ndarray
    """Its score on each of a sample of the held-out rows. The sample is the same throughout."""


def best_on_validation(state: FitState, heads: Sequence[HeadT], step: int) -> ValidatedHead[HeadT]:
    """The head with the lowest Brier score on held-out rows. That score is logged at ``step``.

    With no such rows it is the first head, with a score of 0.
    """
    rows = state.split.held_out.labelled().sample(state.rng("judges"), _SCORED_ROWS)
    if not len(rows):
        return ValidatedHead(heads[0], brier_scores=np.zeros(1))

    model = state.model
    x, mask = rows.load(like=torch.empty(0, dtype=torch.float64))
    local_scores = []
    for head in heads:
        logits = head.class_logits(model, x, mask).numpy()
        local_scores.append(brier_scores(logits, rows.targets, rows.weights))

    # All ranks go by rank 0's scores, so that rounding cannot make them choose differently.
    scores = state.ranks.first(torch.from_numpy(np.stack(local_scores)))
    lowest_score, best_index = scores.mean(1).min(0)
    state.log("contrast_val_brier", float(lowest_score), step)
    return ValidatedHead(heads[int(best_index)], brier_scores=scores[best_index].numpy())

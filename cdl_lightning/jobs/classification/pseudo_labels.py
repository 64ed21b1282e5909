"""Pseudo-labels by label propagation, so that unlabelled rows join a classifier's training."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from scipy import sparse
from torch import Tensor

from cdl_lightning.base.linear import whitening_matrix
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import UNLABELLED
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.data.statistics import principal_axes, shortened
from cdl_lightning.dictionary.neighbours import Graph
from cdl_lightning.training.fit_data import PseudoLabels

# The graph holds the labelled rows, and unlabelled ones up to this many rows in all.
_GRAPH_ROWS = 5000
# With up to this many labels a class, too few are held out to trust their accuracy as it is.
_FEW_LABELS_PER_CLASS = 20

_EMBEDDING_AXES = 128
# Each axis is divided by this power of its variance. A power of 0.5 would whiten fully.
_EMBEDDING_WHITENING = 0.15

# Each round whitens by the present within-class covariance, and propagates the labels again.
_N_ROUNDS = 3
# In the softmax over cosines, a row's best logit leads its mean logit by this much on average.
_MEAN_LOGIT_LEAD = 10
_PROPAGATION_STEPS = 20
# The weight of a row's neighbours in propagation, against its own first estimate.
_NEIGHBOUR_WEIGHT = 0.9
# The share of each class's rows, the most confident ones, that get a pseudo-label.
_CONFIDENT_SHARE = 0.7
# The steps toward the classes' shares. Estimated shares may be far from the labels' own.
_BALANCING_STEPS = 4
_BALANCING_STEPS_IF_SHIFTED = 40

_EM_STEPS = 20
# From the first of these total variation distances to the second, estimated class shares
# gradually take over from those of the labelled rows.
_NOISE_DISTANCE = 0.15
_CLEAR_DISTANCE = 0.25


def pseudo_label(
    dataset: Dataset,
    split: Split,
    preprocessing: Preprocessing,
    accuracy_to_match: float,
    seed: int,
) -> PseudoLabels | None:
    """Pseudo-labels, or None if most rows have a label or propagation does badly.

    Args:
        dataset: The data whose rows are labelled.
        split: Its split. The held-out rows' labels test the propagation.
        preprocessing: Makes the rows in which neighbours are sought.
        accuracy_to_match: That of a classifier of the labelled rows alone.
        seed: The run's seed.
    """
    rows = split.everything
    is_labelled = rows.targets >= 0
    if is_labelled.mean() > 0.5 or is_labelled.sum() > _GRAPH_ROWS // 2:
        return None

    positions = _graph_positions(is_labelled, numpy_stream(seed, "guesses"))
    raw = rows[positions].raw()
    targets = rows[positions].targets
    is_held_out = split.is_held_out[positions]
    x, _ = preprocessing.fit(raw, None, dataset.schema)(raw)
    points = _embed(x)

    from_training = propagate_labels(points, np.where(is_held_out, UNLABELLED, targets))
    if _is_less_accurate(from_training.likeliest, targets, is_held_out, accuracy_to_match):
        return None

    validation_targets = np.where(is_held_out, targets, from_training.confident)
    final_targets = propagate_labels(points, targets).confident
    return PseudoLabels(
        dataset,
        for_validation=_all_targets_with(rows, positions, validation_targets),
        final=_all_targets_with(rows, positions, final_targets),
    )


def _graph_positions(is_labelled: ndarray, rng: np.random.Generator) -> ndarray:
    """The sorted positions of all labelled rows, and of random others that fill the graph."""
    labelled = np.flatnonzero(is_labelled)
    unlabelled = np.flatnonzero(~is_labelled)
    n_drawn = min(len(unlabelled), _GRAPH_ROWS - len(labelled))
    drawn = rng.choice(unlabelled, n_drawn, replace=False)
    return np.sort(np.concatenate([labelled, drawn]))


def _embed(x: Tensor) -> Tensor:
    """The rows along their leading principal axes, a little whitened."""
    x = shortened(x - x.median(0).values).float()
    x = x - x.mean(0)
    axes, variances = principal_axes(x, _EMBEDDING_AXES)
    return x @ axes.T * variances**-_EMBEDDING_WHITENING


def _is_less_accurate(
    predicted: ndarray, targets: ndarray, is_held_out: ndarray, accuracy_to_match: float
) -> bool:
    """Whether the held-out labels show that; if labels are few, by two standard errors."""
    is_labelled = targets >= 0
    is_correct = (predicted == targets)[is_held_out & is_labelled]
    n_tested = len(is_correct)
    if not n_tested:
        return False

    n_correct = is_correct.sum()
    n_classes = targets.max() + 1
    margin = 0.0
    if is_labelled.sum() <= _FEW_LABELS_PER_CLASS * n_classes:
        # This is p (1 - p) / n with one right and one wrong row added, so that it is never 0.
        variance = (n_correct + 1) * (n_tested - n_correct + 1) / (n_tested + 2) ** 3
        margin = 2 * math.sqrt(variance)
    return n_correct / n_tested + margin < accuracy_to_match


def _all_targets_with(rows: Rows, positions: ndarray, targets: ndarray) -> ndarray:
    """A copy of every row's target, with these ``targets`` at the ``positions``."""
    all_targets = rows.all_targets.copy()
    all_targets[positions] = targets
    return all_targets


# Label propagation.


class Propagated(NamedTuple):
    likeliest: ndarray
    """Every row's likeliest class."""
    confident: ndarray
    """The given targets, with the likeliest class filled in for the more confident other rows."""


def propagate_labels(points: Tensor, targets: ndarray) -> Propagated:
    """Infer the classes of the points whose target is ``UNLABELLED``.

    Each round whitens within the classes that the last round was confident of, classifies by their
    means, and propagates those probabilities over the kNN graph.
    """
    is_labelled = targets >= 0
    one_hot = np.eye(int(targets.max()) + 1)[targets[is_labelled]]
    class_shares = _class_shares(points, torch.from_numpy(targets))
    is_shifted = not np.allclose(class_shares, one_hot.mean(0))
    n_balancing_steps = _BALANCING_STEPS_IF_SHIFTED if is_shifted else _BALANCING_STEPS
    points = unit_rows(points)

    confident = targets
    for _ in range(_N_ROUNDS):
        round_targets = torch.from_numpy(confident)
        whitened = _whiten_within_classes(points, round_targets)
        start = _probabilities_by_class_means(whitened, round_targets)
        start[is_labelled] = one_hot
        probabilities = _diffuse(start, _transition_matrix(whitened), is_labelled)
        _balance(probabilities, class_shares, n_balancing_steps)
        confident = _most_confident(probabilities)
        confident[is_labelled] = targets[is_labelled]
    return Propagated(likeliest=probabilities.argmax(1), confident=confident)


def _whiten_within_classes(points: Tensor, targets: Tensor) -> Tensor:
    """All points at unit length, after whitening by the labelled ones' within-class covariance."""
    is_labelled = targets >= 0
    labelled_points = points[is_labelled]
    classes = targets[is_labelled]
    deviations = labelled_points - class_means(labelled_points, classes)[classes]
    covariance = deviations.T @ deviations / len(deviations)
    # The fewer rows there are for each dimension, the more the covariance is shrunk.
    shrinkage = 0.5 * (1 + 4 * points.shape[1] / len(deviations))
    return unit_rows(points @ whitening_matrix(covariance, shrinkage, floor=1e-9))


def _probabilities_by_class_means(points: Tensor, targets: Tensor) -> ndarray:
    """(rows, classes): a softmax over each unit point's cosines with the labelled class means."""
    is_labelled = targets >= 0
    centroids = unit_rows(class_means(points[is_labelled], targets[is_labelled]))
    cosines = points @ centroids.T
    mean_lead = (cosines.amax(1) - cosines.mean(1)).mean().clamp_min(1e-9)
    logits = _MEAN_LOGIT_LEAD * cosines / mean_lead
    return logits.double().softmax(1).numpy()


def _transition_matrix(points: Tensor) -> sparse.csr_array:
    """The symmetrised kNN graph of the points, with rows that sum to 1."""
    neighbours = Graph(points).neighbours
    n_points, n_neighbours = neighbours.shape
    row_starts = n_neighbours * np.arange(n_points + 1)
    edges = sparse.csr_array(
        (np.ones(neighbours.size), neighbours.ravel(), row_starts), shape=(n_points, n_points)
    )
    edges = edges + edges.T
    return sparse.csr_array(edges / edges.sum(1)[:, None])


def _diffuse(start: ndarray, transitions: sparse.csr_array, is_labelled: ndarray) -> ndarray:
    """Mix each row's ``start`` with its neighbours' probabilities. Labelled rows keep theirs."""
    labels = start[is_labelled]
    probabilities = start
    for _ in range(_PROPAGATION_STEPS):
        of_neighbours = transitions @ probabilities
        probabilities = _NEIGHBOUR_WEIGHT * of_neighbours + (1 - _NEIGHBOUR_WEIGHT) * start
        probabilities[is_labelled] = labels
    return probabilities


def _balance(probabilities: ndarray, class_shares: ndarray, n_steps: int) -> None:
    """In place, scale the classes toward their shares, so that no class swallows another.

    These are Sinkhorn's iterations, damped by the square root.
    """
    for _ in range(n_steps):
        probabilities *= np.sqrt(class_shares / probabilities.mean(0))
        probabilities /= probabilities.sum(1, keepdims=True)


def _most_confident(probabilities: ndarray) -> ndarray:
    """Each row's likeliest class if it is among that class's surest rows, else ``UNLABELLED``."""
    likeliest = probabilities.argmax(1)
    targets = np.full_like(likeliest, UNLABELLED)
    for target in range(probabilities.shape[1]):
        members = np.flatnonzero(likeliest == target)
        surest_first = members[np.argsort(-probabilities[members, target])]
        n_confident = int(_CONFIDENT_SHARE * len(members))
        targets[surest_first[:n_confident]] = target
    return targets


# The classes' shares among all rows.


def _class_shares(points: Tensor, targets: Tensor) -> ndarray:
    """The classes' shares among all points, which need not be those among the labelled ones.

    Both EM's first step and its limit err toward the labelled rows' own shares, so the furthest
    estimate counts. It is noisy, and replaces those shares only where they clearly differ.
    """
    is_labelled = targets >= 0
    one_hot = F.one_hot(targets[is_labelled]).double()
    labelled_shares = one_hot.mean(0)
    estimates = _em_class_shares(points.double(), is_labelled, one_hot)

    distances = (estimates - labelled_shares).abs().sum(1) / 2
    weight = (distances.max() - _NOISE_DISTANCE) / (_CLEAR_DISTANCE - _NOISE_DISTANCE)
    return labelled_shares.lerp(estimates[distances.argmax()], weight.clamp(0, 1)).numpy()


def _em_class_shares(points: Tensor, is_labelled: Tensor, one_hot: Tensor) -> Tensor:
    """(steps, classes): the shares after each step of EM for a mixture with one covariance.

    The first step fits the labelled points alone, whose labels are ``one_hot``.
    """
    fitted_points = points[is_labelled]
    responsibilities = one_hot
    estimates = []
    for _ in range(_EM_STEPS):
        responsibilities = _lda_posteriors(points, fitted_points, responsibilities)
        responsibilities[is_labelled] = one_hot
        estimates.append(responsibilities.mean(0))
        fitted_points = points
    return torch.stack(estimates)


def _lda_posteriors(points: Tensor, fitted_points: Tensor, responsibilities: Tensor) -> Tensor:
    """Each point's class probabilities by linear discriminant analysis, (points, classes).

    The Gaussians are fitted to ``fitted_points``, whose soft labels are ``responsibilities``.
    This is one step of the EM that estimates the classes' shares.
    """
    n_fitted, width = fitted_points.shape
    class_sizes = responsibilities.sum(0)
    means = responsibilities.T @ fitted_points / class_sizes[:, None]
    within = (fitted_points.T @ fitted_points - (means.T * class_sizes) @ means) / n_fitted

    shrinkage = 1 + width / n_fitted
    mean_variance = within.diagonal().mean() + 1e-12
    covariance = (within + shrinkage * mean_variance * torch.eye(width)) / (1 + shrinkage)

    slopes = torch.linalg.solve(covariance, means.T)
    log_prior = responsibilities.mean(0).log()
    logits = points @ slopes - (means * slopes.T).sum(1) / 2 + log_prior
    return logits.softmax(1)

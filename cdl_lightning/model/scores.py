"""Scores of a model's answers against known labels.

In every function, ``y`` holds the user's label for each row. Rows with no label are left out of
the scores that need one, and ``rows_without_labels`` counts them if there are any.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.tensors import nearest, unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.labels import encode_labels, label_key, match_labels, require_known_class
from cdl_lightning.data.rows import Masked
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.tensor_file import Json

_ANOMALY_LABELS = {"1", "anomaly", "anomalous", "outlier", "abnormal", "true", "yes"}
_NORMAL_LABELS = {"0", "normal", "inlier", "false", "no"}
# The log loss clips probabilities here, so that it stays finite.
_MIN_PROBABILITY = 1e-15
# Each row's nearest neighbour is sought among at most this many.
_MOST_NEIGHBOUR_ROWS = 10_000


def class_scores(probabilities: ndarray, classes: Sequence[object], y: UserInput) -> Json:
    """The accuracy, log loss, recalls and ROC-AUC of (rows, classes) ``probabilities``.

    A row whose label is none of the ``classes`` counts as an error in the accuracy, and is left
    out of the other scores.
    """
    if y is None:
        raise ValueError("scoring a classifier needs labels: give y, or --data.label")
    targets = match_labels(y, classes, len(probabilities))
    has_label = targets >= 0
    probabilities = probabilities[has_label]
    targets = targets[has_label]
    unknown_class = len(classes)
    if not len(targets):  # This is refused in the same words as rows of only unknown classes.
        targets = np.array([unknown_class])
    require_known_class(targets, classes)

    is_known = targets != unknown_class
    true_class_probabilities = probabilities[np.flatnonzero(is_known), targets[is_known]]
    scores: Json = {
        "rows": len(targets),
        "accuracy": float((probabilities.argmax(1) == targets).mean()),
        "log_loss": float(-np.log(true_class_probabilities.clip(_MIN_PROBABILITY)).mean()),
    }
    scores |= per_class_scores(probabilities[is_known], targets[is_known], classes)
    if not is_known.all():
        scores["rows_of_unknown_classes"] = int((~is_known).sum())
    return scores | _count_of_unlabelled(has_label)


def _count_of_unlabelled(has_label: ndarray) -> Json:
    if has_label.all():
        return {}
    return {"rows_without_labels": int((~has_label).sum())}


def per_class_scores(
    probabilities: ndarray,
    targets: ndarray,
    classes: Sequence[object],
    weights: ndarray | None = None,
) -> Json:
    """The recall of each class that has rows, and of two or more, the mean one-vs-rest ROC-AUC.

    Args:
        probabilities: (rows, classes).
        targets: Each row's position in ``classes``.
        classes: Their names are the keys of the recalls.
        weights: The rows' weights in the ROC-AUC.
    """
    from sklearn.metrics import roc_auc_score

    present_targets = np.unique(targets)
    is_correct = probabilities.argmax(1) == targets
    recall = {
        str(classes[target]): float(is_correct[targets == target].mean())
        for target in present_targets
    }
    if len(present_targets) < 2:
        return {"recall": recall}
    one_hot = targets[:, None] == present_targets
    area = roc_auc_score(one_hot, probabilities[:, present_targets], sample_weight=weights)
    return {"recall": recall, "roc_auc": float(area)}


def cluster_scores(clusters: ndarray, y: UserInput) -> Json:
    """The number of ``clusters``, and with labels, how well the two partitions agree.

    The accuracy is that of the best one-to-one matching of clusters to classes.
    """
    from scipy.optimize import linear_sum_assignment
    from sklearn.metrics.cluster import adjusted_mutual_info_score, contingency_matrix

    scores: Json = {"rows": len(clusters), "clusters": len(np.unique(clusters))}
    if y is None:
        return scores
    targets = encode_labels(y, unlabelled=None, n_rows=len(clusters)).targets
    has_label = targets >= 0
    if not has_label.any():
        raise ValueError("no row has a label to compare the clusters with")

    targets = targets[has_label]
    clusters = clusters[has_label]
    counts = contingency_matrix(targets, clusters)
    matching = linear_sum_assignment(-counts)
    scores["accuracy"] = float(counts[matching].sum() / len(targets))
    scores["adjusted_mutual_information"] = adjusted_mutual_info_score(targets, clusters)
    return scores | _count_of_unlabelled(has_label)


def detection_scores(scores: ndarray, threshold: float, y: UserInput) -> Json:
    """The share of anomaly ``scores`` above the ``threshold``, and how well they match any labels.

    A measure is left out where it is undefined, as the precision is if no row is flagged.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    is_flagged = scores > threshold
    measures: Json = {"rows": len(scores), "flagged": float(is_flagged.mean())}
    if y is None:
        return measures

    labels, targets = encode_labels(y, unlabelled=None, n_rows=len(scores))
    has_label = targets >= 0
    is_anomaly = _marks_anomaly(labels)[targets[has_label]]
    scores = scores[has_label]
    is_flagged = is_flagged[has_label]

    measures["accuracy"] = float((is_flagged == is_anomaly).mean())
    if is_flagged.any():
        measures["precision"] = float(is_anomaly[is_flagged].mean())
    if is_anomaly.any():
        measures["recall"] = float(is_flagged[is_anomaly].mean())
    if is_anomaly.any() and not is_anomaly.all():
        measures["roc_auc"] = float(roc_auc_score(is_anomaly, scores))
        measures["average_precision"] = float(average_precision_score(is_anomaly, scores))
    return measures | _count_of_unlabelled(has_label)


def _marks_anomaly(labels: ndarray) -> ndarray:
    """For each of the different labels, whether it stands for an anomaly.

    Of -1 and 1, as ``predict`` gives them, -1 does. Otherwise every label does but 0 and words
    such as "normal". Labels that show neither convention are refused.
    """
    keys = [label_key(label).lower() for label in labels.tolist()]
    if "-1" in keys and set(keys) <= {"-1", "1"}:
        return np.array(keys) == "-1"
    has_normal_label = any(key in _NORMAL_LABELS for key in keys)
    are_all_anomalies = bool(keys) and set(keys) <= _ANOMALY_LABELS
    if has_normal_label or are_all_anomalies:
        return np.array([key not in _NORMAL_LABELS for key in keys])
    raise ValueError(f"the labels {keys[:5]} do not show the anomalies: call the others 'normal'")


def code_scores(atoms: Tensor, coder: Coder, blocks: Iterable[Masked], y: UserInput) -> Json:
    """The relative error, the share of unused atoms, and with labels, the accuracy of 1-NN.

    Args:
        atoms: The unit atoms.
        coder: It codes the rows.
        blocks: The preprocessed rows and their masks, a few at a time.
        y: The labels of all those rows, or None.
    """
    from cdl_lightning.dictionary.metrics import ReconstructionError, UnusedAtoms

    error = ReconstructionError(sync_on_compute=False)
    unused_atoms = UnusedAtoms(len(atoms), sync_on_compute=False)
    codes_by_block = []
    for x, mask in blocks:
        block_codes = code_with(coder, x, atoms, mask)
        error.update(block_codes.decode(atoms), x, mask)
        unused_atoms.update(block_codes)
        codes_by_block.append(block_codes)
    codes = Codes.collect(codes_by_block, sum(map(len, codes_by_block)))

    scores: Json = {
        "rows": len(codes),
        "reconstruction_error": float(error.compute()),
        "unused_atoms": float(unused_atoms.compute()),
    }
    if y is None:
        return scores
    targets = encode_labels(y, unlabelled=None, n_rows=len(codes)).targets
    scores["accuracy"] = _nearest_neighbour_accuracy(codes, torch.from_numpy(targets))
    return scores | _count_of_unlabelled(targets >= 0)


def _nearest_neighbour_accuracy(codes: Codes, targets: Tensor) -> float:
    """The share of rows that have the label of the other row whose code is nearest by cosine."""
    refuse_complex("scoring codes by their labels", codes.values)
    row_indices = (targets >= 0).nonzero()[:, 0]
    if len(row_indices) < 2:
        raise ValueError("scoring the codes by their labels needs at least 2 labelled rows")
    stride = math.ceil(len(row_indices) / _MOST_NEIGHBOUR_ROWS)
    row_indices = row_indices[::stride]

    targets = targets[row_indices]
    sample = Codes(codes.indices[row_indices], codes.values[row_indices].float(), codes.n_atoms)
    unit_codes = unit_rows(sample.to_dense())
    neighbours = nearest(unit_codes, unit_codes, k=1, skip_self=True).indices[:, 0]
    return float((targets[neighbours] == targets).double().mean())

"""Scores of a model's answers against known labels."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import nearest, unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.labels import encode_labels, label_key, match_labels, require_known_class
from cdl_lightning.data.rows import Masked

_ANOMALY_WORDS = {"anomaly", "anomalous", "outlier", "abnormal", "true", "yes"}
_NORMAL_WORDS = {"normal", "inlier", "false", "no"}
# Each row's nearest neighbour is sought among about this many.
_NEIGHBOUR_ROWS = 10_000


def class_scores(probabilities: ndarray, classes: Sequence[Any], y: Any) -> dict[str, Any]:
    """Over the rows that have a label. A class that the model does not know counts as an error."""
    if y is None:
        raise ValueError("scoring a classifier needs labels: give y, or --data.label")
    targets = match_labels(y, classes, len(probabilities))
    probabilities, targets = probabilities[targets >= 0], targets[targets >= 0]
    require_known_class(targets if len(targets) else np.array([len(classes)]), classes)
    known = targets < len(classes)
    own = probabilities[np.flatnonzero(known), targets[known]]
    scores = {
        "rows": len(targets),
        "accuracy": float((probabilities.argmax(1) == targets).mean()),
        "log_loss": float(-np.log(own.clip(1e-15)).mean()),
    } | per_class_scores(probabilities[known], targets[known], classes)
    return scores | ({} if known.all() else {"rows_of_unknown_classes": int((~known).sum())})


def per_class_scores(
    probabilities: ndarray, targets: ndarray, classes: Sequence[Any], weights: ndarray | None = None
) -> dict[str, Any]:
    """Each class's recall, and the mean one-against-the-rest ROC-AUC."""
    from sklearn.metrics import roc_auc_score

    present, right = np.unique(targets), probabilities.argmax(1) == targets
    recall = {str(classes[c]): float(right[targets == c].mean()) for c in present}
    if len(present) < 2:
        return {"recall": recall}
    truth = targets[:, None] == present
    area = roc_auc_score(truth, probabilities[:, present], sample_weight=weights)
    return {"recall": recall, "roc_auc": float(area)}


def cluster_scores(clusters: ndarray, y: Any) -> dict[str, Any]:
    """With labels: the accuracy after Hungarian matching, and the adjusted mutual information."""
    from scipy.optimize import linear_sum_assignment
    from sklearn.metrics.cluster import adjusted_mutual_info_score, contingency_matrix

    result: dict[str, Any] = {"rows": len(clusters), "clusters": len(np.unique(clusters))}
    if y is None:
        return result
    targets = encode_labels(y, None, len(clusters))[1]
    if not (known := targets >= 0).any():
        raise ValueError("no row has a label to compare the clusters with")
    counts = contingency_matrix(targets[known], clusters[known])
    return result | {
        "accuracy": float(counts[linear_sum_assignment(-counts)].sum() / known.sum()),
        "adjusted_mutual_information": adjusted_mutual_info_score(targets[known], clusters[known]),
    }


def detection_scores(scores: ndarray, threshold: float, y: Any) -> dict[str, Any]:
    """The share that is flagged; and with labels, how well that finds the anomalies."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    flagged = scores > threshold
    result: dict[str, Any] = {"rows": len(scores), "flagged": float(flagged.mean())}
    if y is None:
        return result
    names, targets = encode_labels(y, None, len(scores))
    known = targets >= 0
    truth, scores, flagged = _is_anomaly(names)[targets[known]], scores[known], flagged[known]
    result["accuracy"] = float((flagged == truth).mean())
    if flagged.any():
        result["precision"] = float(truth[flagged].mean())
    if truth.any():
        result["recall"] = float(flagged[truth].mean())
    if truth.any() and not truth.all():
        result["roc_auc"] = float(roc_auc_score(truth, scores))
        result["average_precision"] = float(average_precision_score(truth, scores))
    return result


def _is_anomaly(names: ndarray) -> ndarray:
    """For each label. Of -1 and 1, as ``predict`` gives them, -1 is one; else 0 is normal."""
    keys = [label_key(name).lower() for name in names.tolist()]
    if "-1" in keys and set(keys) <= {"-1", "1"}:
        return np.array(keys) == "-1"
    if keys and ({"0", *_NORMAL_WORDS} & set(keys) or set(keys) <= {"1", *_ANOMALY_WORDS}):
        return ~np.isin(keys, ["0", *_NORMAL_WORDS])
    raise ValueError(f"the labels {keys[:5]} do not show the anomalies: call the others 'normal'")


def code_scores(atoms: Tensor, coder: Coder, blocks: Iterable[Masked], y: Any) -> dict[str, Any]:
    """The relative error; and with labels, the leave-one-out accuracy of 1-NN on the codes."""
    from cdl_lightning.dictionary.metrics import ReconstructionError, UnusedAtoms

    error = ReconstructionError(sync_on_compute=False)
    unused_atoms = UnusedAtoms(len(atoms), sync_on_compute=False)
    parts = []
    for x, mask in blocks:
        codes = code_with(coder, x, atoms, mask)
        error.update(codes.decode(atoms), x, mask)
        unused_atoms.update(codes)
        parts.append(codes)
    codes = Codes.collect(parts, sum(map(len, parts)))
    result = {
        "rows": len(codes),
        "reconstruction_error": float(error.compute()),
        "unused_atoms": float(unused_atoms.compute()),
    }
    if y is None:
        return result
    targets = torch.from_numpy(encode_labels(y, None, len(codes))[1])
    known = (targets >= 0).nonzero()[:, 0]
    if len(known) < 2:
        raise ValueError("scoring the codes by their labels needs at least 2 labelled rows")
    known = known[:: -(-len(known) // _NEIGHBOUR_ROWS)]
    z = unit_rows(Codes(codes.indices[known], codes.values[known].float(), len(atoms)).to_dense())
    neighbours = nearest(z, z, 1, skip_self=True)[1][:, 0]
    agree = targets[known][neighbours] == targets[known]
    return result | {"accuracy": float(agree.double().mean())}

"""Class sub-dictionaries as a scikit-learn classifier."""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Reordered, repeats_for, row_hashes
from cdl_lightning.data.labels import encode_labels
from cdl_lightning.dictionary.penalties import Penalty
from cdl_lightning.jobs.estimator import DictionaryEstimator

# Larger data may be on disk, and are read in their own order.
_SORTED_NUMBERS = 2**24


class DictionaryClassifier(ClassifierMixin, DictionaryEstimator):
    """Predicts the class whose atoms explain a row best.

    Preprocessing, size and decision rule are chosen by cross-validation on the training rows,
    and probabilities are calibrated on held-out ones. Where most rows have no label, they are
    learned from too, with pseudo-labels.

    Args:
        random_state: Makes the fit repeat exactly.
        n_atoms: The total over all classes.
        sparsity: The atoms that each class may use for a row.
        penalty: IDL, IDB or ITDB, to keep the classes' atoms apart.
        steps: Steps of contrastive pretraining.
        contrast_steps: Steps of the last stage, which trains the classes against each other.
        unlabelled: The label that means "none", besides None and NaN. By default -1, unless
            it has to be a class.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.
    """

    def __init__(
        self,
        random_state: Any = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        penalty: Penalty | None = None,
        steps: int | None = None,
        contrast_steps: int | None = None,
        unlabelled: Any = "auto",
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.kinds = kinds
        self.random_state, self.n_atoms, self.sparsity = random_state, n_atoms, sparsity
        self.penalty, self.steps, self.unlabelled = penalty, steps, unlabelled
        self.contrast_steps = contrast_steps

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A row's weight acts as that many copies of it, in proportion to the others."""
        if y is None:
            raise ValueError(
                "DictionaryClassifier requires y to be passed, but the target y is None"
            )
        x = self._training_rows(X)
        column = column_or_1d(y, warn=True)
        check_consistent_length(range(len(x.rows)), column)
        y = y if isinstance(y, list) and np.ndim(y) == 1 else column
        classes, targets = encode_labels(y, self.unlabelled)
        check_classification_targets(classes[targets[targets >= 0]])
        if (order := _training_order(x.rows, targets, sample_weight)) is not None:
            x, targets = replace(x, rows=Reordered(x.rows, order), ids=None), targets[order]
        labels = np.array([*classes.tolist(), None], object)[targets]
        settings = {"steps": self.steps, "contrast_steps": self.contrast_steps}
        self._train(
            x, labels, {"unlabelled": None}, task="classify", penalty=self.penalty, **settings
        )
        classes = classes[np.unique(targets[targets >= 0])]
        self.classes_ = (
            classes.astype(object)
            if column.dtype == object and classes.dtype.kind == "U"
            else classes
        )
        return self

    def predict_proba(self, X: Any) -> ndarray:
        x = self._new_rows(X)
        return self.model_.predict_proba(x)

    def predict(self, X: Any) -> ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _training_order(x: Any, targets: ndarray, sample_weight: Any) -> ndarray | None:
    """Rows repeated by weight, in an order of their own, so the one they came in has no effect."""
    is_small = math.prod(x.shape) <= _SORTED_NUMBERS
    if sample_weight is None and not is_small:
        return None
    weights = np.ones(len(x)) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != (len(x),):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {len(x)} rows")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError("sample weights must be finite, at least zero, and not all zero")
    order = np.flatnonzero(weights)
    if is_small:
        order = order[np.lexsort((weights[order], targets[order], row_hashes(x[order])))]
    return np.repeat(order, repeats_for(weights[order], targets[order], numpy_stream(0, "weights")))

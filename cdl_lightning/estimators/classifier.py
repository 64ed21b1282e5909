"""Class sub-dictionaries as a scikit-learn classifier."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d

from cdl_lightning.data.labels import encode_labels
from cdl_lightning.dictionary.penalties import Penalty
from cdl_lightning.estimators.base import DictionaryEstimator


class DictionaryClassifier(ClassifierMixin, DictionaryEstimator):
    """Predicts the class whose atoms leave the smallest residual.

    Preprocessing, size and decision rule are chosen by cross-validation on the training rows,
    and probabilities are calibrated on held-out ones. Rows without a label only pretrain.

    Args:
        random_state: Makes the fit repeat exactly.
        n_atoms: The total over all classes.
        sparsity: The atoms that each class may use for a row.
        penalty: IDL, IDB or ITDB, to keep the classes' atoms apart.
        steps: Steps of contrastive pretraining.
        unlabelled: The label that means "none", besides None and NaN. By default -1, unless
            it has to be a class.
    """

    def __init__(
        self,
        random_state: Any = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        penalty: Penalty | None = None,
        steps: int | None = None,
        unlabelled: Any = "auto",
    ) -> None:
        self.random_state, self.n_atoms, self.sparsity = random_state, n_atoms, sparsity
        self.penalty, self.steps, self.unlabelled = penalty, steps, unlabelled

    def fit(self, X: Any, y: Any) -> Self:
        if y is None:
            raise ValueError(
                "DictionaryClassifier requires y to be passed, but the target y is None"
            )
        x = self._training_rows(X)
        column = column_or_1d(y, warn=True)
        check_consistent_length(x, column)
        y = y if isinstance(y, list) and np.ndim(y) == 1 else column
        classes, targets = encode_labels(y, self.unlabelled)
        check_classification_targets(classes[targets[targets >= 0]])
        data = {"unlabelled": self.unlabelled}
        self._train(x, y, data, task="classify", penalty=self.penalty, steps=self.steps)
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

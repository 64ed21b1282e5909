"""Anomaly detection by residual, as a scikit-learn outlier detector."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import OutlierMixin

from cdl_lightning.estimators.base import DictionaryEstimator
from cdl_lightning.model.heads import Detector


class DictionaryDetector(OutlierMixin, DictionaryEstimator):
    """Flags the rows that an ensemble of dictionaries reconstructs badly.

    No member scores a row that it was fitted on, so training rows and new rows share one scale.

    Args:
        contamination: The share of rows like the training rows that ``predict`` flags with -1.
        novelty: True if the training rows are all normal. The dictionaries can then follow them
            closely, which would also learn any outliers among them.
        random_state: Makes the fit repeat exactly.
        n_atoms: The total over all members.
        sparsity: The atoms that each member may use for a row.
    """

    def __init__(
        self,
        contamination: float = 0.05,
        novelty: bool = False,
        random_state: Any = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
    ) -> None:
        self.contamination, self.novelty, self.random_state = contamination, novelty, random_state
        self.n_atoms, self.sparsity = n_atoms, sparsity

    def fit(self, X: Any, y: Any = None) -> Self:
        settings = {"contamination": self.contamination, "novelty": self.novelty}
        self._train(self._training_rows(X), None, {}, task="detect", **settings)
        self.offset_ = -self.model_.require(Detector).threshold
        return self

    def score_samples(self, X: Any) -> ndarray:
        """Higher is more normal."""
        x = self._new_rows(X)
        return -self.model_.anomaly_score(x)

    def decision_function(self, X: Any) -> ndarray:
        """Negative for anomalies."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)

    def feature_shares(self, X: Any) -> ndarray:
        """Each feature's share of each row's score; a row's shares sum to 1."""
        x = self._new_rows(X)
        return self.model_.feature_shares(x)

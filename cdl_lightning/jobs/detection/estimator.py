"""Anomaly detection by residual, as a scikit-learn outlier detector."""

from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import OutlierMixin

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.jobs.estimator import DictionaryEstimator, float_type
from cdl_lightning.model.reasons import Explanation


class DictionaryDetector(OutlierMixin, DictionaryEstimator):
    """Flags the rows that an ensemble of dictionaries reconstructs badly.

    The threshold comes from each training row's score by the members that have not seen it. So it
    is right for new rows; with ``novelty=True`` the training rows themselves look more normal.

    Args:
        contamination: The share of rows like the training rows that ``predict`` flags with -1.
        novelty: True if the training rows are all normal. The dictionaries can then follow them
            closely, which would also learn any outliers among them.
        random_state: Makes the fit repeat exactly.
        n_atoms: The total over all members.
        sparsity: The atoms that each member may use for a row.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.
    """

    def __init__(
        self,
        contamination: float = 0.05,
        novelty: bool = False,
        random_state: Any = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.kinds = kinds
        self.contamination, self.novelty, self.random_state = contamination, novelty, random_state
        self.n_atoms, self.sparsity = n_atoms, sparsity

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """With ``groups``, the threshold is right for the rows of new groups."""
        settings = {"contamination": self.contamination, "novelty": self.novelty}
        x = self._training_rows(X)
        self._train(Dataset.checked(x, groups=groups), float_type(x), task="detect", **settings)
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
        """Each column's share of each row's score; a row's shares sum to 1."""
        x = self._new_rows(X)
        shares, table = self.model_.feature_shares(x), self.model_.schema.table
        if table is None:
            return shares
        by_column = np.split(shares, np.cumsum([len(column.features) for column in table])[:-1], 1)
        sums = {column.name: part.sum(1) for column, part in zip(table, by_column, strict=True)}
        names = getattr(self, "feature_names_in_", sums)
        return np.stack([sums.get(name, np.zeros(len(shares))) for name in names], 1)

    def explain(self, X: Any) -> list[Explanation]:
        """For each row: the columns at fault, what they hold, and what was expected."""
        x = self._new_rows(X)
        return self.model_.explain(x)

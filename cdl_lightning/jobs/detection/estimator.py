"""Anomaly detection by residual, as a scikit-learn outlier detector."""

from typing import Self

import numpy as np
from numpy import ndarray
from sklearn.base import OutlierMixin

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.jobs.estimator import DictionaryEstimator, RandomState, float_type
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.reasons import Explanation


class DictionaryDetector(OutlierMixin, DictionaryEstimator):
    """Flags the rows that an ensemble of dictionaries reconstructs badly.

    A row's score is a mean of its residuals on the members' atoms. If the row breaks a relation
    between columns, and that scores higher, it gets that score.

    The threshold comes from each training row's score by the members that have not seen it. So it
    is right for new rows; with ``novelty=True`` the training rows themselves look more normal.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> x = np.random.default_rng(0).standard_normal((200, 3))
    >>> detector = cdl.DictionaryDetector(random_state=0).fit(x)
    >>> new = np.array([[0.0, 0.0, 0.0], [0.0, 30.0, 0.0]])
    >>> detector.predict(new)
    array([ 1, -1])
    >>> detector.explain(new)[1][0].value
    30.0

    Args:
        contamination: The share of rows like the training rows that ``predict`` flags with -1.
        novelty: True if the training rows are all normal. The dictionaries can then follow them
            closely, which would also learn any outliers among them.
        random_state: Makes the fit repeat exactly.
        n_atoms: The total over all members.
        sparsity: The atoms that each member may use for a row.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.

    Attributes:
        offset_: The value of ``score_samples`` below which a row is an anomaly.
        components_: The unit atoms of all members, which are atoms of the preprocessed rows.
        model_: The trained ``Model``.
        summary_: What the fit chose, what it measured on held-out rows, and its notes.
        n_features_in_: The number of columns in training.
        feature_names_in_: Their names, if the rows were a frame whose names are all strings.
    """

    def __init__(
        self,
        contamination: float = 0.05,
        novelty: bool = False,
        random_state: RandomState = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.contamination = contamination
        self.novelty = novelty
        self.random_state = random_state
        self.n_atoms = n_atoms
        self.sparsity = sparsity
        self.kinds = kinds

    def fit(self, X: UserInput, y: UserInput = None, groups: UserInput = None) -> Self:
        """Learn the ensemble and its threshold.

        Args:
            X: The training rows: an array, a frame or a stack of images.
            y: Ignored.
            groups: For each row, its patient, machine or the like. The threshold is then right for
                the rows of new groups.
        """
        block = self._training_rows(X)
        self._train(
            Dataset.checked(block, groups=groups),
            float_type(block),
            task="detect",
            contamination=self.contamination,
            novelty=self.novelty,
        )
        self.offset_ = -self.model_.require(Detector).threshold
        return self

    def score_samples(self, X: UserInput) -> ndarray:
        """The negated anomaly score of each row of ``X``, so that higher is more normal."""
        block = self._new_rows(X)
        return -self.model_.anomaly_score(block)

    def decision_function(self, X: UserInput) -> ndarray:
        """``score_samples(X) - offset_`` for the rows ``X``, which is negative for anomalies."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: UserInput) -> ndarray:
        """For each row of ``X``, -1 if it is an anomaly, and 1 if it is normal."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def feature_shares(self, X: UserInput) -> ndarray:
        """(rows, columns of ``X``): each column's share of the score. A row's shares sum to 1."""
        block = self._new_rows(X)
        shares = self.model_.feature_shares(block)
        table = self.model_.schema.table
        if table is None:
            return shares

        # The model reads a frame's column as several numbers if it holds dates or vectors, and as
        # none if it is left out.
        ends = np.cumsum([len(column.features) for column in table])
        parts = np.split(shares, ends[:-1], axis=1)
        by_name = {column.name: part.sum(1) for column, part in zip(table, parts, strict=True)}
        # scikit-learn keeps the frame's names only if they are all strings.
        names = getattr(self, "feature_names_in_", list(by_name))
        no_share = np.zeros(len(shares))
        return np.stack([by_name.get(name, no_share) for name in names], axis=1)

    def explain(self, X: UserInput) -> list[Explanation]:
        """For each row of ``X``, an ``Explanation`` that has a ``Fault`` for each cell to blame."""
        block = self._new_rows(X)
        return self.model_.explain(block)

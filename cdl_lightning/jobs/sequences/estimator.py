"""The classifier of sequences, in scikit-learn's manner."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from cdl_lightning.base.seeds import seed_from
from cdl_lightning.jobs.estimator import ModelEstimator
from cdl_lightning.jobs.sequences.reading import as_dataset, from_memory
from cdl_lightning.training.options import DataOptions


class SequenceClassifier(ClassifierMixin, ModelEstimator):
    """Classifies sequences by the patterns in them, wherever those occur.

    ``X`` is (samples, time, channels), with NaN in gaps and after a sample's end; or a list of
    (time,) or (time, channels). Samples with no label help to learn the atoms.

    Args:
        random_state: Makes the fit repeat exactly.
        n_atoms: The atoms for each scale; by default 32.
        steps: Steps of contrastive pretraining after K-SVD; by default none.
        unlabelled: The label that means "none", as in ``DictionaryClassifier``.
    """

    def __init__(
        self,
        random_state: Any = None,
        *,
        n_atoms: int | None = None,
        steps: int | None = None,
        unlabelled: Any = "auto",
    ) -> None:
        self.unlabelled = unlabelled
        self.random_state, self.n_atoms, self.steps = random_state, n_atoms, steps

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """``groups`` names each sample's speaker, patient or the like; no split divides a group."""
        dataset = as_dataset(replace(from_memory(X), labels=y), "x", groups, self.unlabelled)
        options = DataOptions(seed=seed_from(self.random_state))
        self._fit_model(dataset, options, task="classify", n_atoms=self.n_atoms, steps=self.steps)
        self.classes_ = np.asarray(dataset.classes)
        return self

    def predict_proba(self, X: Any) -> ndarray:
        check_is_fitted(self, "model_")
        return self.model_.predict_proba(X)

    def predict(self, X: Any) -> ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

"""The classifier of sequences, in scikit-learn's manner."""

from dataclasses import replace
from typing import Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from cdl_lightning.base.seeds import seed_from
from cdl_lightning.jobs.estimator import ModelEstimator
from cdl_lightning.jobs.sequences.reading import as_dataset, from_memory
from cdl_lightning.model.body import UserInput
from cdl_lightning.training.options import DataOptions


class SequenceClassifier(ClassifierMixin, ModelEstimator):
    """Classifies sequences by the patterns in them, wherever those occur.

    A sequence is described by how the atoms of small dictionaries respond to its windows at several
    scales, and ridge regression classifies those features.

    Args:
        random_state: Makes the fit repeat exactly.
        n_atoms: The atoms for each scale; by default 32.
        steps: Steps of contrastive pretraining after K-SVD; by default none.
        unlabelled: The label that means "none", as in ``DictionaryClassifier``.
    """

    def __init__(
        self,
        random_state: int | np.random.RandomState | None = None,
        *,
        n_atoms: int | None = None,
        steps: int | None = None,
        unlabelled: object = "auto",
    ) -> None:
        self.random_state = random_state
        self.n_atoms = n_atoms
        self.steps = steps
        self.unlabelled = unlabelled

    def fit(self, X: UserInput, y: UserInput, groups: UserInput = None) -> Self:
        """Learn the atoms from all samples, and the classifier from those that have a label.

        Args:
            X: (samples, time, channels), with NaN in gaps and after a sample's end; or a list of
                (time,) or (time, channels), of any lengths.
            y: Each sample's label.
            groups: Each sample's speaker, patient or the like. No split divides a group.
        """
        block = replace(from_memory(X), labels=y)
        dataset = as_dataset(block, "x", groups=groups, unlabelled=self.unlabelled)
        options = DataOptions(seed=seed_from(self.random_state))
        self._fit_model(dataset, options, task="classify", n_atoms=self.n_atoms, steps=self.steps)
        self.classes_ = np.asarray(dataset.classes)
        return self

    def predict_proba(self, X: UserInput) -> ndarray:
        """Calibrated probabilities, (samples, classes), for sequences ``X`` as ``fit`` takes."""
        check_is_fitted(self, "model_")
        return self.model_.predict_proba(X)

    def predict(self, X: UserInput) -> ndarray:
        """The most probable class of each sequence in ``X``."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

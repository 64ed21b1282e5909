"""Clustering, in scikit-learn's manner."""

from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.images import MIN_SIDE
from cdl_lightning.jobs.estimator import DictionaryEstimator, float_type
from cdl_lightning.jobs.sequences import reading


class DictionaryClusterer(ClusterMixin, DictionaryEstimator):
    """Clusters rows by their nearest neighbours, and assigns new rows with a probability.

    After ``fit``, ``labels_`` has each row's cluster, of ``n_clusters_``; 0 is the largest.
    A warning says if the rows have no clear clusters.

    Args:
        n_clusters: By default it is chosen, and ``summary_["result"]`` names the runners-up.
        random_state: Makes the fit repeat exactly.
        n_atoms: This or either of the next two asks for a dictionary, whose codes then join the
            rows. It has up to 128 atoms by default, or four for each cluster.
        sparsity: Non-zeros in a code; by default up to 8.
        steps: Steps of contrastive pretraining.
        sequences: Whether X is as for ``SequenceClassifier``. By default a list of unequal lengths
            is, and a 3-D array of under 6 channels; any other 3-D array holds images.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.
    """

    _sparse = False  # The checks of scikit-learn would take it for a classifier.

    def __init__(
        self,
        n_clusters: int | None = None,
        random_state: Any = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        steps: int | None = None,
        sequences: bool | None = None,
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.n_clusters, self.random_state, self.kinds = n_clusters, random_state, kinds
        self.n_atoms, self.sparsity, self.steps = n_atoms, sparsity, steps
        self.sequences = sequences

    def fit(self, X: Any, y: Any = None) -> Self:
        if _are_sequences(X) if self.sequences is None else self.sequences:
            dataset = reading.as_dataset(x := reading.from_memory(X), "x")
        else:
            dataset = Dataset.checked(x := self._training_rows(X))
        settings = {"n_clusters": self.n_clusters, "steps": self.steps}
        self._train(dataset, float_type(x), task="cluster", **settings)
        self.labels_ = self.model_.predict(x)
        self.n_clusters_ = self.summary_["chosen"]["n_clusters"]
        return self

    def predict_proba(self, X: Any) -> ndarray:
        check_is_fitted(self, "model_")
        are_rows = self.model_.input_kind == "rows"
        return self.model_.predict_proba(self._new_rows(X) if are_rows else X)

    def predict(self, X: Any) -> ndarray:
        return self.predict_proba(X).argmax(1)


def _are_sequences(x: Any) -> bool:
    shapes = set(map(np.shape, x)) if isinstance(x, list) else {getattr(x, "shape", ())[1:]}
    return len(shapes) > 1 or any(len(shape) == 2 and shape[1] < MIN_SIDE for shape in shapes)

"""Clustering, in scikit-learn's manner."""

from typing import Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClusterMixin

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.images import MIN_SIDE
from cdl_lightning.jobs.estimator import DictionaryEstimator, float_type
from cdl_lightning.jobs.sequences import reading
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Layout, is_frame


class DictionaryClusterer(ClusterMixin, DictionaryEstimator):
    """Clusters rows by their nearest neighbours, and assigns new rows with a probability.

    Images, embeddings and sequences are averaged over their kNN graph, and k-means partitions the
    result. A table gets k-means on its standardised columns. A warning says if the rows have no
    clear clusters.

    >>> from sklearn.datasets import make_blobs
    >>> import cdl_lightning as cdl
    >>> x, _ = make_blobs([80, 60, 40], centers=[[0, 0], [20, 0], [0, 20]], random_state=0)
    >>> clusterer = cdl.DictionaryClusterer(n_clusters=3, random_state=0).fit(x)
    >>> clusterer.predict([[0.0, 1.0], [1.0, 19.0]])
    array([0, 2])

    Args:
        n_clusters: By default it is chosen, and ``summary_["result"]`` names the runners-up.
        random_state: Makes the fit repeat exactly.
        n_atoms: This or either of the next two asks for a dictionary, whose codes then join the
            rows. It has up to 128 atoms by default, or four for each cluster.
        sparsity: Non-zeros in a code; by default up to 8.
        steps: Steps of contrastive pretraining.
        sequences: Whether X is as for ``SequenceClassifier``. By default a list of unequal lengths
            is, and a 3-D array of under 6 channels; any other 3-D array holds images.
        id, time, channels_first: As for ``SequenceClassifier``. Each implies ``sequences``, and
            ``ids_`` then has a long frame's ids in the order of ``labels_``.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.

    Attributes:
        labels_: Each training sample's cluster. Cluster 0 is the largest.
        n_clusters_: The number of clusters.
        ids_: For sequences: a long frame's ids, in the order of ``labels_``.
        components_: The unit atoms, or without a dictionary the unit prototypes or filters.
        model_: The trained ``Model``.
        summary_: What the fit chose, what it measured on held-out rows, and its notes.
        n_features_in_: For rows: the number of columns in training.
        feature_names_in_: Their names, if the rows were a frame whose names are all strings.
    """

    # Sparse input is refused, since scikit-learn's checks of it would take this for a classifier.
    _accept_sparse = False

    def __init__(
        self,
        n_clusters: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        steps: int | None = None,
        sequences: bool | None = None,
        id: str | None = None,
        time: str | None = None,
        channels_first: bool | None = None,
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.random_state = random_state
        self.n_atoms = n_atoms
        self.sparsity = sparsity
        self.steps = steps
        self.sequences = sequences
        self.id = id
        self.time = time
        self.channels_first = channels_first
        self.kinds = kinds

    def fit(self, X: UserInput, y: UserInput = None) -> Self:
        """Find the clusters of the rows, images or sequences in ``X``. ``y`` is ignored."""
        layout = Layout(
            id=self.id, time=self.time, channels_first=self.channels_first, kinds=self.kinds
        )
        are_sequences = self.sequences
        if are_sequences is None:
            is_implied = self.id or self.time or self.channels_first is not None
            are_sequences = bool(is_implied) or _look_like_sequences(X)
        if are_sequences:
            block = reading.from_memory(X, layout)
            self.ids_ = block.ids
            dataset = reading.as_dataset(block, "x")
        else:
            layout.refuse("plain rows", "id", "time", "channels_first")
            block = self._training_rows(X)
            dataset = Dataset.checked(block)

        self._train(
            dataset, float_type(block), task="cluster", n_clusters=self.n_clusters, steps=self.steps
        )
        self.labels_ = self.model_.predict(block)
        self.n_clusters_ = self.summary_["chosen"]["n_clusters"]
        return self

    def predict_proba(self, X: UserInput) -> ndarray:
        """(samples, clusters): how clearly each sample of ``X`` belongs to each cluster."""
        samples = self._new_samples(X)
        return self.model_.predict_proba(samples)

    def predict(self, X: UserInput) -> ndarray:
        """The most probable cluster of each sample of ``X``."""
        samples = self._new_samples(X)
        return self.model_.predict(samples)

    def _new_samples(self, x: UserInput) -> UserInput:
        self._require_model()
        return self._new_rows(x) if self.model_.input_kind == "rows" else x


def _look_like_sequences(x: UserInput) -> bool:
    """Whether the samples differ in shape, or are matrices that are too narrow to be images."""
    if isinstance(x, list):
        if any(map(is_frame, x)):
            return True
        sample_shapes = {np.shape(sample) for sample in x}
    else:
        shape = getattr(x, "shape", ())  # Arrays, tensors and frames have one.
        sample_shapes = {shape[1:]}
    if len(sample_shapes) > 1:
        return True
    return any(len(shape) == 2 and shape[1] < MIN_SIDE for shape in sample_shapes)

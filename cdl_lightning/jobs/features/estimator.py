"""Sparse codes as a scikit-learn transformer."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy import ndarray
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from cdl_lightning.base import checks
from cdl_lightning.coders import Coder
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.estimator import DictionaryEstimator, float_type


class DictionaryLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DictionaryEstimator):
    """Learns a dictionary without labels, and transforms rows into their sparse codes.

    Args:
        n_atoms: By default up to 128 for "features" and 256 for "reconstruct".
        sparsity: Non-zeros in a code; by default up to 8.
        task: "features" makes similar rows share atoms, for a classifier to follow.
            "reconstruct" makes ``transform(X) @ components_`` as close to X as it can. To search
            for rows, use ``SparseIndex``: the cosine of two codes misses half the true neighbours.
        random_state: Makes the fit repeat exactly.
        steps: Steps of contrastive pretraining; by default the task's.
        coder: In place of ``sparsity``. ``OMP(8, non_negative=True)`` gives atoms that can be read,
            and codes that rebuild the rows but serve a classifier less well.
        sparse_output: Whether ``transform`` gives a SciPy CSR matrix.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.
    """

    def __init__(
        self,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        task: Literal["features", "reconstruct"] = "features",
        random_state: Any = None,
        *,
        steps: int | None = None,
        coder: Coder | None = None,
        sparse_output: bool = False,
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.coder, self.sparse_output, self.kinds = coder, sparse_output, kinds
        self.n_atoms, self.sparsity, self.task = n_atoms, sparsity, task
        self.random_state, self.steps = random_state, steps

    def fit(self, X: Any, y: Any = None) -> Self:
        checks.one_of("task", self.task, "features", "reconstruct")
        settings = {"task": self.task, "steps": self.steps, "coder": self.coder}
        x = self._training_rows(X)
        self._train(Dataset.checked(x), float_type(x), val_fraction=0.0, **settings)
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> Any:
        x = self._new_rows(X)
        codes = self.model_.encode(x)
        values = codes.values if float_type(x).itemsize == 8 else codes.values.float()
        if not self.sparse_output:
            return replace(codes, values=values).to_dense().numpy()
        used = values != 0
        places = used.nonzero()[:, 0].numpy(), codes.indices[used].numpy()
        return sparse.csr_matrix((values[used].numpy(), places), (len(codes), codes.n_atoms))

    def inverse_transform(self, X: Any) -> ndarray:
        """The rows, in the input's units, that dense or sparse codes stand for."""
        check_is_fitted(self, "model_")
        codes = check_array(X, accept_sparse="csr", dtype=[np.float64, np.float32])
        return self.model_.decode(codes).astype(codes.dtype, copy=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

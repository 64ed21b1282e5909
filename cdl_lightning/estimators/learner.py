"""Sparse codes as a scikit-learn transformer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, Self

from numpy import ndarray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from cdl_lightning.base import checks
from cdl_lightning.estimators.base import DictionaryEstimator, float_type


class DictionaryLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DictionaryEstimator):
    """Learns a dictionary without labels, and transforms rows into their sparse codes.

    Args:
        n_atoms: By default up to 128 for "features" and 256 for "reconstruct".
        sparsity: Non-zeros in a code; by default up to 8.
        task: "features" makes similar rows share atoms, for a classifier or a search to follow.
            "reconstruct" makes ``transform(X) @ components_`` as close to X as it can.
        random_state: Makes the fit repeat exactly.
        steps: Steps of contrastive pretraining; by default the task's.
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
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.kinds = kinds
        self.n_atoms, self.sparsity, self.task = n_atoms, sparsity, task
        self.random_state, self.steps = random_state, steps

    def fit(self, X: Any, y: Any = None) -> Self:
        checks.one_of("task", self.task, "features", "reconstruct")
        self._train(
            self._training_rows(X), None, {"val_fraction": 0.0}, task=self.task, steps=self.steps
        )
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> ndarray:
        x = self._new_rows(X)
        codes = self.model_.encode(x)
        values = codes.values if float_type(x).itemsize == 8 else codes.values.float()
        return replace(codes, values=values).to_dense().numpy()

    def inverse_transform(self, X: Any) -> ndarray:
        check_is_fitted(self, "model_")
        return self.model_.decode(check_array(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

"""What the three estimators share."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from cdl_lightning.data.schema import Column
from cdl_lightning.model import storage

_ROWS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}


class DictionaryEstimator(BaseEstimator):
    """After ``fit``: ``model_`` is the trained model, ``components_`` its atoms, and
    ``summary_`` what was chosen and measured."""

    n_atoms: int | None
    sparsity: int | None
    random_state: Any

    def _train(self, x: ndarray, y: Any, data: dict[str, Any], **settings: Any) -> None:
        from cdl_lightning.tasks.recipe import Recipe
        from cdl_lightning.training.datamodule import VectorDataModule

        # With no random_state, fresh entropy: NumPy's global stream is left alone.
        source = (
            np.random.RandomState()
            if self.random_state is None
            else check_random_state(self.random_state)
        )
        recipe = Recipe(n_atoms=self.n_atoms, sparsity=self.sparsity, **settings)
        rows = VectorDataModule(x, y, seed=source.randint(2**31), **data)
        model = recipe.assemble(rows).fit_quietly()
        table = tuple(map(Column, getattr(self, "feature_names_in_", ()))) or None
        self.model_ = replace(model, schema=replace(model.schema, table=table))
        self.components_ = self.model_.atoms.numpy().astype(x.dtype)
        self.summary_ = self.model_.summary

    def _training_rows(self, x: Any) -> ndarray:
        return validate_data(self, x, ensure_min_samples=2, **_ROWS)

    def _new_rows(self, x: Any) -> ndarray:
        check_is_fitted(self, "model_")
        return validate_data(self, x, reset=False, **_ROWS)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, for ``cdl.load`` and ``cdl predict``."""
        check_is_fitted(self, "model_")
        storage.save(self.model_, path)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

"""What the estimators share."""

import math
import os
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from cdl_lightning.base.checks import warn
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.model import storage
from cdl_lightning.reading import Block, Layout, from_memory
from cdl_lightning.training.options import DataOptions

_ARRAYS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}


def float_type(block: Block) -> np.dtype:
    return np.result_type(block.rows[np.arange(min(1, len(block.rows)))].dtype, np.float32)


class ModelEstimator(BaseEstimator):
    """After ``fit``: ``model_`` is the model, and ``summary_`` what was chosen and measured."""

    random_state: Any

    def _fit_model(self, dataset: Dataset, options: DataOptions, **settings: Any) -> None:
        self.model_ = Recipe(**settings).fit_quietly(dataset, options)
        self.summary_ = self.model_.summary
        warn(self.summary_["notes"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, for ``cdl.load`` and ``cdl predict``."""
        self._require_model()
        storage.save(self.model_, path)

    def _require_model(self) -> None:
        check_is_fitted(self, "model_")


class DictionaryEstimator(ModelEstimator):
    """One whose samples are rows. After ``fit``, ``components_`` are its atoms."""

    n_atoms: int | None
    sparsity: int | None
    kinds: dict[str, str] | None
    _sparse: str | bool = "csr"

    def _train(
        self, dataset: Dataset, dtype: np.dtype, val_fraction: float | None = None, **settings: Any
    ) -> None:
        options = DataOptions(val_fraction=val_fraction, seed=seed_from(self.random_state))
        sizes = {"n_atoms": self.n_atoms, "sparsity": self.sparsity}
        self._fit_model(dataset, options, **sizes | settings)
        self._publish_atoms(dtype)

    def _publish_atoms(self, dtype: np.dtype) -> None:
        self.components_ = self.model_.atoms.numpy().astype(dtype)
        self.components_.flags.writeable = False
        self._published = self.components_

    def _follow_changes(self) -> None:
        is_same = self.components_ is self._published  # Unpickling may have parted the two.
        if not (is_same or np.array_equal(self.components_, self._published)):
            raise ValueError(
                f"components_ was replaced, but a {type(self).__name__}'s answers are calibrated "
                "for the atoms that it learned: fit it again"
            )

    def _require_model(self) -> None:
        super()._require_model()
        self._follow_changes()

    def _training_rows(self, x: Any, fewest: int = 2) -> Block:
        return from_memory(self._checked(x, ensure_min_samples=fewest), Layout(kinds=self.kinds))

    def _new_rows(self, x: Any) -> Block:
        self._require_model()
        return self.model_.read(self._checked(x, reset=False))

    def _checked(self, x: Any, reset: bool = True, **rules: Any) -> Any:
        """A frame stays as it is, since its columns may hold text and dates."""
        if hasattr(x, "columns"):
            return validate_data(self, x, reset=reset, skip_check_array=True)
        if len(shape := getattr(x, "shape", ())) > 2:  # A stack of images.
            flat = x.reshape(len(x), math.prod(shape[1:]))
            return self._checked(flat, reset, **rules).reshape(shape)
        return validate_data(self, x, reset=reset, accept_sparse=self._sparse, **_ARRAYS, **rules)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = True, bool(self._sparse)
        return tags

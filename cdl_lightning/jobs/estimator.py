"""The base classes of the scikit-learn estimators."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy import ndarray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from cdl_lightning.base.checks import warn
from cdl_lightning.base.complex_numbers import holds_complex
from cdl_lightning.base.seeds import seed_from
from cdl_lightning.base.tensors import as_real_or_complex, is_sparse, masked_as_nan
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.model import storage
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Block, Layout, from_memory, is_frame
from cdl_lightning.reading.memory import from_complex
from cdl_lightning.training.options import DataOptions

RandomState: TypeAlias = int | np.random.RandomState | None
"""scikit-learn's ``random_state``."""

# scikit-learn's checks keep an array of one of these types, and convert any other to the first.
FLOAT_TYPES = [np.float64, np.float32]


def float_type(block: Block) -> np.dtype:
    """The type of the answers for these rows: float32 if that holds their values, else float64."""
    # Rows that are read on demand have no dtype, so one of them is read, if there is one.
    first_row = block.rows[np.arange(min(1, len(block.rows)))]
    return np.result_type(first_row.dtype, np.float32)


def checked_by_parts(check: Callable[[UserInput], ndarray], x: UserInput) -> ndarray:
    """``check(x)``. scikit-learn's checks refuse complex numbers, so they get each part alone."""
    if not holds_complex(x):
        return check(x)
    array = x.tocsr() if is_sparse(x) else as_real_or_complex(x).detach().cpu().numpy()
    return check(array.real) + 1j * check(array.imag)


def checked_codes(codes: UserInput) -> ndarray:
    """The input of an ``inverse_transform``: dense or sparse, real or complex, of any axes."""
    check = partial(check_array, accept_sparse="csr", dtype=FLOAT_TYPES, allow_nd=True)
    return checked_by_parts(check, codes)


class ModelEstimator(BaseEstimator):
    """An estimator that trains a ``Model`` by a ``Recipe``.

    After ``fit``, ``model_`` is the model, and ``summary_`` what was chosen and measured.
    """

    random_state: RandomState

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to the file ``path``, for ``cdl.load`` and ``cdl predict``."""
        self._require_model()
        storage.save(self.model_, path)

    def _fit_model(self, dataset: Dataset, options: DataOptions, **recipe_settings: Any) -> None:
        """Train the model, and warn of whatever the run had to assume about the data."""
        self.model_ = Recipe(**recipe_settings).fit_quietly(dataset, options)
        self.summary_ = self.model_.summary
        warn(self.summary_["notes"])

    def _require_model(self) -> None:
        if "model_" not in vars(self):  # Far quicker than scikit-learn's check.
            check_is_fitted(self, "model_")  # This raises scikit-learn's own error.


class DictionaryEstimator(ModelEstimator):
    """An estimator whose samples are rows. After ``fit``, ``components_`` are its atoms."""

    n_atoms: int | None
    sparsity: int | None
    kinds: dict[str, str] | None
    _accept_sparse: Literal["csr", False] = "csr"
    """The format to which a sparse matrix is converted, or False if it is refused."""

    def _train(
        self,
        dataset: Dataset,
        dtype: np.dtype,
        val_fraction: float | None = None,
        **recipe_settings: Any,
    ) -> None:
        """Train the model, and set ``components_``.

        Args:
            dataset: The training rows.
            dtype: The float type of ``components_``.
            val_fraction: The share of the rows to hold out; by default the job's.
            recipe_settings: Fields of ``Recipe``. ``n_atoms`` and ``sparsity`` are by default the
                estimator's own.
        """
        options = DataOptions(val_fraction=val_fraction, seed=seed_from(self.random_state))
        recipe_settings.setdefault("n_atoms", self.n_atoms)
        recipe_settings.setdefault("sparsity", self.sparsity)
        self._fit_model(dataset, options, **recipe_settings)
        self._publish_atoms(dtype)

    # Keeping components_ and the model in step.

    def _publish_atoms(self, dtype: np.dtype) -> None:
        """Copy the model's atoms to ``components_``, and keep them to notice a later change."""
        self.components_ = self.model_.atoms.numpy().astype(dtype)
        self.components_.flags.writeable = False
        self._published_atoms = self.components_

    def _require_model(self) -> None:
        super()._require_model()
        self._follow_changes()

    def _follow_changes(self) -> None:
        """Refuse ``components_`` that the user has replaced. A subclass may adopt them instead."""
        if self.components_ is self._published_atoms:
            return
        # Unpickling may have made two arrays of the one, so their values decide.
        if not np.array_equal(self.components_, self._published_atoms):
            raise ValueError(
                f"components_ was replaced, but a {type(self).__name__}'s answers are calibrated "
                "for the atoms that it learned: fit it again"
            )

    # Reading the user's rows.

    def _training_rows(self, x: UserInput, fewest: int = 2) -> Block:
        """Check and read the rows of a fit, of which an array must have at least ``fewest``."""
        validated = self._validated(x, is_training=True, fewest_rows=fewest)
        if not is_frame(validated) and holds_complex(validated):
            return from_complex(validated)
        return from_memory(validated, Layout(kinds=self.kinds))

    def _new_rows(self, x: UserInput) -> Block:
        """Check and read rows for the fitted model, whose columns they must have."""
        self._require_model()
        if not self._is_plainly_valid(x):
            x = self._validated(x, is_training=False, fewest_rows=1)
        return self.model_.read(x)

    def _is_plainly_valid(self, x: UserInput) -> bool:
        """Whether scikit-learn's checks, which take longer than one answer, would leave ``x`` be.

        The model itself refuses infinite values.
        """
        if type(x) is not ndarray or x.dtype not in FLOAT_TYPES or not x.size:
            return False
        fitted = vars(self)
        return x.shape[1:] == (fitted.get("n_features_in_"),) and "feature_names_in_" not in fitted

    def _validated(self, x: UserInput, is_training: bool, fewest_rows: int) -> UserInput:
        """scikit-learn's checks, which note the columns in training and compare them later."""
        if is_frame(x):  # It must not become an array, since its columns may hold text and dates.
            return validate_data(self, x, reset=is_training, skip_check_array=True)

        x = masked_as_nan(x)
        shape = getattr(x, "shape", ())
        if len(shape) <= 2:
            return self._validated_matrix(x, is_training, fewest_rows)
        images = cast(ndarray, x)
        flat_images = images.reshape(len(images), math.prod(shape[1:]))
        return self._validated_matrix(flat_images, is_training, fewest_rows).reshape(shape)

    def _validated_matrix(self, x: UserInput, is_training: bool, fewest_rows: int) -> ndarray:
        check = partial(
            validate_data,
            self,
            reset=is_training,
            accept_sparse=self._accept_sparse,
            dtype=FLOAT_TYPES,
            ensure_all_finite="allow-nan",
            ensure_min_samples=fewest_rows,
        )
        return checked_by_parts(check, x) if self._takes_complex(is_training) else check(x)

    def _takes_complex(self, is_training: bool) -> bool:
        """Whether the rows may be complex. If not, scikit-learn's checks refuse such rows."""
        return False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = bool(self._accept_sparse)
        return tags

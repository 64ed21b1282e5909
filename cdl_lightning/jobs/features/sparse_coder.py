"""Sparse codes on given atoms, as a scikit-learn transformer."""

from functools import partial
from typing import Self

import numpy as np
from numpy import ndarray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from cdl_lightning.base.complex_numbers import holds_complex
from cdl_lightning.base.tensors import is_sparse, masked_as_nan
from cdl_lightning.coders import Coder
from cdl_lightning.coders.simultaneous import are_groups
from cdl_lightning.dictionary import bases
from cdl_lightning.dictionary.coding import checked_atoms, checked_coder
from cdl_lightning.dictionary.sparse_encode import sparse_encode
from cdl_lightning.jobs.estimator import FLOAT_TYPES, checked_by_parts, checked_codes
from cdl_lightning.model.body import UserInput


class SparseCoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """``sparse_encode`` as a scikit-learn transformer.

    NaN is a missing entry. It takes complex rows only if its atoms are complex. With an array of
    atoms it has nothing to learn, so ``transform`` needs no ``fit``.

    >>> import cdl_lightning as cdl
    >>> cdl.SparseCoder([[4.0, 0.0], [0.0, 2.0]], cdl.OMP(1)).transform([[1.0, 6.0]])
    array([[0., 3.]])

    Args:
        atoms: (n_atoms, n_features), of any length. Or a basis such as "dct" or "dct+haar", which
            ``fit`` makes at the width of the rows.
        coder: By default OMP, with a sparsity of at most 8 that suits the sizes.

    Attributes:
        basis_: The atoms that ``fit`` made, if ``atoms`` names a basis.
        n_features_in_: The number of columns in training.
        feature_names_in_: Their names, if the rows were a frame whose names are all strings.
    """

    def __init__(self, atoms: UserInput = "dct", coder: Coder | None = None) -> None:
        self.atoms = atoms
        self.coder = coder

    def fit(self, X: UserInput, y: UserInput = None) -> Self:
        """Check that the rows, the atoms and the coder suit each other.

        Args:
            X: (rows, n_features), or for ``SimultaneousOMP`` (groups, signals, n_features).
            y: Ignored.
        """
        rows = self._validated(X, is_training=True)
        n_features = rows.shape[-1]
        if isinstance(self.atoms, str):
            self.basis_ = bases.by_name(self.atoms, n_features, rows).double().numpy()
        atoms = checked_atoms(self.components_)
        if atoms.shape[1] != n_features:
            raise ValueError(f"X has n_features={n_features}, but the atoms have {atoms.shape[1]}")
        checked_coder(self.coder, atoms)
        return self

    @property
    def components_(self) -> ndarray:
        """The atoms, as an array."""
        if isinstance(self.atoms, str):
            check_is_fitted(self, "basis_")
            return self.basis_
        return checked_atoms(self.atoms).cpu().numpy()

    def transform(self, X: UserInput) -> ndarray:
        """(rows, n_atoms): the code of each row of ``X``, in float32 if ``X`` is."""
        atoms = self.components_
        rows = self._validated(X, is_training=False)
        is_observed = None
        if np.isnan(rows.sum()):
            rows = rows.toarray() if is_sparse(rows) else rows
            is_observed = ~np.isnan(rows)
        return sparse_encode(rows, _in_precision_of(rows, atoms), self.coder, is_observed)

    def inverse_transform(self, X: UserInput) -> ndarray:
        """The rows that the codes ``X`` stand for."""
        atoms = self.components_
        codes = checked_codes(X)
        if codes.shape[-1] != len(atoms):
            raise ValueError(
                f"the codes are for {codes.shape[-1]} atoms, but there are {len(atoms)}"
            )
        return codes @ _in_precision_of(codes, atoms)

    def _validated(self, x: UserInput, is_training: bool) -> ndarray:
        x = masked_as_nan(x)
        if are_groups(self.coder, x):
            groups = np.asarray(x)
            rows = self._validated(groups.reshape(-1, groups.shape[2]), is_training)
            return rows.reshape(groups.shape)
        check = partial(
            validate_data,
            self,
            reset=is_training,
            accept_sparse="csr",
            dtype=FLOAT_TYPES,
            ensure_all_finite="allow-nan",
        )
        return checked_by_parts(check, x) if holds_complex(self.atoms) else check(x)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = isinstance(self.atoms, str)
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _in_precision_of(rows: ndarray, atoms: ndarray) -> ndarray:
    """The atoms in the type of the rows, which is made complex if the atoms are."""
    dtype = np.result_type(rows.dtype, np.complex64) if holds_complex(atoms) else rows.dtype
    return atoms.astype(dtype, copy=False)

"""A file's arrays as samples and labels: which array is which, and along which axis samples lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy import ndarray

from cdl_lightning.base.tensors import is_sparse
from cdl_lightning.data.schema import Block
from cdl_lightning.reading.layout import Array, Layout, Names, SparseRows, as_rows, check_size

# The usual names of the features and of the labels, in order of preference.
_FEATURE_KEYS = ("fea", "featureMat", "X", "X_train", "data", "features", "images", "embeddings")
# A model is scored on this array before any other.
_TEST_KEY = "X_test"
_LABEL_KEYS = ("gnd", "labelMat", "y", "labels", "label", "target", "targets")


@dataclass(frozen=True)
class NamedArrays:
    """The arrays of an .npz or .mat file, whose shapes are known before any is loaded."""

    path: Path
    shapes: dict[str, tuple[int, ...]]
    load_unchecked: Callable[[str], Array]
    sparse_keys: Collection[str] = ()

    def load(self, key: str) -> Array:
        """Load one array, unless it is dense and too large."""
        if key not in self.sparse_keys:
            check_size(self.path, n_rows=math.prod(self.shapes[key]), n_features=1)
        return self.load_unchecked(key)

    def require(self, key: str, option: str) -> str:
        """Return the file's spelling of a key that the user gave with ``option``."""
        names = Names(self.path, list(self.shapes), noun="array")
        return names[names.require(key, option)]

    def first_present(self, keys: Sequence[str]) -> str | None:
        """Return the file's spelling of the first of ``keys`` that it has."""
        names = Names(self.path, list(self.shapes), noun="array")
        for key in keys:
            position = names.get(key)
            if position is not None:
                return names[position]
        return None


def read_named_arrays(arrays: NamedArrays, layout: Layout) -> Block:
    """Choose the features and the labels among ``arrays``, and load only those."""
    matrix_keys = _candidate_matrices(arrays.shapes, layout.n_features)
    key = _choose_features(arrays, matrix_keys, layout)
    label_key = _choose_labels(arrays, key, layout)

    labels = None
    wants_labels = layout.with_labels or not layout.n_features
    if wants_labels and label_key is not None and label_key != key:
        labels = arrays.load(label_key)
    in_columns = key.lower() == "featuremat"  # Files with this key hold a sample in each column.
    block = as_samples(arrays.path, arrays.load(key), labels, layout, in_columns)

    is_worth_a_note = layout.n_features or layout.sequences
    if layout.key is None and is_worth_a_note and len(matrix_keys) > 1:
        note = f"Read {key!r} from {arrays.path}; --data.key names another array."
        return replace(block, notes=(note,))
    return block


def _candidate_matrices(shapes: dict[str, tuple[int, ...]], n_features: int | None) -> list[str]:
    """Name the arrays that could be the features.

    In training these have at least two axes longer than 1. For a model, they have an axis, or
    samples, of its width.
    """
    keys = []
    for key, shape in shapes.items():
        if n_features:
            is_candidate = len(shape) > 1 and n_features in (*shape, math.prod(shape[1:]))
        else:
            is_candidate = len([length for length in shape if length > 1]) > 1
        if is_candidate:
            keys.append(key)
    return keys


def _choose_features(arrays: NamedArrays, matrix_keys: list[str], layout: Layout) -> str:
    """Name the array of features: the user's choice, one of the usual names, or the only matrix."""
    if layout.key is not None:
        return arrays.require(layout.key, "--data.key")

    # For a model, an array that fits its width comes before one that only has a usual name.
    usual_keys: Sequence[str] = _FEATURE_KEYS
    if layout.with_labels:
        usual_keys = (_TEST_KEY, *_FEATURE_KEYS)
    if layout.n_features is not None and matrix_keys:
        if len(matrix_keys) == 1:
            return matrix_keys[0]
        fitting_keys = {key.lower() for key in matrix_keys}
        usual_keys = tuple(key for key in usual_keys if key.lower() in fitting_keys)

    usual_key = arrays.first_present(usual_keys)
    if usual_key is not None:
        return usual_key
    if len(matrix_keys) == 1:
        return matrix_keys[0]
    raise ValueError(
        f"{arrays.path} holds {list(arrays.shapes)}: name the features with --data.key"
    )


def _choose_labels(arrays: NamedArrays, features_key: str, layout: Layout) -> str | None:
    """Name the array of labels: y_train for X_train, or a usual name, unless the user chose."""
    keys = list(_LABEL_KEYS)
    if features_key.startswith(("x", "X")):
        keys.insert(0, "y" + features_key[1:].lower())
    label_key = arrays.first_present(keys)
    if layout.label is not None:
        label_key = arrays.require(layout.label, "--data.label")
    return label_key


def as_samples(
    path: Path, x: Array, labels: Array | None, layout: Layout, in_columns: bool = False
) -> Block:
    """Make rows of the samples in a file's array, and give each its label.

    Args:
        path: The file, for messages.
        x: Samples along its first axis or its last.
        labels: A vector, a one-hot matrix, or None.
        layout: How to read the file.
        in_columns: Whether samples lie along the last axis, if nothing else shows where they lie.
    """
    if _are_samples_last(x.shape, labels, layout, default=in_columns):
        x = np.moveaxis(x, -1, 0) if isinstance(x, ndarray) else x.T
    block = as_rows(x, path)
    if labels is None:
        return block
    return replace(block, labels=as_label_vector(path, labels, len(block.rows)))


def _are_samples_last(
    shape: tuple[int, ...], labels: Array | None, layout: Layout, default: bool
) -> bool:
    """Decide by the user's word, or the axis that matches the labels, or else a model's width."""
    if layout.samples is not None:
        return layout.samples == "columns"
    if len(shape) < 2 or shape[0] == shape[-1]:
        return default

    if labels is not None:
        first_matches = shape[0] in labels.shape
        last_matches = shape[-1] in labels.shape
        if first_matches != last_matches:
            return last_matches
    if layout.n_features is not None:
        return math.prod(shape[:-1]) == layout.n_features
    return default


def as_label_vector(path: Path, labels: Array, n_rows: int) -> ndarray:
    """Return one label for each of ``n_rows``, from a vector or a one-hot matrix in ``path``."""
    if is_sparse(labels):
        labels = SparseRows(labels)[:]

    if labels.size == n_rows:
        vector = labels.ravel()
        if vector.dtype.kind == "f" and (vector % 1 == 0).all():
            return vector.astype(np.int64)
        return vector

    if labels.ndim == 2 and n_rows in labels.shape and labels.dtype.kind in "biuf":
        labels_by_row = labels if len(labels) == n_rows else labels.T
        is_hot = labels_by_row > 0
        if is_hot.sum(axis=1).max() == 1:  # A row of zeros has no label.
            return np.array([int(row.argmax()) if row.any() else None for row in is_hot], object)

    raise ValueError(
        f"{path}: labels of shape {labels.shape} are neither one for each of the {n_rows} samples "
        "nor one-hot; name the right array with --data.label"
    )

"""Class sub-dictionaries as a scikit-learn classifier."""

import math
from dataclasses import replace
from typing import Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d

from cdl_lightning.base.tensors import masked_as_none, refuse_masked
from cdl_lightning.data.dataset import Dataset, row_hashes
from cdl_lightning.data.labels import encode_labels
from cdl_lightning.data.schema import Block, RowSource
from cdl_lightning.dictionary.penalties import Penalty
from cdl_lightning.jobs.estimator import DictionaryEstimator, float_type
from cdl_lightning.model.body import UserInput

# Data of more numbers than this may be on disk, and so are read in their own order.
_MAX_SORTED_NUMBERS = 2**24


class DictionaryClassifier(ClassifierMixin, DictionaryEstimator):
    """Predicts the class whose atoms explain a row best.

    That is the class c with the least ``||x - z D[c]||``, where z is the row's code on the atoms
    ``D[c]`` of that class. A table is by default classified by kernel ridge regression on
    prototypes instead.

    Preprocessing, size and decision rule are chosen by cross-validation on the training rows, and
    probabilities are calibrated on held-out ones. Where most rows have no label, they are learned
    from too, with pseudo-labels.

    >>> from sklearn.datasets import load_iris
    >>> import cdl_lightning as cdl
    >>> x, y = load_iris(return_X_y=True)
    >>> classifier = cdl.DictionaryClassifier(random_state=0, contrast_steps=0).fit(x, y)
    >>> classifier.predict([[5.0, 3.4, 1.5, 0.2], [7.2, 3.0, 6.2, 2.2]])
    array([0, 2])

    Args:
        random_state: Makes the fit repeat exactly.
        n_atoms: The total over all classes.
        sparsity: The atoms that each class may use for a row.
        penalty: IDL, IDB or ITDB, to keep the classes' atoms apart.
        steps: Steps of contrastive pretraining.
        contrast_steps: Steps of the last stage, which trains the classes against each other, or
            for a table learns the columns' weights.
        unlabelled: The label that means "none", besides None and NaN. By default -1, unless
            it has to be a class.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.

    Attributes:
        classes_: The labels, in the order of the columns of ``predict_proba``.
        components_: The unit atoms of the preprocessed rows, or a table's unit prototypes.
        model_: The trained ``Model``.
        summary_: What the fit chose, what it measured on held-out rows, and its notes.
        n_features_in_: The number of columns in training.
        feature_names_in_: Their names, if the rows were a frame whose names are all strings.
    """

    def __init__(
        self,
        random_state: int | np.random.RandomState | None = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        penalty: Penalty | None = None,
        steps: int | None = None,
        contrast_steps: int | None = None,
        unlabelled: object = "auto",
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.random_state = random_state
        self.n_atoms = n_atoms
        self.sparsity = sparsity
        self.penalty = penalty
        self.steps = steps
        self.contrast_steps = contrast_steps
        self.unlabelled = unlabelled
        self.kinds = kinds

    def fit(
        self, X: UserInput, y: UserInput, sample_weight: UserInput = None, groups: UserInput = None
    ) -> Self:
        """Choose, train and calibrate a classifier.

        Args:
            X: The rows, as an array, a frame or a stack of images. NaN marks a missing cell.
            y: Each row's label.
            sample_weight: Each row's weight. A row of weight 0 is left out.
            groups: Each row's patient, site or the like. No split divides a group.
        """
        if y is None:
            raise ValueError("a classifier requires y to be passed, but the target y is None")
        block = self._training_rows(X)
        y_array = column_or_1d(masked_as_none(y), warn=True)
        check_consistent_length(range(len(block.rows)), y_array)

        # A list is read as it is, since NumPy turns a NaN among words into the word "nan".
        is_flat_list = isinstance(y, list) and np.ndim(y) == 1
        classes, targets = encode_labels(y if is_flat_list else y_array, self.unlabelled)
        check_classification_targets(classes[targets[targets >= 0]])
        labels = np.array([*classes.tolist(), None], object)[targets]  # The target -1 gives None.

        dataset = _weighted_dataset(replace(block, labels=labels), sample_weight, groups)
        self._train(
            dataset,
            float_type(block),
            task="classify",
            penalty=self.penalty,
            steps=self.steps,
            contrast_steps=self.contrast_steps,
        )

        # A class whose rows all have a weight of 0 was not learned.
        self.classes_ = classes[np.isin(classes, np.asarray(dataset.classes))]
        if y_array.dtype == object and classes.dtype.kind == "U":
            self.classes_ = self.classes_.astype(object)
        return self

    def predict_proba(self, X: UserInput) -> ndarray:
        """Calibrated probabilities for the rows ``X``, with a column for each of ``classes_``."""
        block = self._new_rows(X)
        return self.model_.predict_proba(block)

    def predict(self, X: UserInput) -> ndarray:
        """The likeliest label of each row of ``X``."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]


def _weighted_dataset(block: Block, sample_weight: UserInput, groups: UserInput) -> Dataset:
    """The rows of positive weight, with their weights.

    Unless their order or groups matter, the rows are sorted, and copies are merged by adding their
    weights. So the order in which they came has no effect, and a weight of 2 equals a second copy.
    """
    weights = _checked_weights(sample_weight, n_rows=len(block.rows))
    group_names = None
    if groups is not None:
        group_names = np.asarray(masked_as_none(groups))
        check_consistent_length(weights, group_names)

    row_indices = np.flatnonzero(weights)
    weights = weights[row_indices]
    dataset = _dataset_of_rows(block, row_indices, group_names)
    rows = dataset.rows
    if rows.all_groups is not None or math.prod(block.rows.shape) > _MAX_SORTED_NUMBERS:
        return dataset.weighted(weights)

    # Sorting by hash and then by class puts copies together. With no groups, ``rows.groups`` is
    # the same for a row and its copies.
    order = np.lexsort((weights, rows.targets, row_hashes(block.rows[row_indices])))
    repeats_previous = (np.diff(rows.groups[order]) == 0) & (np.diff(rows.targets[order]) == 0)
    run_starts = np.flatnonzero(np.append(True, ~repeats_previous))
    merged = _dataset_of_rows(block, row_indices[order[run_starts]], group_names)

    # The new order is arbitrary, so any time order that was found in it is chance.
    ungrouped_rows = merged.rows.changed(all_groups=None, in_time_order=False)
    merged_weights = np.add.reduceat(weights[order], run_starts)
    return replace(merged, rows=ungrouped_rows).weighted(merged_weights)


def _checked_weights(sample_weight: UserInput, n_rows: int) -> ndarray:
    refuse_masked(sample_weight, "sample_weight")
    weights = np.ones(n_rows) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError("sample weights must be finite, at least zero, and not all zero")
    return weights


def _dataset_of_rows(block: Block, row_indices: ndarray, group_names: ndarray | None) -> Dataset:
    """A dataset of the block's rows at ``row_indices``, in that order. No values are copied."""
    ids = block.ids
    if ids:
        ids = [ids[index] for index in row_indices.tolist()]
    if group_names is not None:
        group_names = group_names[row_indices]
    rows = _SelectedRows(block.rows, row_indices)
    labels = block.labels[row_indices]
    selection = replace(block, rows=rows, labels=labels, ids=ids, times=block.times_at(row_indices))
    return Dataset.checked(selection, unlabelled=None, groups=group_names)


class _SelectedRows:
    """A ``RowSource`` that stands for ``source[row_indices]``, without making that copy."""

    def __init__(self, source: RowSource, row_indices: ndarray) -> None:
        self.source = source
        self.row_indices = row_indices
        self.shape = (len(row_indices), source.shape[1])

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: ndarray) -> ndarray:
        return self.source[self.row_indices[index]]

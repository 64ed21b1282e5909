"""Class sub-dictionaries as a scikit-learn classifier."""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d

from cdl_lightning.data.dataset import Dataset, row_hashes
from cdl_lightning.data.labels import encode_labels
from cdl_lightning.data.schema import Block
from cdl_lightning.dictionary.penalties import Penalty
from cdl_lightning.jobs.estimator import DictionaryEstimator, float_type

# Larger data may be on disk, and are read in their own order.
_SORTED_NUMBERS = 2**24


class DictionaryClassifier(ClassifierMixin, DictionaryEstimator):
    """Predicts the class whose atoms explain a row best.

    Preprocessing, size and decision rule are chosen by cross-validation on the training rows,
    and probabilities are calibrated on held-out ones. Where most rows have no label, they are
    learned from too, with pseudo-labels.

    Args:
        random_state: Makes the fit repeat exactly.
        n_atoms: The total over all classes.
        sparsity: The atoms that each class may use for a row.
        penalty: IDL, IDB or ITDB, to keep the classes' atoms apart.
        steps: Steps of contrastive pretraining.
        contrast_steps: Steps of the last stage, which trains the classes against each other.
        unlabelled: The label that means "none", besides None and NaN. By default -1, unless
            it has to be a class.
        kinds: A frame's columns whose kind is not to be guessed, such as ``{"zip": "category"}``.
    """

    def __init__(
        self,
        random_state: Any = None,
        *,
        n_atoms: int | None = None,
        sparsity: int | None = None,
        penalty: Penalty | None = None,
        steps: int | None = None,
        contrast_steps: int | None = None,
        unlabelled: Any = "auto",
        kinds: dict[str, str] | None = None,
    ) -> None:
        self.kinds = kinds
        self.random_state, self.n_atoms, self.sparsity = random_state, n_atoms, sparsity
        self.penalty, self.steps, self.unlabelled = penalty, steps, unlabelled
        self.contrast_steps = contrast_steps

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """``groups`` names each row's patient, site or the like; no split divides a group."""
        if y is None:
            raise ValueError("a classifier requires y to be passed, but the target y is None")
        x = self._training_rows(X)
        column = column_or_1d(y, warn=True)
        check_consistent_length(range(len(x.rows)), column)
        y = y if isinstance(y, list) and np.ndim(y) == 1 else column
        classes, targets = encode_labels(y, self.unlabelled)
        check_classification_targets(classes[targets[targets >= 0]])
        labels = np.array([*classes.tolist(), None], object)[targets]
        dataset = _weighted_dataset(replace(x, labels=labels), sample_weight, groups)
        settings = {"steps": self.steps, "contrast_steps": self.contrast_steps}
        self._train(dataset, float_type(x), task="classify", penalty=self.penalty, **settings)
        classes = classes[np.isin(classes, np.asarray(dataset.classes))]
        is_text = column.dtype == object and classes.dtype.kind == "U"
        self.classes_ = classes.astype(object) if is_text else classes
        return self

    def predict_proba(self, X: Any) -> ndarray:
        x = self._new_rows(X)
        return self.model_.predict_proba(x)

    def predict(self, X: Any) -> ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _weighted_dataset(block: Block, sample_weight: Any, groups: Any) -> Dataset:
    """Unless their order or groups matter, rows are sorted and copies merged by adding weights.

    So the order in which they came has no effect, and a weight of 2 equals a second copy.
    """
    n_rows = len(block.rows)
    weights = np.ones(n_rows) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError("sample weights must be finite, at least zero, and not all zero")
    if groups is not None:
        check_consistent_length(weights, groups := np.asarray(groups))

    def only(order: ndarray) -> Dataset:
        ids = block.ids and [block.ids[row] for row in order.tolist()]
        rows = Reordered(block.rows, order)
        part = replace(block, rows=rows, labels=block.labels[order], ids=ids)
        return Dataset.checked(part, "x", None, None if groups is None else groups[order])

    rows = (dataset := only(kept := np.flatnonzero(weights))).rows
    if rows.all_groups is not None or math.prod(block.rows.shape) > _SORTED_NUMBERS:
        return dataset.weighted(weights[kept])
    order = np.lexsort((weights[kept], rows.targets, row_hashes(block.rows[kept])))
    is_copy = (np.diff(rows.groups[order]) == 0) & (np.diff(rows.targets[order]) == 0)
    firsts = np.flatnonzero(np.append(True, ~is_copy))
    dataset = only(kept[order[firsts]])
    dataset = replace(dataset, rows=dataset.rows.changed(all_groups=None, in_time_order=False))
    return dataset.weighted(np.add.reduceat(weights[kept[order]], firsts))


class Reordered:
    """The rows ``order`` of ``source``, which are not copied."""

    def __init__(self, source: Any, order: ndarray) -> None:
        self.source, self.order, self.shape = source, order, (len(order), source.shape[1])

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: ndarray) -> ndarray:
        return self.source[self.order[index]]

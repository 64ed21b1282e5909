"""Users' labels as class numbers, and samples that keep the classes in proportion.

A label is what the user wrote. A target is the position of that label among the sorted classes.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy import ndarray

from cdl_lightning.base.tensors import masked_as_none

UNLABELLED = -1
"""The target of a row with no label."""
MAX_CLASSES = 5000
_MISSING_WORDS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "?", "nan", "NaN", "null", "NULL"}
# Numeric labels are taken for measurements if there are more different ones than this, and some
# have decimals.
_MAX_DECIMAL_CLASSES = 20
# They are taken for ids if there are more than this, and most of them occur only once.
_MAX_SPARSE_CLASSES = 100


class EncodedLabels(NamedTuple):
    classes: ndarray
    """The different labels, sorted."""
    targets: ndarray
    """Each row's position in ``classes``, or ``UNLABELLED``."""


@runtime_checkable
class _OnDevice(Protocol):
    """A tensor or the like, which NumPy can read only once it is on the CPU."""

    def cpu(self) -> object: ...


def on_cpu(values: object) -> object:
    """``values``, moved to the CPU if they are a tensor."""
    if isinstance(values, _OnDevice):
        return values.cpu()
    return values


def encode_labels(
    y: object, unlabelled: object = "auto", n_rows: int | None = None
) -> EncodedLabels:
    """The sorted classes, and each row's position among them.

    >>> encode_labels(["b", None, "a"]).targets.tolist()
    [1, -1, 0]

    Args:
        y: A label for each row, all text or all numbers. None, NaN and "" mean no label.
        unlabelled: Another value that means no label, or None. With "auto", any word for a missing
            value does, such as NA or ?; and as in scikit-learn so does -1, unless it is a class.
        n_rows: If given, the number of labels that there must be.
    """
    labels = _as_vector(y, n_rows)
    has_label = ~_is_blank(labels)
    may_be_text = labels.dtype.kind in "OU"
    if may_be_text:
        labels = _with_one_spelling(labels, has_label)

    if unlabelled == "auto":
        if may_be_text:
            words = labels[has_label].tolist()
            has_label[has_label] = [word not in _MISSING_WORDS for word in words]
        unlabelled = -1 if _minus_one_means_unlabelled(labels[has_label]) else None
    if unlabelled is not None:
        candidates = labels[has_label]
        has_label[has_label] = (candidates != unlabelled) & (candidates != str(unlabelled))

    present = _of_one_type(labels[has_label])
    classes = np.unique(present)
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"the labels have {len(classes):,} different values, and the limit is {MAX_CLASSES:,} "
            "classes: are they ids or measurements?"
        )
    targets = np.full(len(labels), UNLABELLED, np.int16)
    targets[has_label] = np.searchsorted(classes, present)
    return EncodedLabels(classes, targets)


def _as_vector(y: object, n_rows: int | None) -> ndarray:
    """The labels as a flat array. They may come as a matrix of one column."""
    y = masked_as_none(on_cpu(y))
    # Left to choose a type, NumPy would turn a NaN in a list of strings into the class "nan".
    labels = np.array(y, dtype=object) if isinstance(y, list | tuple) else np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"labels must be one value a row, got shape {labels.shape}")
    if n_rows is not None and n_rows != len(labels):
        raise ValueError(f"there are {n_rows} rows but {len(labels)} labels")
    return labels


def _is_blank(labels: ndarray) -> ndarray:
    """True for None, NaN, pandas' NA and the empty text. NaN is the value that is not itself."""
    if labels.dtype.kind == "U":
        return labels == ""
    if labels.dtype != object:
        return labels != labels
    # pandas' NA cannot be compared, but like None it is neither text nor a number.
    label_types = (str, int, float, np.number, np.bool_)
    is_blank = [
        not isinstance(label, label_types) or label != label or label == "" for label in labels
    ]
    return np.array(is_blank, bool)


def _with_one_spelling(labels: ndarray, has_label: ndarray) -> ndarray:
    """The labels, where texts that differ only as "1" and "1.0" do become the shortest of them."""
    texts = {label for label in labels[has_label].tolist() if isinstance(label, str)}
    longest_first = sorted(texts, key=len, reverse=True)
    shortest_spelling = {label_key(text): text for text in longest_first}
    if len(shortest_spelling) == len(texts):
        return labels
    respelled = [
        shortest_spelling[label_key(label)] if isinstance(label, str) and label else label
        for label in labels.tolist()
    ]
    return np.array(respelled, labels.dtype)


def _minus_one_means_unlabelled(labels: ndarray) -> bool:
    """Whether -1 is among the labels and marks rows with no label, as it does in scikit-learn.

    It is a class if there is only one other, as in -1 and 1, or if another label is negative.
    Beside just two of 0, 1 and 2 it could be either, and the user is asked.
    """
    if labels.dtype != object:
        labels = np.unique(labels)
    values = set(labels.tolist())
    others = values - {-1}
    if -1 not in values or len(others) < 2:
        return False
    if any(not isinstance(value, str) and value < 0 for value in others):
        return False
    if len(others) == 2 and others < {0, 1, 2}:
        raise ValueError(
            f"the labels are -1, {min(others):g} and {max(others):g}, so -1 could be a class or "
            "mean 'no label': set unlabelled=None for a class, or unlabelled=-1"
        )
    return True


def _of_one_type(labels: ndarray) -> ndarray:
    """An array of Python objects as one of text or of numbers. A mixture is refused."""
    if labels.dtype != object:
        return labels
    is_text = [isinstance(label, str) for label in labels]
    if any(is_text) and not all(is_text):
        raise ValueError("labels mix text and numbers: use one kind, and None for no label")
    return np.array(labels.tolist())


def label_key(label: object) -> str:
    """The text by which labels are compared. It is the same for 1, 1.0, "1" and "1.0"."""
    return re.sub(r"^([-+]?\d+)\.0*$", r"\1", str(label).strip())


def match_labels(y: object, classes: Sequence[object], n_rows: int | None = None) -> ndarray:
    """The targets of new labels ``y``, as positions in a model's ``classes``.

    A label that the model does not have gets ``len(classes)``. A row with no label gets
    ``UNLABELLED``, as does one with -1 or a word such as NA, unless that is one of the classes.
    """
    target_by_key = {label_key(name): target for target, name in enumerate(classes)}
    unlabelled = None if "-1" in target_by_key else -1
    new_classes, new_targets = encode_labels(y, unlabelled, n_rows)

    target_by_key = dict.fromkeys(_MISSING_WORDS, UNLABELLED) | target_by_key
    matches = [target_by_key.get(label_key(name), len(classes)) for name in new_classes.tolist()]
    # As an index, UNLABELLED (-1) picks the last entry.
    return np.array([*matches, UNLABELLED])[new_targets]


def require_known_class(targets: ndarray, classes: Sequence[object]) -> None:
    """Refuse ``targets`` from ``match_labels`` if some rows have labels, but none has a class."""
    labelled = targets[targets >= 0]
    if len(labelled) and (labelled == len(classes)).all():
        examples = ", ".join(map(repr, classes[:5]))
        raise ValueError(f"no row has one of the model's classes, such as {examples}, as its label")


def refuse_measurements(classes: ndarray, class_sizes: ndarray) -> None:
    """Refuse labels that are many different decimals, or many numbers that mostly occur once."""
    try:
        values = np.char.replace(classes.astype(str), ",", ".").astype(float)
    except ValueError:  # The labels are no numbers.
        return
    n_classes = len(classes)
    n_single_rows = (class_sizes == 1).sum()
    are_ids = n_classes > _MAX_SPARSE_CLASSES and 2 * n_single_rows > n_classes
    if are_ids or (n_classes > _MAX_DECIMAL_CLASSES and (values % 1).any()):
        raise ValueError(
            f"the labels are {n_classes:,} different numbers from {values.min():g} to "
            f"{values.max():g}, which are measurements or ids, not classes: group them into a few"
        )


def row_numbers(n_rows: int) -> ndarray:
    """``arange(n_rows)``, as int32 where that is enough, which takes half the usual memory."""
    return np.arange(n_rows, dtype=np.int32 if n_rows < 2**31 else np.int64)


class PlacesInClass(NamedTuple):
    places: ndarray
    """Each row's place in an order of its class, from 0."""
    class_sizes: ndarray
    """For each row, the number of rows in its class."""


def place_in_class(
    targets: ndarray, rng: np.random.Generator | None, weights: ndarray | None = None
) -> PlacesInClass:
    """Put each class in a random order, so that ``places < n`` draws n rows of each.

    Args:
        targets: Each row's class number. The unlabelled rows count as one more class.
        rng: With None the order is not random, but the last rows come first.
        weights: If given, heavier rows tend to come first, as in sampling without replacement.
    """
    order = row_numbers(len(targets))
    if rng is None:
        order = order[::-1]
    elif weights is None or np.ptp(weights) == 0:
        rng.shuffle(order)
    else:
        order = np.argsort(rng.exponential(size=len(order)) / weights)
    by_class = order[np.argsort(targets[order], kind="stable")]

    sizes = np.bincount(targets + 1).astype(by_class.dtype)
    class_starts = sizes.cumsum(dtype=by_class.dtype) - sizes
    places = np.empty_like(by_class)
    places[by_class] = row_numbers(len(by_class)) - np.repeat(class_starts, sizes)
    return PlacesInClass(places, sizes[targets + 1])


def share_of(sizes: ndarray, share: float) -> ndarray:
    """``sizes * share``, rounded down. The margin keeps 100 * 0.29 from giving 28."""
    return (sizes * share + 1e-9).astype(sizes.dtype)


def stratified(
    targets: ndarray, share: float, rng: np.random.Generator, min_per_class: int = 0
) -> ndarray:
    """True for a random ``share`` of each class, or for ``min_per_class`` rows if that is more."""
    places, class_sizes = place_in_class(targets, rng)
    return places < np.maximum(share_of(class_sizes, share), min_per_class)

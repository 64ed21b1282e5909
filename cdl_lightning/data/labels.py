"""Users' labels as class numbers, and splits that keep the classes in proportion."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

UNLABELLED = -1
MAX_CLASSES = 5000
_MISSING_WORDS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "?", "nan", "NaN", "null", "NULL"}


def encode_labels(
    y: Any, unlabelled: Any = "auto", n_rows: int | None = None
) -> tuple[ndarray, ndarray]:
    """The sorted classes, and each row's position among them (``UNLABELLED`` if it has none).

    None, NaN and "" mean no label, and so does the value ``unlabelled``. By default that is any
    word for a missing value, such as NA or ?; and as in scikit-learn -1, unless it must be a class.

    >>> encode_labels(["b", None, "a"])[1].tolist()
    [1, -1, 0]
    """
    y = y.cpu() if hasattr(y, "cpu") else y
    # NumPy would turn a NaN in a list of strings into the class "nan".
    labels = np.array(y, dtype=object) if isinstance(y, list | tuple) else np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"labels must be one value a row, got shape {labels.shape}")
    if n_rows not in (None, len(labels)):
        raise ValueError(f"there are {n_rows} rows but {len(labels)} labels")
    known = ~_blank(labels)
    if labels.dtype.kind in "OU":
        labels = _one_spelling(labels, known)
    if unlabelled == "auto":
        if labels.dtype.kind in "OU":
            known[known] = [label not in _MISSING_WORDS for label in labels[known].tolist()]
        unlabelled = _minus_one(labels[known])
    if unlabelled is not None:
        known[known] = (labels[known] != unlabelled) & (labels[known] != str(unlabelled))
    present = labels[known]
    if present.dtype == object:
        if len({isinstance(label, str) for label in present}) > 1:
            raise ValueError("labels mix text and numbers: use one kind, and None for no label")
        present = np.array(present.tolist())
    classes = np.unique(present)
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"the labels have {len(classes):,} different values, and the limit is {MAX_CLASSES:,} "
            "classes: are they ids or measurements?"
        )
    targets = np.full(len(labels), UNLABELLED, np.int16)
    targets[known] = np.searchsorted(classes, present)
    return classes, targets


def label_key(label: Any) -> str:
    """The same text for 1, 1.0, "1" and "1.0"."""
    return re.sub(r"^([-+]?\d+)\.0*$", r"\1", str(label).strip())


def match_labels(y: Any, classes: Sequence[Any], n_rows: int | None = None) -> ndarray:
    """Each label's position in a model's ``classes``; ``len(classes)`` if it is not among them."""
    numbers = {label_key(name): number for number, name in enumerate(classes)}
    names, targets = encode_labels(y, None if "-1" in numbers else -1, n_rows)
    numbers = dict.fromkeys(_MISSING_WORDS, UNLABELLED) | numbers
    found = [numbers.get(label_key(name), len(classes)) for name in names.tolist()]
    return np.array([*found, UNLABELLED])[targets]


def require_known_class(targets: ndarray, classes: Sequence[Any]) -> None:
    if len(targets := targets[targets >= 0]) and (targets == len(classes)).all():
        some = ", ".join(map(repr, classes[:5]))
        raise ValueError(f"no row has one of the model's classes, such as {some}, as its label")


def _blank(labels: ndarray) -> ndarray:
    if labels.dtype == object:
        # pandas' NA cannot be compared, but it is neither text nor a number.
        kinds = (str, int, float, np.number, np.bool_)
        return np.array([not isinstance(v, kinds) or v != v or v == "" for v in labels], bool)
    return labels == "" if labels.dtype.kind == "U" else labels != labels


def _one_spelling(labels: ndarray, known: ndarray) -> ndarray:
    """Texts that differ only as "1" and "1.0" do all become the shortest of them."""
    texts = {label for label in labels[known].tolist() if isinstance(label, str)}
    shortest = {label_key(text): text for text in sorted(texts, key=len, reverse=True)}
    if len(shortest) == len(texts):
        return labels
    spelled = [shortest[label_key(v)] if isinstance(v, str) and v else v for v in labels.tolist()]
    return np.array(spelled, labels.dtype)


def _minus_one(labels: ndarray) -> int | None:
    values = set((labels if labels.dtype == object else np.unique(labels)).tolist())
    others = values - {-1}
    if -1 not in values or len(others) < 2 or any(not isinstance(v, str) and v < 0 for v in others):
        return None
    if len(others) == 2 and others < {0, 1, 2}:
        raise ValueError(
            f"the labels are -1, {min(others):g} and {max(others):g}, so -1 could be a class or "
            "mean 'no label': "
            "set unlabelled=None for a class, or unlabelled=-1"
        )
    return -1


def refuse_measurements(classes: ndarray, sizes: ndarray) -> None:
    """Many different decimals, or many numbers that mostly stand once, are no classes."""
    try:
        values = np.char.replace(classes.astype(str), ",", ".").astype(float)
    except ValueError:
        return
    mostly_once = len(classes) > 100 and 2 * (sizes == 1).sum() > len(classes)
    if mostly_once or (len(classes) > 20 and (values % 1).any()):
        raise ValueError(
            f"the labels are {len(classes):,} different numbers from {values.min():g} to "
            f"{values.max():g}, which are measurements or ids, not classes: group them into a few"
        )


def row_numbers(n_rows: int) -> ndarray:
    """0 to ``n_rows``, in half the usual memory where that is enough."""
    return np.arange(n_rows, dtype=np.int32 if n_rows < 2**31 else np.int64)


def place_in_class(
    targets: ndarray, rng: np.random.Generator | None, weights: ndarray | None = None
) -> tuple[ndarray, ndarray]:
    """Each row's place in a random order of its class, and the size of that class.

    Heavier rows tend to come first, as in sampling by weight. With no ``rng`` the last come first.
    """
    order = row_numbers(len(targets))
    if rng is None:
        order = order[::-1]
    elif weights is None or not np.ptp(weights):
        rng.shuffle(order)
    else:
        order = np.argsort(rng.exponential(size=len(order)) / weights)
    order = order[np.argsort(targets[order], kind="stable")]
    sizes = np.bincount(targets + 1).astype(order.dtype)
    place = np.empty_like(order)
    firsts = sizes.cumsum(dtype=order.dtype) - sizes
    place[order] = row_numbers(len(order)) - np.repeat(firsts, sizes)
    return place, sizes[targets + 1]


def stratified(targets: ndarray, share: float, rng: np.random.Generator, least: int = 0) -> ndarray:
    """True for about ``share`` of each class: ``least`` rows or more, where the class has them."""
    place, size = place_in_class(targets, rng)
    return place < np.maximum((size * share + 1e-9).astype(size.dtype), least)

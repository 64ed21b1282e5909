"""The rows, labels and ids that a run learns from. Nothing changes them."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import refuse_infinity
from cdl_lightning.data.images import guess_image_shape
from cdl_lightning.data.labels import UNLABELLED, encode_labels, refuse_measurements
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import ID_NAME, UNSEEN, Block, Schema
from cdl_lightning.data.split import grouped

_AS_ASKED = ("ignored", "the rows' index")


@dataclass(frozen=True, eq=False)
class Dataset:
    rows: Rows
    """Every row, with the number of its class."""
    classes: ndarray | None
    schema: Schema
    checksum: int | None
    """Of the values. None if they are drawn afresh each time that they are read."""
    ids: Sequence[str] | None = None
    name: str = "x"
    notes: tuple[str, ...] = ()
    texts: Sequence[str] | None = None
    class_weights: ndarray | None = None
    """If rows have weights: each class's typical one, by which ``rows.weights`` are divided."""
    is_stream: bool = False
    """Whether these are only the first rows of a stream."""
    kind: str = "rows"
    """Decides which tasks apply; see ``catalog.TASKS``."""
    cut_from: tuple[str, Schema] | None = None
    """If the rows are parts of something else, such as windows: that in words, and its columns."""

    @classmethod
    def checked(
        cls, block: Block, name: str = "x", unlabelled: Any = "auto", groups: Any = None
    ) -> Self:
        """Numbers the classes, and reads every row once to refuse what cannot be learned.

        Rows are grouped by ``groups``, by repeated ids, or by blocks if they are in time order.
        """
        classes, targets, n_rows = None, None, len(block.rows)
        if block.labels is not None:
            classes, targets = encode_labels(block.labels, unlabelled, n_rows)
        if n_rows < 2:
            raise ValueError(f"training needs at least 2 rows, got n_samples={n_rows}")
        rows, schema = Rows(block.rows, targets), block.schema
        hashes = _scan(rows, schema)
        rows = Rows(block.rows, targets, _originals(rows, hashes))
        checksum = zlib.crc32(hashes.data)
        notes = block.notes
        if groups is None and targets is not None and (found := _subject_column(rows, schema)):
            subject, groups = found
            notes += (f"Rows with one {subject!r} have one label, so no split divides them.",)
        rows = grouped(rows, block.ids if groups is None else groups, groups is not None)
        shape = schema.image_shape
        if shape is not None and (len(shape) not in (2, 3) or math.prod(shape) != rows.n_features):
            raise ValueError(f"image_shape={shape} does not fit rows of {rows.n_features} features")
        if shape is None and not schema.categories:
            shape = guess_image_shape(rows.sample(numpy_stream(0, "shape"), 512).raw())
        schema = replace(schema, image_shape=shape)
        return cls(rows, classes, schema, checksum, block.ids, name, notes, block.texts)

    @property
    def all_notes(self) -> list[str]:
        """What the reader assumed, and which columns it left out of its own accord."""
        table = (self.cut_from[1] if self.cut_from else self.schema).table or ()
        unused = [c for c in table if c.kind == "left out" and c.reason not in _AS_ASKED]
        listed = ", ".join(f"{column.name!r} ({column.reason})" for column in unused)
        return [*self.notes, f"These columns are left out: {listed}."] if unused else [*self.notes]

    def weighted(self, weights: ndarray) -> Self:
        """Splits positive weights into a factor for each class, and one within the class.

        The first only shifts the prior, so it is applied exactly, after calibration.
        """
        targets, typical = self.rows.all_targets, np.ones(len(np.asarray(self.classes)) + 1)
        for group in np.unique(targets):
            own = weights[targets == group]
            bulk = own.clip(max=np.quantile(own, 0.98, method="lower"))
            typical[group] = bulk @ bulk / bulk.sum()
        if typical[:-1].max() < 1.5 * typical[:-1].min():  # Such a difference can stay in the loss.
            typical[:-1] = typical[:-1].min()
        relative = weights / typical[targets]
        rows = self.rows
        if np.ptp(relative) > 1e-9:  # No one row may stand for much of the data.
            rows = rows.changed(all_weights=relative.clip(1e-9, max(10, len(weights) / 100)))
        return replace(self, rows=rows, class_weights=typical[:-1] / typical[:-1].max())

    def without_labels(self) -> Self:
        return replace(self, rows=self.rows.relabelled(None), classes=None)

    def labels(self, rows: Rows) -> ndarray:
        """The labels of some of the rows, None where there is none."""
        names = np.array([*([] if self.classes is None else self.classes.tolist()), None], object)
        return names[rows.targets]

    def class_sizes(self) -> ndarray:
        """The rows in each class; an error if there is nothing to tell apart."""
        if self.classes is None:
            raise ValueError(
                " ".join(["classification needs labels: give y, or --data.label.", *self.notes])
            )
        if len(self.classes) < 2:
            names = self.classes.tolist()
            raise ValueError(
                f"{self.name} has {f'one class, {names[0]!r}' if names else 'no labelled rows'}, "
                "and classification needs two or more; add rows of another class, or look for "
                "anomalies with --task detect"
            )
        targets = self.rows.all_targets
        sizes = np.bincount(targets[targets != UNLABELLED])
        refuse_measurements(self.classes, sizes)
        return sizes

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def _scan(rows: Rows, schema: Schema) -> ndarray:
    """Each row's hash."""
    done, informative, hashes = 0, False, np.empty(len(rows), np.uint64)
    for chunk in rows.chunks():
        raw = chunk.raw()
        refuse_infinity(raw, done, schema.columns)
        hashes[chunk.index] = row_hashes(raw.numpy())
        done, informative = done + len(raw), informative or bool(raw.nan_to_num().any())
    if not informative:
        raise ValueError("every value is zero or missing, so there is nothing to learn")
    return hashes


def _subject_column(rows: Rows, schema: Schema) -> tuple[str, ndarray] | None:
    """A column such as patient_id, if its many values repeat and each has about one label."""
    for place in (p for p, name in enumerate(schema.columns or ()) if ID_NAME.search(name)):
        values = np.concatenate([chunk.raw()[:, place].numpy() for chunk in rows.chunks()])
        known = (rows.targets >= 0) & (values != UNSEEN) & ~np.isnan(values)
        n_values = len(np.unique(values[known]))
        n_pairs = len(np.unique(np.column_stack([values, rows.targets])[known], axis=0))
        if 10 <= n_values <= known.sum() / 2 and n_pairs <= 1.1 * n_values:
            return schema.title_of(place), np.where(values == UNSEEN, np.nan, values)
    return None


def _originals(rows: Rows, hashes: ndarray) -> ndarray | None:
    ordered = np.sort(hashes)
    if (ordered[1:] != ordered[:-1]).all():
        return None
    _, first, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    sample = rows[np.sort(first)].sample(numpy_stream(0, "copies"), 2000).raw().numpy()
    if repeat_by_chance(sample, np.bincount(kinds)):
        return None
    return first[kinds].astype(rows.index.dtype)


def row_hashes(rows: ndarray) -> ndarray:
    """64 bits for each row, the same whatever the type in which its values come."""
    bits = np.where(np.isnan(rows), np.inf, rows + 0.0).astype(np.float64).view(np.uint64)
    factors = numpy_stream(0, "hashes").integers(2**63, size=rows.shape[1], dtype=np.uint64)
    return (bits ^ (bits >> np.uint64(31))) @ (2 * factors + 1)


def repeat_by_chance(distinct: ndarray, repeats: ndarray) -> bool:
    """Whether columns have so few values that new rows, too, would repeat earlier ones.

    Args:
        distinct: A sample of the different rows.
        repeats: How often each of the different rows stands.
    """
    if len(repeats) <= min(50, repeats.sum() / 10):
        return True
    # Copying repeats rows about equally often; chance repeats a few very often and most never.
    least = 1e-4 if repeats.max() > 20 * np.median(repeats) else 0.3
    n, twins = len(distinct), float(len(repeats))
    for column in distinct.T:  # A row's expected twins, were the columns independent.
        counts = np.unique(column, return_counts=True)[1]
        if (twins := twins * int(counts @ (counts - 1)) / max(n * (n - 1), 1)) < least:
            return False
    return True

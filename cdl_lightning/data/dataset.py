"""The rows, labels and ids that a run learns from. Nothing changes them."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.base.complex_numbers import as_real_rows
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import refuse_infinity
from cdl_lightning.data.images import SHAPE_SAMPLE_ROWS, guess_image_shape
from cdl_lightning.data.labels import UNLABELLED, encode_labels, refuse_measurements
from cdl_lightning.data.ragged import mostly_padding
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import ID_NAME, UNSEEN, Block, IgnoredColumn, Schema
from cdl_lightning.data.split import grouped, notes_on_blank_groups, notes_on_groups

# A column that is left out for one of these reasons is no surprise, and gets no note.
_EXPECTED_REASONS = ("ignored", "the rows' index")

# Weights are clipped at this quantile of their class before its typical weight is taken.
_TYPICAL_WEIGHT_QUANTILE = 0.98
# If the classes' typical weights are within this ratio, their difference stays in the rows.
_MIN_CLASS_WEIGHT_RATIO = 1.5
# No row counts for more than so many typical ones, or one in so many of all rows if that is more.
_MAX_RELATIVE_WEIGHT = 10
_ROWS_PER_HEAVIEST_WEIGHT = 100
_NEGLIGIBLE_WEIGHT = 1e-9

# A column of ids names subjects if it has at least so many values, with on average at least so
# many rows and at most so many different labels for each.
_MIN_SUBJECTS = 10
_MIN_ROWS_PER_SUBJECT = 2
_MAX_LABELS_PER_SUBJECT = 1.1

# Whether rows repeat by chance is judged on this many different rows.
_REPEATS_SAMPLE_ROWS = 2000
# They do if there are at most so many different rows, which occur so often each on average.
_FEW_DIFFERENT_ROWS = 50
_MANY_REPEATS = 10
# They also do if a row's expected number of chance twins reaches this limit.
_MIN_TWINS = 0.3
# The limit is lower if the commonest row occurs so many times as often as the median row.
_UNEVEN_REPEATS_RATIO = 20
_MIN_TWINS_IF_UNEVEN = 1e-4


@dataclass(frozen=True, eq=False)
class Dataset:
    """All that a run is given: the raw rows, their labels, and what their columns mean.

    ``Dataset.checked`` makes one from a reader's ``Block``. It is neither split nor preprocessed,
    and never changes: ``Split`` and ``Rows`` select from it, and its methods return new ones.
    """

    rows: Rows
    """Every row, with its class number, group and weight."""
    classes: ndarray | None
    """The sorted labels, to which the class numbers refer. None if no labels were given."""
    schema: Schema
    checksum: int | None
    """A checksum of the rows' values. None if they are drawn afresh whenever they are read."""
    hashes: ndarray | None = None
    """Each row's ``row_hashes``, if ``checked`` has read them. Pairing finds copies by them."""
    ids: Sequence[str] | None = None
    """Each row's id, if the rows have any."""
    name: str = "x"
    """What messages call the data, such as the name of its file."""
    notes: tuple[str, ...] = ()
    """Sentences for the user about what was assumed when the rows were read."""
    texts: Sequence[str] | None = None
    """A free text for each row, by which the report shows it."""
    ignored: tuple[IgnoredColumn, ...] = ()
    """Some of the columns that the user left out, for the report."""
    class_weights: ndarray | None = None
    """If rows have weights: each class's typical weight, scaled so that the largest is 1."""
    is_stream: bool = False
    """Whether these are only the first rows of a stream."""
    kind: str = "rows"
    """Decides which tasks apply; see ``catalog.TASKS``."""
    cut_from: tuple[str, Schema] | None = None
    """If the rows were cut from something else, as windows are: that in words, and its schema."""

    @classmethod
    def checked(
        cls, block: Block, name: str = "x", unlabelled: object = "auto", groups: object = None
    ) -> Self:
        """Read every row, refuse what cannot be learned, and find the classes, copies and groups.

        Args:
            block: All rows, with their labels and ids.
            name: What messages call the data.
            unlabelled: The label that means "no label", as for ``encode_labels``.
            groups: The name of each row's group. By default rows are grouped by repeated ids, or
                else in blocks if they are in time order.
        """
        n_rows = len(block.rows)
        classes = None
        targets = None
        if block.has_declared_labels and unlabelled == "auto":
            unlabelled = None
        if block.labels is not None:
            classes, targets = encode_labels(block.labels, unlabelled, n_rows)
        if n_rows < 2:
            raise ValueError(f"training needs at least 2 rows, got n_samples={n_rows}")

        rows = Rows(block.rows, targets)
        hashes = check_and_hash(rows, block.schema)
        rows = rows.changed(originals=find_originals(rows, hashes))

        notes = block.notes + notes_on_blank_groups(groups)
        if groups is None and targets is not None:
            subjects = _find_subjects(rows, block.schema)
            if subjects is not None:
                groups = subjects.ids
                title = subjects.column_title
                notes += (f"Rows with one {title!r} have one label, so no split divides them.",)
        group_names = block.ids if groups is None else groups
        calendar = list(block.schema.calendar)
        rows = grouped(rows, group_names, groups is not None, block.times, calendar)
        notes += notes_on_groups(rows, classes)

        dataset = cls(
            rows=rows,
            classes=classes,
            schema=replace(block.schema, image_shape=_image_shape(rows, block.schema)),
            checksum=zlib.crc32(hashes.data),
            hashes=hashes,
            ids=block.ids,
            name=name,
            notes=notes,
            texts=block.texts,
            ignored=block.ignored,
        )
        if block.weights is None or classes is None or not len(classes):
            return dataset
        return dataset.weighted(block.weights)

    @property
    def all_notes(self) -> list[str]:
        """The ``notes``, and one that lists the columns which the reader left out unasked."""
        schema = self.schema
        if self.cut_from is not None:
            _, schema = self.cut_from
        left_out = [
            f"{column.name!r} ({column.reason})"
            for column in schema.table or schema.channels or ()
            if column.kind == "left out" and column.reason not in _EXPECTED_REASONS
        ]
        notes = list(self.notes)
        if left_out:
            notes.append(f"These columns are left out: {', '.join(left_out)}.")
        return notes

    def weighted(self, weights: ndarray) -> Self:
        """The same data with a positive weight for each row.

        Each weight is split into its class's typical weight and a factor within the class. The
        first only shifts the prior, so it goes into ``class_weights``, and is applied exactly after
        calibration. The second goes into ``rows.weights``, and weights the losses.
        """
        targets = self.rows.all_targets
        # The entry after those of the classes is for the unlabelled rows, whose target is -1.
        typical = np.ones(len(np.asarray(self.classes)) + 1)
        for target in np.unique(targets):
            typical[target] = _typical_weight(weights[targets == target])
        class_weights = typical[:-1]  # This is a view, so changing it changes ``typical``.
        if class_weights.max() < _MIN_CLASS_WEIGHT_RATIO * class_weights.min():
            class_weights[:] = class_weights.min()

        rows = self.rows
        relative = weights / typical[targets]
        if np.ptp(relative) > _NEGLIGIBLE_WEIGHT:
            heaviest = max(_MAX_RELATIVE_WEIGHT, len(weights) / _ROWS_PER_HEAVIEST_WEIGHT)
            rows = rows.changed(all_weights=relative.clip(_NEGLIGIBLE_WEIGHT, heaviest))
        return replace(self, rows=rows, class_weights=class_weights / class_weights.max())

    def without_labels(self) -> Self:
        """The same data with no classes, in which every row is unlabelled."""
        return replace(self, rows=self.rows.relabelled(None), classes=None)

    def labels(self, rows: Rows) -> ndarray:
        """The labels of a selection of the ``rows``, with None for a row that has none."""
        names = [] if self.classes is None else self.classes.tolist()
        # As an index, UNLABELLED (-1) picks the last entry.
        return np.array([*names, None], object)[rows.targets]

    def class_sizes(self) -> ndarray:
        """The number of rows in each class, or a ValueError if the labels allow no classifier."""
        if self.classes is None:
            raise ValueError(
                " ".join(["classification needs labels: give y, or --data.label.", *self.notes])
            )
        if len(self.classes) < 2:
            names = self.classes.tolist()
            problem = f"one class, {names[0]!r}" if names else "no labelled rows"
            raise ValueError(
                f"{self.name} has {problem}, and classification needs two or more; add rows of "
                "another class, or look for anomalies with --task detect"
            )
        targets = self.rows.all_targets
        sizes = np.bincount(targets[targets != UNLABELLED])
        refuse_measurements(self.classes, sizes)
        return sizes

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A data set never changes, so no copy of it is needed."""
        return self


def _typical_weight(weights: ndarray) -> float:
    """The mean weight of a row that is drawn by weight, ``sum(w ** 2) / sum(w)``.

    The few heaviest rows are clipped first, so that they do not decide it.
    """
    clipped = weights.clip(max=np.quantile(weights, _TYPICAL_WEIGHT_QUANTILE, method="lower"))
    return clipped @ clipped / clipped.sum()


def check_and_hash(rows: Rows, schema: Schema) -> ndarray:
    """Each row's hash. The same pass refuses infinite values, and data that is all zero or NaN."""
    hashes = np.empty(len(rows), np.uint64)
    has_non_zero = False
    for chunk in rows.chunks(fit_cache=True):
        raw = chunk.raw()
        refuse_infinity(raw, first_row=int(chunk.index[0]), columns=schema.columns)
        if ragged := mostly_padding(rows.source):  # A hash must not depend on its chunk's width.
            hashes[chunk.index] = [row_hashes(ragged.unpadded(i)[None])[0] for i in chunk.index]
        else:
            hashes[chunk.index] = row_hashes(as_real_rows(raw).numpy())
        if not has_non_zero:
            has_non_zero = bool(raw.nan_to_num().any())
    if not has_non_zero:
        raise ValueError("every value is zero or missing, so there is nothing to learn")
    return hashes


def _image_shape(rows: Rows, schema: Schema) -> tuple[int, ...] | None:
    """The schema's image shape, which must fit the rows; or else one that is guessed from them."""
    shape = schema.image_shape
    if shape is not None:
        if len(shape) not in (2, 3) or math.prod(shape) != rows.n_features:
            raise ValueError(f"image_shape={shape} does not fit rows of {rows.n_features} features")
        return shape
    if schema.categories or schema.is_complex or mostly_padding(rows.source):
        return None
    return guess_image_shape(rows.sample(numpy_stream(0, "shape"), SHAPE_SAMPLE_ROWS).raw())


class _Subjects(NamedTuple):
    column_title: str
    ids: ndarray
    """Each row's value in that column, or NaN if it is unknown."""


def _find_subjects(rows: Rows, schema: Schema) -> _Subjects | None:
    """The first column such as patient_id, whose many values repeat and have about one label each.

    If such a subject's rows were on both sides of a split, the held-out labels would leak.
    """
    for place, name in enumerate(schema.columns or ()):
        if not ID_NAME.search(name):
            continue
        ids = np.concatenate([chunk.raw()[:, place].numpy() for chunk in rows.chunks()])
        ids = np.where(ids == UNSEEN, np.nan, ids)
        is_complete = (rows.targets >= 0) & ~np.isnan(ids)
        n_subjects = len(np.unique(ids[is_complete]))
        id_label_pairs = np.column_stack([ids, rows.targets])[is_complete]
        n_pairs = len(np.unique(id_label_pairs, axis=0))

        many_repeat = _MIN_SUBJECTS <= n_subjects <= is_complete.sum() / _MIN_ROWS_PER_SUBJECT
        if many_repeat and n_pairs <= _MAX_LABELS_PER_SUBJECT * n_subjects:
            return _Subjects(schema.title_of(place), ids)
    return None


def row_hashes(rows: ndarray) -> ndarray:
    """A 64-bit hash of each row, which is the same whatever float type holds its values."""
    # Equal values must have equal bits: every NaN becomes infinity, and adding 0.0 makes -0.0 0.0.
    canonical = np.add(rows, 0.0, dtype=np.float64, order="C")
    canonical[np.isnan(canonical)] = np.inf
    mixed = canonical.view(np.uint64)
    # The low bits of a round number are all zero, so the high ones are folded into them.
    mixed ^= mixed >> np.uint64(31)
    factors = numpy_stream(0, "hashes").integers(2**63, size=rows.shape[1], dtype=np.uint64)
    odd_factors = 2 * factors + 1
    return mixed @ odd_factors


def find_originals(rows: Rows, hashes: ndarray) -> ndarray | None:
    """For each row, the number of the first row that equals it; None if no row is a copy.

    Rows that are equal by chance are no copies.
    """
    sorted_hashes = np.sort(hashes)
    if (sorted_hashes[1:] != sorted_hashes[:-1]).all():
        return None
    _, first_rows, hash_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    distinct = rows[np.sort(first_rows)].sample(numpy_stream(0, "copies"), _REPEATS_SAMPLE_ROWS)
    if _repeat_by_chance(distinct.cut_short().raw().numpy(), repeats=np.bincount(hash_of_row)):
        return None
    return first_rows[hash_of_row].astype(rows.index.dtype)


def _repeat_by_chance(distinct: ndarray, repeats: ndarray) -> bool:
    """Whether the columns have so few values that new rows, too, would repeat earlier ones.

    Were the columns independent, a row's expected number of twins would be the number of different
    rows, times the product over the columns of the chance that two rows agree there.

    Args:
        distinct: A sample of the different rows.
        repeats: How often each of all the different rows occurs.
    """
    if len(repeats) <= min(_FEW_DIFFERENT_ROWS, repeats.sum() / _MANY_REPEATS):
        return True

    # Copying repeats rows about equally often; chance repeats a few very often and most never.
    is_uneven = repeats.max() > _UNEVEN_REPEATS_RATIO * np.median(repeats)
    min_twins = _MIN_TWINS_IF_UNEVEN if is_uneven else _MIN_TWINS
    n_pairs = max(len(distinct) * (len(distinct) - 1), 1)
    expected_twins = float(len(repeats))
    for column in distinct.T:
        _, counts = np.unique(column, return_counts=True)
        n_agreeing_pairs = int(counts @ (counts - 1))
        expected_twins = expected_twins * n_agreeing_pairs / n_pairs
        if expected_twins < min_twins:
            return False
    return True

"""A selection of rows that may be larger than memory, handed out raw or preprocessed."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import CACHED_COPIES, as_real_or_complex, chunk_rows
from cdl_lightning.data.labels import UNLABELLED, row_numbers, stratified
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.ragged import mostly_padding
from cdl_lightning.data.schema import RowSource

# Rows are preprocessed once and kept in memory if they hold no more numbers than this.
_CACHE_ELEMENTS = 2**25
_DEFAULT_SAMPLE_ROWS = 20_000
# A sample of wide rows is cut to this many numbers, but not to fewer than so many rows.
_MAX_SAMPLE_ELEMENTS = 2**24
_MIN_SAMPLE_ROWS = 256
_MIN_CHUNK_ROWS = 256

NO_PARTNER = -1

Masked = tuple[Tensor, Tensor | None]
"""Preprocessed rows, which are zero where missing, and their mask.

The mask is True where an entry is observed. It may be None if all are.
"""


class Rows:
    """A selection of the rows of a source, which reads no values until they are asked for.

    A selection is an array of row numbers, ``index``, so it is cheap to make. Nothing changes one:
    ``rows[positions]``, ``sample``, ``distinct`` and the like each return a new one over the same
    source. Only ``raw`` and ``load`` return values.

    ``originals`` and the attributes named ``all_...`` have an entry for each row of the source.
    ``targets``, ``weights`` and ``groups`` have one for each selected row.

    >>> rows = Rows(np.array([[0.0], [1.0], [2.0]]), targets=np.array([0, UNLABELLED, 1]))
    >>> rows.labelled().index.tolist(), rows.labelled()[1:].raw().tolist()
    ([0, 2], [[2.0]])

    Args:
        source: The raw rows, (n_rows, n_columns). At first all of them are selected.
        targets: The class number of each row, or ``UNLABELLED``. By default no row has a label.
        originals: If some rows are copies of others: for each row, the number of the first row
            that equals it.

    Attributes:
        index: The numbers in the source of the selected rows.
        all_targets: Each row's class number.
        all_groups: If rows belong together, as those of one patient do: the number of each row's
            group. No split divides a group.
        in_time_order: Whether the groups are blocks of consecutive rows, numbered in order.
        all_weights: If rows have weights: each row's, over the typical weight in its class.
        all_partners: If the rows are paired: for the first row of each pair, the number of the
            second, and for any other row ``NO_PARTNER``.
        preprocessor: The fitted steps that ``load`` applies. At first there are none.
        float_type: The type in which ``load`` gives the rows by default; with None, their own.
    """

    def __init__(
        self, source: RowSource, targets: ndarray | None = None, originals: ndarray | None = None
    ) -> None:
        self.source = source
        self.index = row_numbers(len(source))
        self.all_targets = _no_labels(len(source)) if targets is None else targets
        self.originals = originals
        self.all_groups: ndarray | None = None
        self.in_time_order = False
        self.all_weights: ndarray | None = None
        self.all_partners: ndarray | None = None
        self.preprocessor = Preprocessor(steps=(), n_inputs=source.shape[1])
        self.float_type: torch.dtype | None = None
        self._cache: Masked | None = None

    def __len__(self) -> int:
        return len(self.index)

    @property
    def n_features(self) -> int:
        """The width of a row after preprocessing."""
        return self.preprocessor.n_outputs

    @property
    def targets(self) -> ndarray:
        """Each selected row's class number, or ``UNLABELLED``."""
        return self.all_targets[self.index].astype(np.int64)

    @property
    def weights(self) -> ndarray:
        """Each selected row's weight, which is 1 if no weights were given."""
        if self.all_weights is None:
            return np.ones(len(self))
        return self.all_weights[self.index]

    @property
    def groups(self) -> ndarray:
        """Each selected row's group. If there are no groups, a row and its copies form one."""
        if self.all_groups is not None:
            return self.all_groups[self.index]
        return self.original_numbers()

    @property
    def are_paired(self) -> bool:
        return self.all_partners is not None

    def usual_repeats(self) -> float:
        """The median, over the different rows, of how often a row or a copy of it is selected."""
        _, repeats = np.unique(self.original_numbers(), return_counts=True)
        return float(np.median(repeats))

    def original_numbers(self) -> ndarray:
        """For each selected row, the number of the first row of the source that equals it."""
        if self.originals is None:
            return self.index
        return self.originals[self.index]

    # Selecting rows.

    def __getitem__(self, positions: ndarray | slice) -> Self:
        """The rows at these positions within this selection. Booleans select as in NumPy."""
        return self.at(self.index[positions])

    def at(self, index: ndarray) -> Self:
        """The rows with these numbers in the source, whether or not they are selected here."""
        return self.changed(index=index)

    def labelled(self) -> Self:
        """The rows that have a label."""
        is_labelled = self.all_targets[self.index] >= 0
        if is_labelled.all():
            return self
        return self[is_labelled]

    def distinct(self) -> Self:
        """The rows without repeats: of each set of copies, only the first stays."""
        if self.originals is None:
            return self
        _, first_positions = np.unique(self.original_numbers(), return_index=True)
        return self[np.sort(first_positions)]

    def pairs(self) -> Self:
        """The first row of each pair that is selected whole. Unpaired rows all stay."""
        if self.all_partners is None:
            return self
        return self[np.isin(self.all_partners[self.index], self.index)]

    def partners(self) -> Self:
        """Each row's partner, or the row itself if it has none."""
        if self.all_partners is None:
            return self
        partners = self.all_partners[self.index]
        return self.at(np.where(partners == NO_PARTNER, self.index, partners))

    def thinned(self, rng: np.random.Generator) -> Self:
        """The rows drawn by weight, for work that takes no weights.

        A row of weight w < 1 stays with probability w, and a heavier row always does. A class that
        would lose all of its rows keeps them all.
        """
        if self.all_weights is None:
            return self
        targets = self.targets
        is_drawn = rng.random(len(self)) < self.weights
        is_in_lost_class = ~np.isin(targets, targets[is_drawn])
        return self[is_drawn | is_in_lost_class]

    def by_class(self) -> list[Self]:
        """The rows of class 0, of class 1, and so on. Unlabelled rows are left out."""
        targets = self.all_targets[self.index]
        by_target = np.argsort(targets, kind="stable")
        ends = np.cumsum(np.bincount(targets + 1))
        # The first part holds the unlabelled rows, and the part after the last end is empty.
        positions_by_class = np.split(by_target, ends)[1:-1]
        return [self[positions] for positions in positions_by_class]

    def sample(self, rng: np.random.Generator, most: int = _DEFAULT_SAMPLE_ROWS) -> Self:
        """About ``most`` random rows, or fewer if they are wide, in their present order.

        The classes keep their proportions, but a small class gives at least half of an equal
        share, and at least two rows, as far as it has them.
        """
        most_by_width = max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS // self.source.shape[1])
        n_rows = min(most, most_by_width)
        if len(self) <= n_rows:
            return self

        targets = self.all_targets[self.index]
        n_classes = int(targets.max()) + 1
        if n_classes == 0:
            return self[np.sort(rng.choice(len(self), n_rows, replace=False))]
        min_per_class = max(2, n_rows // (2 * n_classes))
        return self[stratified(targets, n_rows / len(self), rng, min_per_class)]

    def chunks(self, fit_cache: bool = False) -> Iterator[Self]:
        """Consecutive parts of the selection, each small enough to load at once.

        With ``fit_cache`` they stay in the CPU's cache, which suits many quick passes over each.
        """
        if ragged := mostly_padding(self.source):
            return (
                self[run.positions].changed(source=run.source) for run in ragged.runs(self.index)
            )
        width = self.source.shape[1]
        size = chunk_rows(CACHED_COPIES * width if fit_cache else width, least=_MIN_CHUNK_ROWS)
        return (self[start : start + size] for start in range(0, len(self), size))

    def cut_short(self) -> Self:
        """The same rows, without the ends of any sequences that are far longer than the mean."""
        if ragged := mostly_padding(self.source):
            return self.changed(source=ragged.cut_short())
        return self

    # The same rows with other attributes.

    def changed(self, **changes: object) -> Self:
        """A shallow copy in which these attributes have other values."""
        rows = copy.copy(self)
        vars(rows).update(changes)
        return rows

    def relabelled(self, targets: ndarray | None) -> Self:
        """The same rows with a new class number for each row of the source; with None, no label."""
        if targets is None:
            targets = _no_labels(len(self.source))
        return self.changed(all_targets=targets)

    def preprocessed(self, preprocessor: Preprocessor) -> Self:
        """The same rows, to which ``load`` applies ``preprocessor`` in place of the present one."""
        if preprocessor is self.preprocessor:
            return self
        return self.changed(preprocessor=preprocessor, _cache=None)

    def cached(self) -> Self:
        """The same rows, with the whole source preprocessed ahead if it is small enough.

        Every selection that is made from the result shares that cache.
        """
        if len(self.source) * self.n_features > _CACHE_ELEMENTS or mostly_padding(self.source):
            return self
        whole_source = self.at(row_numbers(len(self.source)))
        chunks = whole_source.chunks(fit_cache=True)
        return self.changed(_cache=stack([chunk.load() for chunk in chunks]))

    def on(self, device: torch.device) -> Self:
        """The same rows, with their cache on ``device`` if they have one."""
        if self._cache is None:
            return self
        x, mask = self._cache
        if mask is not None:
            mask = mask.to(device)
        return self.changed(_cache=(x.to(device), mask))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A selection never changes, so no copy of it or of its source is needed."""
        return self

    # Reading values.

    def raw(self) -> Tensor:
        """The rows before preprocessing, with NaN for a missing entry.

        They are float32 if that holds every value of the source's type, and float64 otherwise.
        Complex rows keep their type.
        """
        raw = as_real_or_complex(self.source[self.index])
        if raw.is_complex():
            return raw
        bytes_that_fit_float32 = 4 if raw.is_floating_point() else 2
        if raw.element_size() <= bytes_that_fit_float32:
            return raw.float()
        return raw.double()

    def load(self, like: Tensor | None = None) -> Masked:
        """The preprocessed rows and their mask, of ``like``'s float type and on its device."""
        if self._cache is None:
            x, mask = self.preprocessor(self.raw())
        else:
            x, mask = self._cache
            index = torch.from_numpy(self.index).to(x.device)
            x = x.index_select(0, index)
            if mask is not None:
                mask = mask.index_select(0, index)

        if like is not None:
            x = x.to(like)
            if mask is not None:
                mask = mask.to(like.device)
        elif self.float_type is not None:
            x = x.to(self.float_type)
        return x, mask


def _no_labels(n_rows: int) -> ndarray:
    return np.full(n_rows, UNLABELLED, np.int16)


def stack(parts: Sequence[Masked]) -> Masked:
    """The rows of all ``parts``, one after another, with a mask if any part has one."""
    stacked = torch.cat([x for x, _ in parts])
    if all(mask is None for _, mask in parts):
        return stacked, None
    masks = [torch.ones_like(x, dtype=torch.bool) if mask is None else mask for x, mask in parts]
    return stacked, torch.cat(masks)

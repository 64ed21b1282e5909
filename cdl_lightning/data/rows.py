"""A selection of rows that may be larger than memory, handed out raw or preprocessed."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import as_tensor, chunk_rows
from cdl_lightning.data.labels import UNLABELLED, row_numbers, stratified
from cdl_lightning.data.preprocessing import Preprocessor

# Rows are preprocessed once and kept while they hold no more numbers than this.
_CACHE_ELEMENTS = 2**25
_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 20_000, 2**24

Masked = tuple[Tensor, Tensor | None]


class Rows:
    """The rows ``index`` of ``source``. No method changes a selection: each makes a new one.

    Args:
        source: An array, a memory map, or anything else with a shape that an index array can read.
        targets: The class number of each row of ``source``.
        originals: If some rows are copies: for each row, the number of the first one like it.

    Attributes:
        all_groups: If rows belong together: each one's group. No split divides a group.
        in_time_order: Whether the groups are blocks of consecutive rows, numbered in order.
        all_weights: If rows have weights: each one's, over the typical weight in its class.
    """

    def __init__(
        self, source: Any, targets: ndarray | None = None, originals: ndarray | None = None
    ) -> None:
        self.source, self.index = source, row_numbers(len(source))
        if targets is None:
            targets = np.full(len(source), UNLABELLED, np.int16)
        self.all_targets, self.originals, self.in_time_order = targets, originals, False
        self.all_groups: ndarray | None = None
        self.all_weights: ndarray | None = None
        self.preprocessor = Preprocessor((), source.shape[1])
        self._cache: Masked | None = None

    def __len__(self) -> int:
        return len(self.index)

    @property
    def targets(self) -> ndarray:
        return self.all_targets[self.index].astype(np.int64)

    @property
    def weights(self) -> ndarray:
        return np.ones(len(self)) if self.all_weights is None else self.all_weights[self.index]

    @property
    def groups(self) -> ndarray:
        """Each row's group: that which it was given, or else the row with its copies."""
        groups = self.originals if self.all_groups is None else self.all_groups
        return self.index if groups is None else groups[self.index]

    @property
    def n_features(self) -> int:
        return self.preprocessor.n_outputs

    def __getitem__(self, positions: ndarray | slice) -> Self:
        """By position within this selection."""
        return self.at(self.index[positions])

    def at(self, index: ndarray) -> Self:
        """By number in the source."""
        return self.changed(index=index)

    def labelled(self) -> Self:
        known = self.all_targets[self.index] >= 0
        return self if known.all() else self[known]

    def relabelled(self, targets: ndarray | None) -> Self:
        return self.changed(all_targets=Rows(self.source, targets).all_targets)

    def distinct(self) -> Self:
        """One of each set of copies."""
        if self.originals is None:
            return self
        return self[np.sort(np.unique(self.originals[self.index], return_index=True)[1])]

    def usual_repeats(self) -> float:
        """How often the median row stands here."""
        index = self.index if self.originals is None else self.originals[self.index]
        return float(np.median(np.unique(index, return_counts=True)[1]))

    def thinned(self, rng: np.random.Generator) -> Self:
        """Rows of under the typical weight are kept by chance, for work that takes no weights."""
        if self.all_weights is None:
            return self
        kept = rng.random(len(self)) < self.weights
        return self[kept | ~np.isin(self.targets, self.targets[kept])]

    def by_class(self) -> list[Self]:
        targets = self.all_targets[self.index]
        ends = np.cumsum(np.bincount(targets + 1))
        return [self[own] for own in np.split(np.argsort(targets, kind="stable"), ends)[1:-1]]

    def sample(self, rng: np.random.Generator, most: int = _SAMPLE_ROWS) -> Self:
        """About ``most`` rows (fewer if they are wide), among them some of every class."""
        most = min(most, max(256, _SAMPLE_ELEMENTS // self.source.shape[1]))
        if len(self) <= most:
            return self
        targets = self.all_targets[self.index]
        if targets.max() < 0:
            return self[np.sort(rng.choice(len(self), most, replace=False))]
        least = max(2, most // (2 * (int(targets.max()) + 1)))
        return self[stratified(targets, most / len(self), rng, least)]

    def chunks(self) -> Iterator[Self]:
        step = chunk_rows(self.source.shape[1], least=256)
        return (self[start : start + step] for start in range(0, len(self), step))

    def preprocessed(self, preprocessor: Preprocessor) -> Self:
        same = preprocessor is self.preprocessor
        return self if same else self.changed(preprocessor=preprocessor, _cache=None)

    def cached(self) -> Self:
        """With the whole source preprocessed ahead, if it is small enough."""
        if len(self.source) * self.n_features > _CACHE_ELEMENTS:
            return self
        chunks = self.at(row_numbers(len(self.source))).chunks()
        return self.changed(_cache=stack([chunk.load() for chunk in chunks]))

    def on(self, device: torch.device) -> Self:
        """With the preprocessed rows kept on this device, if they are kept at all."""
        if self._cache is None:
            return self
        x, mask = self._cache
        return self.changed(_cache=(x.to(device), None if mask is None else mask.to(device)))

    def raw(self) -> Tensor:
        """NaN where missing."""
        rows = as_tensor(self.source[self.index])
        small = rows.element_size() <= (4 if rows.is_floating_point() else 2)
        return rows.float() if small else rows.double()

    def load(self, like: Tensor | None = None) -> Masked:
        """The preprocessed rows and their mask, of ``like``'s float type and on its device."""
        if self._cache is None:
            x, mask = self.preprocessor(self.raw())
        else:
            index = torch.from_numpy(self.index).to(self._cache[0].device)
            x, mask = self._cache[0].index_select(0, index), self._cache[1]
            mask = None if mask is None else mask.index_select(0, index)
        if like is None:
            return x, mask
        return x.to(like), None if mask is None else mask.to(like.device)

    def changed(self, **changes: Any) -> Self:
        """A copy with other values of these attributes."""
        rows = copy.copy(self)
        vars(rows).update(changes)
        return rows

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def stack(parts: Sequence[Masked]) -> Masked:
    mask = None
    if any(seen is not None for _, seen in parts):
        mask = torch.cat([torch.ones_like(x).bool() if m is None else m for x, m in parts])
    return torch.cat([x for x, _ in parts]), mask

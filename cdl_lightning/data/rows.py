"""A set of rows that may be larger than memory, handed out preprocessed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.data.labels import stratified
from cdl_lightning.data.preprocessing import Preprocessor

# Rows are preprocessed once and kept while they hold no more numbers than this.
_CACHE_ELEMENTS = 2**25
_CHUNK_ELEMENTS = 2**21
_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 20_000, 2**24

Rows = tuple[Tensor, Tensor | None]


@dataclass(frozen=True, eq=False)
class Examples:
    """The rows ``index`` of ``source``. Methods take positions within that selection."""

    source: Any
    """An array, a memory map, or anything else with a shape that an index array can read."""
    all_targets: ndarray
    index: ndarray
    preprocessor: Preprocessor | None = None
    _cache: Rows | None = None

    def __len__(self) -> int:
        return len(self.index)

    @property
    def targets(self) -> ndarray:
        return self.all_targets[self.index].astype(np.int64)

    @property
    def n_features(self) -> int:
        return self.preprocessor.n_outputs if self.preprocessor else self.source.shape[1]

    def __getitem__(self, positions: ndarray | slice) -> Examples:
        return replace(self, index=self.index[positions])

    def labelled(self) -> Examples:
        known = self.all_targets[self.index] >= 0
        return self if known.all() else self[known]

    def by_class(self) -> list[Examples]:
        targets = self.all_targets[self.index]
        ends = np.cumsum(np.bincount(targets + 1))
        return [self[own] for own in np.split(np.argsort(targets, kind="stable"), ends)[1:-1]]

    def sample(self, rng: np.random.Generator, most: int = _SAMPLE_ROWS) -> Examples:
        """About ``most`` rows (fewer if they are wide), among them some of every class."""
        most = min(most, max(256, _SAMPLE_ELEMENTS // self.source.shape[1]))
        if len(self) <= most:
            return self
        targets = self.all_targets[self.index]
        if targets.max() < 0:
            return self[np.sort(rng.choice(len(self), most, replace=False))]
        least = max(2, most // (2 * (int(targets.max()) + 1)))
        return self[stratified(targets, most / len(self), rng, least)]

    def raw(self) -> Tensor:
        rows = as_tensor(self.source[self.index])
        small = rows.element_size() <= (4 if rows.is_floating_point() else 2)
        return rows.float() if small else rows.double()

    def through(self, preprocessor: Preprocessor) -> Examples:
        """The same selection, preprocessed."""
        ready = replace(self, preprocessor=preprocessor, _cache=None)
        if self.source.shape[0] * preprocessor.n_outputs > _CACHE_ELEMENTS:
            return ready
        everything = replace(ready, index=np.arange(self.source.shape[0]))
        parts = [chunk.load() for chunk in everything.chunks()]
        mask = None
        if any(seen is not None for _, seen in parts):
            mask = torch.cat([torch.ones_like(x).bool() if m is None else m for x, m in parts])
        return replace(ready, _cache=(torch.cat([x for x, _ in parts]), mask))

    def load(self, like: Tensor | None = None) -> Rows:
        """The preprocessed rows and their mask, of ``like``'s float type and on its device."""
        if self._cache is None:
            assert self.preprocessor is not None
            x, mask = self.preprocessor(self.raw())
        else:
            index = torch.from_numpy(self.index)
            x, mask = self._cache[0].index_select(0, index), self._cache[1]
            mask = None if mask is None else mask.index_select(0, index)
        if like is None:
            return x, mask
        return x.to(like), None if mask is None else mask.to(like.device)

    def chunks(self) -> Iterator[Examples]:
        step = max(256, _CHUNK_ELEMENTS // self.source.shape[1])
        return (self[start : start + step] for start in range(0, len(self), step))

"""The index that users hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base import checks, files
from cdl_lightning.base.seeds import numpy_stream, seed_from
from cdl_lightning.base.tensors import as_tensor, is_sparse
from cdl_lightning.reading.arrays import Shards
from cdl_lightning.reading.lazy import SparseRows
from cdl_lightning.search import storage
from cdl_lightning.search.codec import Codec
from cdl_lightning.search.learning import learn_codec
from cdl_lightning.search.scanning import best_rows, ranked
from cdl_lightning.search.storage import Contents, Ids

USUAL_BYTES, MOST_BYTES = 32, 512
_FEWEST_ROWS, _CHECKED_ROWS, _CHUNK_ELEMENTS = 10, 24, 2**23


class SparseIndex:
    """Stores rows as sparse codes of a few bytes, and finds the nearest to a query by cosine.

    The scan is exact over the codes; the query stays dense.

    >>> x = np.random.default_rng(0).standard_normal((500, 24))
    >>> index = SparseIndex(bytes_per_row=16, random_state=0).fit(x).add(x)
    >>> index.search(x[[7, 42]], k=1)[1]
    array([[ 7],
           [42]])

    Args:
        bytes_per_row: All that is stored of a row but its id: from 4 to 512.
        random_state: Makes the fit repeat exactly.
    """

    def __init__(self, bytes_per_row: int = USUAL_BYTES, random_state: Any = None) -> None:
        self.bytes_per_row = checks.whole("bytes_per_row", bytes_per_row, least=4)
        if bytes_per_row > MOST_BYTES:
            raise ValueError(f"bytes_per_row must be at most {MOST_BYTES}, got {bytes_per_row}")
        self.random_state = random_state
        self.columns: tuple[str, ...] | None = None
        """The names of the features, if it was fitted on a table."""
        self._codec: Codec | None = None
        self._parts, self._ids = list[ndarray](), Ids()

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    @property
    def codec(self) -> Codec:
        if self._codec is None:
            raise ValueError("the index has no dictionary yet: call fit with a sample of rows")
        return self._codec

    @property
    def dictionary_bytes(self) -> int:
        """What it takes beside its rows."""
        return self.codec.table.nbytes + self.codec.levels.nbytes

    def fit(self, sample: Any) -> Self:
        """Learn the dictionary, from up to 60,000 of these rows. None of them is stored."""
        if len(self):
            raise ValueError(
                "the index holds rows, which a new dictionary would lose: make another"
            )
        rows, seed = _source(sample), seed_from(self.random_state)
        if len(rows) < _FEWEST_ROWS:
            raise ValueError(f"fit needs at least {_FEWEST_ROWS} rows, got {len(rows)}")
        count, self.columns = min(len(rows), sample_size(rows.shape[1])), _names(sample)
        chosen = np.sort(numpy_stream(seed, "sample").choice(len(rows), count, replace=False))
        self._codec = learn_codec(
            torch.cat([*_unit(rows, chosen, "row")]), self.bytes_per_row, seed
        )
        return self

    def add(self, x: Any, ids: Sequence[Any] | None = None) -> Self:
        """Store these rows after the others. If one is refused, none is stored."""
        rows = self._checked(x, "rows")
        if isinstance(ids, str) or (ids is not None and any(name is None for name in ids)):
            raise ValueError("ids must be a list with an id for each row")
        if ids is not None and len(ids) != len(rows):
            raise ValueError(f"there are {len(rows):,} rows but {len(ids):,} ids")
        if len(self) and (ids is None) != (not self._ids):
            ours, theirs = ("ids", "none") if self._ids else ("no ids", "some")
            raise ValueError(f"the index's rows have {ours}, but the new ones have {theirs}")
        if not len(rows):
            return self
        parts = [*self._parts, np.empty((len(rows), self.bytes_per_row), np.uint8)]
        done = 0
        for chunk in _unit(rows, np.arange(len(rows)), "row"):
            parts[-1][done : (done := done + len(chunk))] = self.codec.encode(chunk)
        while len(parts) > 1 and len(parts[-2]) <= len(parts[-1]):  # Few parts, and few copies.
            parts[-2:] = [np.concatenate(parts[-2:])]
        if ids is not None:
            self._ids.extend(ids)
        self._parts = parts
        return self

    def search(self, queries: Any, k: int = 10, rerank: Any = None) -> tuple[ndarray, ndarray]:
        """Estimated cosines and the numbers of the rows, each (queries, k) and best first.

        Args:
            queries: Rows, or just one.
            k: At most the number of stored rows.
            rerank: The original rows in their order, such as a memory map. Of the best
                ``4 * k + 20`` by their codes, the best by true cosine are returned, with it.
        """
        source, n_rows = self._checked(queries, "queries"), len(self)
        if checks.whole("k", k) > n_rows:
            raise ValueError(
                f"k={k}, but the index holds {n_rows:,} rows" + "; add some" * (not n_rows)
            )
        x = torch.cat([*_unit(source, np.arange(len(source)), "query")])
        if rerank is None:
            scores, rows = best_rows(self.codec, self._parts, x, k)
            return scores.clip(-1, 1), rows
        originals = self._originals(rerank)
        scores, rows = best_rows(self.codec, self._parts, x, min(4 * k + 20, n_rows))
        for query, own, exact in zip(x, rows, scores, strict=True):
            exact[:] = torch.cat([part @ query for part in _unit(originals, own, "row")]).numpy()
        return ranked(scores, rows, k)

    def ids(self, rows: Any) -> ndarray:
        """The ids of these rows, as text, in the same shape; their numbers if none were given."""
        rows = np.asarray(rows)
        if rows.size and not 0 <= rows.min() <= rows.max() < len(self):
            raise ValueError(f"the index has the rows 0 to {len(self) - 1}")
        return self._ids.at(rows) if self._ids else rows

    def save(self, path: files.Location) -> None:
        """Write it atomically, for ``cdl.load``."""
        codes = self._parts or [np.empty((0, self.bytes_per_row), np.uint8)]
        whole = codes[0] if len(codes) == 1 else np.concatenate(codes)
        storage.write(Contents(self.codec, whole, self._ids, self.columns), path)

    @classmethod
    def load(cls, path: files.Location) -> Self:
        codec, codes, ids, columns = storage.read(path)
        index = cls(codec.n_bytes)
        index._codec, index._parts, index._ids, index.columns = codec, [codes], ids, columns
        return index

    def _originals(self, x: Any) -> Any:
        """Each of a few rows must match its own code about as well as any of the others'."""
        originals, n_rows = self._checked(x, "original rows"), len(self)
        if len(originals) != n_rows:
            raise ValueError(f"rerank has {len(originals):,} rows, but the index holds {n_rows:,}")
        some = np.unique(np.linspace(0, n_rows - 1, _CHECKED_ROWS).astype(int))
        firsts = np.cumsum([0, *map(len, self._parts)])
        parts = zip(self._parts, firsts, firsts[1:], strict=False)
        codes = [part[some[(start <= some) & (some < stop)] - start] for part, start, stop in parts]
        rows = torch.cat([*_unit(originals, some, "row")])
        scores, places = best_rows(self.codec, codes, rows, len(some))
        own = scores[places == np.arange(len(some))[:, None]]
        if np.median(scores[:, 0] - own) > 0.1 * np.median(scores[:, 0] - scores[:, -1]) + 1e-4:
            raise ValueError("rerank must have the rows that were added, in the same order")
        return originals

    def _checked(self, x: Any, what: str) -> Any:
        if self.columns and (names := _names(x)) and names != self.columns:
            if absent := set(self.columns) - set(names):
                raise ValueError(f"the {what} have no column {min(absent)!r}, which the index has")
            x = x[list(self.columns)]
        rows, width = _source(x), len(self.codec.mean)
        if rows.shape[1] != width:
            raise ValueError(f"the {what} have {rows.shape[1]} features, but the index has {width}")
        return rows

    def __repr__(self) -> str:
        return f"SparseIndex(bytes_per_row={self.bytes_per_row}) of {len(self):,} rows"


def sample_size(width: int) -> int:
    """The most rows that a dictionary is learned from."""
    return min(60_000, 2**25 // width)


def _names(x: Any) -> tuple[str, ...] | None:
    names = tuple(getattr(x, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _source(x: Any) -> Any:
    """Something with a shape, from which an array of row numbers reads rows."""
    if is_sparse(x) or isinstance(x, SparseRows | Shards):
        return SparseRows(x) if is_sparse(x) else x
    x = x.detach().cpu().float() if torch.is_tensor(x) else x
    x = np.asarray(x)
    x = x.astype(float) if x.dtype.kind == "O" else x
    if x.dtype.kind not in "biuf" or x.ndim not in (1, 2) or not x.shape[-1]:
        raise ValueError(f"expected rows of real numbers, got {x.shape} of {x.dtype}")
    return np.atleast_2d(x)


def _unit(source: Any, numbers: ndarray, what: str) -> Iterator[Tensor]:
    """Chunks of float32 rows of length 1."""
    step = max(1, _CHUNK_ELEMENTS // source.shape[1])
    for start in range(0, max(len(numbers), 1), step):
        x = np.asarray(source[numbers[start : start + step]], float)
        yield as_tensor(directions(x, numbers[start:], what))


def directions(x: ndarray, numbers: Sequence[int] | ndarray, what: str) -> ndarray:
    largest = np.abs(x).max(1, keepdims=True)
    if len(bad := np.flatnonzero(~np.isfinite(largest) | (largest == 0))):
        problem = "is all zeros" if largest[bad[0], 0] == 0 else "has a missing or infinite value"
        raise ValueError(f"{what} {numbers[bad[0]]} {problem}, so it has no cosine: leave it out")
    x = (x / largest).astype(np.float32)
    return x / np.linalg.norm(x, axis=1, keepdims=True)

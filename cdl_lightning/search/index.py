"""The search index, and its file."""

import json
import warnings
from collections.abc import Sequence
from copy import deepcopy
from threading import Lock
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base import checks, files
from cdl_lightning.base.seeds import numpy_stream, seed_from
from cdl_lightning.model import storage
from cdl_lightning.search.codec import Codec, learn_codec, ranked
from cdl_lightning.search.vectors import id_texts, read_vectors, unit_chunks

FORMAT_VERSION, USUAL_BYTES, MOST_BYTES = 1, 32, 512
_CODEC = ("mean", "atoms", "level_bits", "levels")
_ARRAYS = ("codes", "id_text", "id_ends", "held_out_errors")
# The larger tensors of a file stay mapped into memory.
_COPIED_BYTES = 2**24
_FEWEST_ROWS, _CHECKED_ROWS, _FEWEST_REFUSED = 10, 24, 5
# The locks are kept outside the indexes, which can therefore be pickled and copied.
_LOCKS = WeakKeyDictionary[Any, Lock]()


class SparseIndex:
    """Stores rows as sparse codes of a few bytes, and finds the nearest to a query by cosine.

    The scan is exact over the codes; the query stays dense. Threads may share a fitted index.

    >>> x = np.random.default_rng(0).standard_normal((500, 24))
    >>> index = SparseIndex(bytes_per_row=16, random_state=0).fit(x).add(x)
    >>> index.search(x[[7, 42]], k=1)[1]
    array([[ 7],
           [42]])

    Args:
        bytes_per_row: The size of a row's code, from 4 to 512. Its id is stored separately.
        random_state: A seed, which makes the fit reproducible.
    """

    def __init__(self, bytes_per_row: int = USUAL_BYTES, random_state: Any = None) -> None:
        self.bytes_per_row = checks.whole("bytes_per_row", bytes_per_row, least=4)
        if bytes_per_row > MOST_BYTES:
            raise ValueError(f"bytes_per_row must be at most {MOST_BYTES}, got {bytes_per_row}")
        self.random_state = random_state
        self.columns: tuple[str, ...] | None = None
        """The names of the features, if it was fitted on a table."""
        self._codec: Codec | None = None
        self._codes = np.empty((0, self.bytes_per_row), np.uint8)
        self._id_text, self._id_ends = np.empty(0, np.uint8), np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self._codes)

    @property
    def codec(self) -> Codec:
        if self._codec is None:
            raise ValueError("the index has no dictionary yet: call fit with a sample of rows")
        return self._codec

    @property
    def dictionary_bytes(self) -> int:
        """The size of the atoms, the mean and the levels."""
        return self.codec.table.nbytes + self.codec.levels.nbytes

    def fit(self, sample: Any) -> Self:
        """Learn the dictionary, from up to 60,000 of these rows. None of them is stored."""
        if len(self):
            raise ValueError("a new dictionary would lose the stored rows: make another index")
        (rows, columns), seed = read_vectors(sample), seed_from(self.random_state)
        if len(rows) < _FEWEST_ROWS:
            raise ValueError(f"fit needs at least {_FEWEST_ROWS} rows, got {len(rows)}")
        count = min(len(rows), sample_size(rows.shape[1]))
        chosen = np.sort(numpy_stream(seed, "sample").choice(len(rows), count, replace=False))
        x = torch.cat([*unit_chunks(rows, chosen)])
        if columns and len(columns) >= 8 and (shares := x.square().median(0).values).max() > 0.9:
            raise ValueError(
                f"the column {columns[shares.argmax()]!r} is nearly all of each row's length, so "
                "all rows would be alike; rescale it, or leave it out (--ignore)"
            )
        self._codec, self._held_out_errors = learn_codec(x, self.bytes_per_row, seed)
        self.columns = columns
        if (error := np.median(self._held_out_errors)) > 0.5:
            advice = "fit on more rows, use more bytes a row, or rerank"
            warnings.warn(f"The codes lose {error:.0%} of a typical row: {advice}", stacklevel=2)
        return self

    def add(self, x: Any, ids: Sequence[Any] | None = None, force: bool = False) -> Self:
        """Store these rows after the others. If one is refused, none is stored.

        Args:
            x: An array, a tensor, a sparse matrix, a frame or a column of vectors.
            ids: One for each row. They are stored as text.
            force: Store the rows with a warning even if the dictionary codes many of them badly.
        """
        rows, codec = self._checked(x, "rows"), self.codec
        names = [] if ids is None else [name.encode() for name in id_texts(ids)]
        if ids is not None and len(names) != len(rows):
            raise ValueError(f"there are {len(rows):,} rows but {len(names):,} ids")
        if not len(rows):
            return self
        chunks = [codec.encode(chunk) for chunk in unit_chunks(rows)]
        self._check_coding(np.concatenate([*map(codec.errors, chunks)]), force)
        with _LOCKS.setdefault(self, Lock()):
            if len(self) and bool(names) != bool(len(self._id_ends)):
                ours, theirs = ("no ids", "some") if names else ("ids", "none")
                raise ValueError(f"the index's rows have {ours}, but the new ones have {theirs}")
            ends = len(self._id_text) + np.cumsum([*map(len, names)], dtype=np.int64)
            self._append(np.concatenate(chunks), b"".join(names), ends)
        return self

    def _append(self, codes: ndarray, text: bytes, ends: ndarray) -> None:
        """The codes change last, so a search in another thread finds an id for each row."""
        id_text = _extended(self._id_text, np.frombuffer(text, np.uint8))
        id_ends, codes = _extended(self._id_ends, ends), _extended(self._codes, codes)
        self._id_text, self._id_ends, self._codes = id_text, id_ends, codes

    def _check_coding(self, errors: ndarray, force: bool) -> None:
        """A row is coded badly at 4 times the noise-to-signal ratio of the held-out 90% point."""
        usual = self._held_out_errors if len(self._held_out_errors) else errors
        high = max(np.quantile(usual, 0.9), 0.01)
        limit = 4 * high / (1 + 3 * high)
        bad, expected = errors[errors > limit], 2 * np.mean(usual > limit) + 1 / len(usual)
        if len(bad) <= expected * len(errors):
            return
        note = (
            f"{len(bad):,} of {len(errors):,} rows are unlike those that the index was fitted on. "
            f"Their codes lose {np.median(bad):.0%} of them, where {np.median(usual):.0%} is "
            "usual, so searches miss them. Make a new index from the old and new rows together"
        )
        if not force and len(bad) >= max(_FEWEST_REFUSED, (expected + 0.05) * len(errors)):
            raise ValueError(f"{note}. None was added; in Python, force=True adds them as they are")
        warnings.warn(note, stacklevel=3)

    def search(self, queries: Any, k: int = 10, rerank: Any = None) -> tuple[ndarray, ndarray]:
        """Estimated cosines and the numbers of the rows, each (queries, k) and best first.

        Args:
            queries: Rows in any form that ``add`` takes, or one vector.
            k: At most the number of stored rows.
            rerank: The original rows in their order, such as a memory map. The best
                ``4 * k + 20`` candidates are then scored and ranked by their true cosines.
        """
        source, codes = self._checked(queries, "queries"), self._codes
        if checks.whole("k", k) > (n_rows := len(codes)):
            raise ValueError(f"k={k}, but the index holds {n_rows:,} rows; add rows, or lower k")
        x = torch.cat([*unit_chunks(source, what="query")])
        if rerank is None:
            scores, rows = self.codec.best_rows(codes, x, k)
            return scores.clip(-1, 1), rows
        originals = self._originals(rerank, codes)
        scores, rows = self.codec.best_rows(codes, x, min(4 * k + 20, n_rows))
        for query, own, exact in zip(x, rows, scores, strict=True):
            exact[:] = torch.cat([part @ query for part in unit_chunks(originals, own)]).numpy()
        return ranked(scores, rows, k)

    def ids(self, rows: Any) -> ndarray:
        """The ids of these rows, as text, in the same shape; their numbers if none were given."""
        rows = np.asarray(rows)
        if rows.size and not 0 <= rows.min() <= rows.max() < len(self):
            raise ValueError(f"the index has the rows 0 to {len(self) - 1}")
        if not len(ends := self._id_ends):
            return rows
        texts = (self._id_text[ends[i - 1] if i else 0 : ends[i]] for i in rows.ravel().tolist())
        return np.array([text.tobytes().decode() for text in texts], object).reshape(rows.shape)

    def save(self, path: files.Location) -> None:
        """Write it atomically, for ``cdl.load``."""
        with _LOCKS.setdefault(self, Lock()):
            self._require_consistent()
            # This copies arrays that map a file, which Windows could not replace.
            self._append(self._codes[:0], b"", self._id_ends[:0])
            tensors = {name: getattr(self.codec, name) for name in _CODEC}
            tensors |= {name: torch.from_numpy(getattr(self, f"_{name}")) for name in _ARRAYS}
            header: dict[str, Any] = {"format_version": FORMAT_VERSION, "columns": self.columns}
            header["checksum"] = storage.checksum(header, tensors)
            storage.write_tensors(path, storage.INDEX_KEY, json.dumps(header), tensors)

    @classmethod
    def load(cls, path: files.Location) -> Self:
        if not files.is_file(path):
            raise FileNotFoundError(f"{path}: no such index; check the path")
        if not storage.is_index(path):
            raise ValueError(f"{path} is cut off, or is not an index; make one with cdl index")
        try:
            return cls._assemble(*storage.read_tensors(path, storage.INDEX_KEY))
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} cannot be opened ({error}); make or copy it again") from error

    @classmethod
    def _assemble(cls, text: str, tensors: storage.Tensors) -> Self:
        header = json.loads(text)
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError("its format is newer than this release: upgrade cdl_lightning")
        if header.pop("checksum") != storage.checksum(header, tensors):
            raise ValueError("its checksum does not match")
        kept = {n: t.clone() if t.nbytes < _COPIED_BYTES else t for n, t in tensors.items()}
        index = cls(kept["codes"].shape[1])
        index.columns = header["columns"] and tuple(header["columns"])
        index._codec = Codec(index.bytes_per_row, *(kept[name].clone() for name in _CODEC))
        vars(index).update({f"_{name}": kept[name].numpy() for name in _ARRAYS if name in kept})
        index._require_consistent()
        if "held_out_errors" not in kept:  # Stored rows then stand in for the held-out ones.
            index._held_out_errors = index.codec.errors(index._codes[:: len(index) // 600 + 1])
        return index

    def _require_consistent(self) -> None:
        """Saving and loading both check this, so every file that is written can be opened."""
        if (self._codes.dtype, self._codes.shape[1:]) != (np.uint8, (self.codec.n_bytes,)):
            raise ValueError("the index's codes do not match its dictionary")
        if len(self._id_ends) not in (0, len(self)):
            raise ValueError(f"the index has {len(self):,} rows but {len(self._id_ends):,} ids")

    def _originals(self, x: Any, codes: ndarray) -> Any:
        """Check the order on a few rows: each must score about highest with its own code."""
        originals, n_rows = self._checked(x, "original rows"), len(codes)
        if len(originals) != n_rows:
            raise ValueError(f"rerank has {len(originals):,} rows, but the index holds {n_rows:,}")
        some = np.unique(np.linspace(0, n_rows - 1, _CHECKED_ROWS).astype(int))
        rows = torch.cat([*unit_chunks(originals, some)]).numpy()
        scores = rows @ self.codec.unpack(codes[some]).T
        if np.median(scores.max(1) - scores.diagonal()) > 0.1 * np.median(np.ptp(scores, 1)) + 1e-4:
            raise ValueError("rerank must have the rows that were added, in the same order")
        return originals

    def _checked(self, x: Any, what: str) -> Any:
        width = len(self.codec.mean)
        rows, _ = read_vectors(x, self.columns, width)
        if rows.shape[1] != width:
            raise ValueError(f"the {what} have {rows.shape[1]} features, but the index has {width}")
        return rows

    def __copy__(self) -> Self:
        return deepcopy(self)  # Two indexes must not append to the same buffers.

    def __repr__(self) -> str:
        return f"SparseIndex(bytes_per_row={self.bytes_per_row}) of {len(self):,} rows"


def _extended(old: ndarray, new: ndarray) -> ndarray:
    """``old`` and then ``new``, in a buffer that has room to grow. ``old`` stays valid."""
    room, n = old.base, len(old) + len(new)
    if not isinstance(room, ndarray) or room.ndim != old.ndim or len(room) <= n:
        room = np.empty((n + n // 2 + 1, *old.shape[1:]), old.dtype)
        room[: len(old)] = old
    room[len(old) : n] = new
    return room[:n]


def sample_size(width: int) -> int:
    """The most rows that a dictionary is learned from."""
    return min(60_000, 2**25 // width)

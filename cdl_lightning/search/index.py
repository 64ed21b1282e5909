"""The search index: fitting it, adding rows and searching them."""

import warnings
from collections.abc import Iterable
from copy import deepcopy
from threading import Lock
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor

from cdl_lightning.base import checks, files
from cdl_lightning.base.seeds import numpy_stream, seed_from
from cdl_lightning.model.tensor_file import INDEX
from cdl_lightning.search.codec import Codec
from cdl_lightning.search.index_file import IndexContents, read_index, write_index
from cdl_lightning.search.learning import learn_codec
from cdl_lightning.search.scan import best_matches
from cdl_lightning.search.vectors import ColumnNames, RowSource, id_texts, read_vectors, unit_chunks

DEFAULT_BYTES = 32
_FEWEST_BYTES = 4
_MOST_BYTES = 512

# The limits of the sample that a dictionary is learned from.
_FEWEST_SAMPLE_ROWS = 10
_MOST_SAMPLE_ROWS = 60_000
_MOST_SAMPLE_VALUES = 2**25
# In a table of at least 8 columns, none may have over 90% of a typical row's squared length.
_FEWEST_CHECKED_COLUMNS = 8
_MOST_COLUMN_SHARE = 0.9
# A fit warns if the median coding error is above this.
_LARGE_ERROR = 0.5

# A row with the coding error e is coded badly if e / (1 - e) is over this many times that of the
# held-out rows' 90th percentile, which counts as at least _LEAST_REFERENCE_ERROR.
_BAD_ERROR_FACTOR = 4
_LEAST_REFERENCE_ERROR = 0.01
# Rows are refused if at least 5 are coded badly, and 5% of them more than is tolerated.
_FEWEST_REFUSED_ROWS = 5
_REFUSED_EXCESS_SHARE = 0.05

# Reranking scores 4 k + 20 candidates again.
_CANDIDATES_PER_MATCH = 4
_EXTRA_CANDIDATES = 20
# The order of the original rows is checked on this many of them.
_ORDER_CHECK_ROWS = 24

# The locks are kept outside the indexes, which can therefore be pickled and copied.
_LOCKS: WeakKeyDictionary["SparseIndex", Lock] = WeakKeyDictionary()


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

    def __init__(
        self,
        bytes_per_row: int = DEFAULT_BYTES,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.bytes_per_row = checks.whole("bytes_per_row", bytes_per_row, least=_FEWEST_BYTES)
        if bytes_per_row > _MOST_BYTES:
            raise ValueError(f"bytes_per_row must be at most {_MOST_BYTES}, got {bytes_per_row}")
        self.random_state = random_state
        self.columns: ColumnNames | None = None
        """The names of the features, if it was fitted on a table."""

        # ``IndexContents`` describes these.
        self._codec: Codec | None = None
        self._held_out_errors = np.empty(0, np.float32)
        self._codes = np.empty((0, self.bytes_per_row), np.uint8)
        self._id_text = np.empty(0, np.uint8)
        self._id_ends = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self._codes)

    def __repr__(self) -> str:
        return f"SparseIndex(bytes_per_row={self.bytes_per_row}) of {len(self):,} rows"

    def __copy__(self) -> Self:
        return deepcopy(self)  # Two indexes must not append to the same buffers.

    @property
    def codec(self) -> Codec:
        """The dictionary and the layout of a code, which ``fit`` learns."""
        if self._codec is None:
            raise ValueError("the index has no dictionary yet: call fit with a sample of rows")
        return self._codec

    @property
    def dictionary_bytes(self) -> int:
        """The size of the atoms, the mean and the levels."""
        return self.codec.atoms_and_mean.nbytes + self.codec.levels.nbytes

    @property
    def _lock(self) -> Lock:
        """The lock under which the stored rows are changed or saved."""
        return _LOCKS.setdefault(self, Lock())

    def fit(self, sample: object) -> Self:
        """Learn the dictionary, from up to 60,000 of these rows. None of them is stored.

        Args:
            sample: Rows like those that will be stored, in any form that ``add`` takes.
        """
        if len(self):
            raise ValueError("a new dictionary would lose the stored rows: make another index")
        rows, columns = read_vectors(sample)
        seed = seed_from(self.random_state)
        x = _draw_unit_sample(rows, seed)
        if columns:
            _refuse_dominant_column(x, columns)

        self._codec, self._held_out_errors = learn_codec(x, self.bytes_per_row, seed)
        self.columns = columns

        typical_error = np.median(self._held_out_errors)
        if typical_error > _LARGE_ERROR:
            warnings.warn(
                f"The codes lose {typical_error:.0%} of a typical row: fit on more rows, use more "
                "bytes a row, or rerank",
                stacklevel=2,
            )
        return self

    def add(self, x: object, ids: Iterable[object] | None = None, force: bool = False) -> Self:
        """Store these rows after the others. If one is refused, none is stored.

        Args:
            x: An array, a tensor, a sparse matrix, a frame or a column of vectors.
            ids: One for each row. They are stored as text.
            force: Store the rows with a warning even if the dictionary codes many of them badly.
        """
        rows = self._read_rows(x, noun="rows")
        encoded_ids = []
        if ids is not None:
            encoded_ids = [text.encode() for text in id_texts(ids)]
            if len(encoded_ids) != len(rows):
                raise ValueError(f"there are {len(rows):,} rows but {len(encoded_ids):,} ids")
        if len(rows) == 0:
            return self

        code_chunks = [self.codec.encode(chunk) for chunk in unit_chunks(rows)]
        errors = np.concatenate([self.codec.coding_errors(codes) for codes in code_chunks])
        _check_coding_errors(errors, self._held_out_errors, force)

        with self._lock:
            self._require_ids_for_all_or_none(new_rows_have_ids=ids is not None)
            self._append(np.concatenate(code_chunks), encoded_ids)
        return self

    def _require_ids_for_all_or_none(self, new_rows_have_ids: bool) -> None:
        if len(self) == 0:
            return
        stored_rows_have_ids = len(self._id_ends) > 0
        if new_rows_have_ids and not stored_rows_have_ids:
            raise ValueError("the index's rows have no ids, but the new ones have some")
        if stored_rows_have_ids and not new_rows_have_ids:
            raise ValueError("the index's rows have ids, but the new ones have none")

    def _append(self, codes: ndarray, encoded_ids: list[bytes]) -> None:
        """Store codes and their ids in UTF-8. The caller holds the lock."""
        id_lengths = [len(encoded) for encoded in encoded_ids]
        id_ends = len(self._id_text) + np.cumsum(id_lengths, dtype=np.int64)
        id_text = np.frombuffer(b"".join(encoded_ids), np.uint8)

        # All three arrays grow before any is replaced, so running out of memory changes nothing.
        all_id_text = _extended(self._id_text, id_text)
        all_id_ends = _extended(self._id_ends, id_ends)
        all_codes = _extended(self._codes, codes)

        # The codes change last, so a search in another thread finds an id for each row.
        self._id_text = all_id_text
        self._id_ends = all_id_ends
        self._codes = all_codes

    def search(
        self, queries: object, k: int = 10, rerank: object = None
    ) -> tuple[ndarray, ndarray]:
        """Estimated cosines and the numbers of the rows, each (queries, k) and best first.

        Args:
            queries: Rows in any form that ``add`` takes, or one vector.
            k: At most the number of stored rows.
            rerank: The original rows in their order, such as a memory map. The best
                ``4 * k + 20`` candidates are then scored and ranked by their true cosines.
        """
        query_rows = self._read_rows(queries, noun="queries")
        codes = self._codes  # It is read once, because another thread may add rows meanwhile.
        n_rows = len(codes)
        if checks.whole("k", k) > n_rows:
            raise ValueError(f"k={k}, but the index holds {n_rows:,} rows; add rows, or lower k")
        unit_queries = torch.cat(list(unit_chunks(query_rows, noun="query")))
        if rerank is None:
            matches = best_matches(self.codec, codes, unit_queries, k)
            return matches.scores.clip(-1, 1), matches.rows

        originals = self._read_rows(rerank, noun="original rows")
        _check_originals(originals, codes, self.codec)
        n_candidates = min(_CANDIDATES_PER_MATCH * k + _EXTRA_CANDIDATES, n_rows)
        candidates = best_matches(self.codec, codes, unit_queries, n_candidates)
        for i, query in enumerate(unit_queries):
            cosines = [chunk @ query for chunk in unit_chunks(originals, candidates.rows[i])]
            candidates.scores[i] = torch.cat(cosines).numpy()
        matches = candidates.best(k)
        return matches.scores, matches.rows

    def ids(self, rows: ArrayLike) -> ndarray:
        """The ids of these rows, as text, in the same shape; their numbers if none were given.

        Args:
            rows: The numbers of stored rows, such as ``search`` returns.
        """
        row_numbers = np.asarray(rows)
        if row_numbers.size and not 0 <= row_numbers.min() <= row_numbers.max() < len(self):
            raise ValueError(f"the index has the rows 0 to {len(self) - 1}")
        id_ends = self._id_ends
        if len(id_ends) == 0:
            return row_numbers

        texts = []
        for row in row_numbers.ravel().tolist():
            start = id_ends[row - 1] if row else 0
            texts.append(self._id_text[start : id_ends[row]].tobytes().decode())
        return np.array(texts, object).reshape(row_numbers.shape)

    def save(self, path: files.Location) -> None:
        """Write the index atomically, for ``cdl.load``.

        Args:
            path: The file to write or replace.
        """
        with self._lock:
            # Appending nothing copies any array that maps a file, which Windows could not replace.
            self._append(self._codes[:0], [])
            contents = IndexContents(
                codec=self.codec,
                columns=self.columns,
                codes=self._codes,
                id_text=self._id_text,
                id_ends=self._id_ends,
                held_out_errors=self._held_out_errors,
            )
            write_index(path, contents)

    @classmethod
    def load(cls, path: files.Location) -> Self:
        """Open an index. The codes and ids of a large one stay mapped into memory.

        Args:
            path: A file that ``save`` or ``cdl index`` wrote.
        """
        if not files.is_file(path):
            raise FileNotFoundError(f"{path}: no such index; check the path")
        if not INDEX.is_format_of(path):
            raise ValueError(f"{path} is cut off, or is not an index; make one with cdl index")
        try:
            contents = read_index(path)
            index = cls(contents.codec.n_bytes)
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} cannot be opened ({error}); make or copy it again") from error

        index.columns = contents.columns
        index._codec = contents.codec
        index._held_out_errors = contents.held_out_errors
        index._codes = contents.codes
        index._id_text = contents.id_text
        index._id_ends = contents.id_ends
        return index

    def _read_rows(self, x: object, noun: str) -> RowSource:
        """The vectors in ``x``, which must have the index's width. Messages call them ``noun``."""
        n_features = self.codec.n_features
        rows = read_vectors(x, self.columns, n_features).rows
        if rows.shape[1] != n_features:
            raise ValueError(
                f"the {noun} have {rows.shape[1]} features, but the index has {n_features}"
            )
        return rows


def sample_size(n_features: int) -> int:
    """The most rows of this width that a dictionary is learned from."""
    return min(_MOST_SAMPLE_ROWS, _MOST_SAMPLE_VALUES // n_features)


def _draw_unit_sample(rows: RowSource, seed: int) -> Tensor:
    """Up to ``sample_size`` random rows, in their own order and scaled to length 1."""
    if len(rows) < _FEWEST_SAMPLE_ROWS:
        raise ValueError(f"fit needs at least {_FEWEST_SAMPLE_ROWS} rows, got {len(rows)}")
    n_drawn = min(len(rows), sample_size(rows.shape[1]))
    row_numbers = numpy_stream(seed, "sample").choice(len(rows), n_drawn, replace=False)
    return torch.cat(list(unit_chunks(rows, np.sort(row_numbers))))


def _refuse_dominant_column(unit_rows: Tensor, columns: ColumnNames) -> None:
    """Refuse a table in which one column, such as a year, is nearly all of each row's length."""
    if len(columns) < _FEWEST_CHECKED_COLUMNS:
        return
    typical_shares = unit_rows.square().median(0).values
    if typical_shares.max() > _MOST_COLUMN_SHARE:
        raise ValueError(
            f"the column {columns[typical_shares.argmax()]!r} is nearly all of each row's length, "
            "so all rows would be alike; rescale it, or leave it out (--ignore)"
        )


def _check_coding_errors(errors: ndarray, held_out_errors: ndarray, force: bool) -> None:
    """Warn if more new rows are coded badly than is usual; refuse many more, unless forced."""
    usual_errors = held_out_errors if len(held_out_errors) else errors
    # With h the reference and f the factor, the limit e solves e / (1 - e) = f h / (1 - h).
    reference = max(np.quantile(usual_errors, 0.9), _LEAST_REFERENCE_ERROR)
    limit = _BAD_ERROR_FACTOR * reference / (1 + (_BAD_ERROR_FACTOR - 1) * reference)
    bad_errors = errors[errors > limit]

    # Twice the usual share is tolerated, and the share of one held-out row on top of that.
    tolerated_share = 2 * np.mean(usual_errors > limit) + 1 / len(usual_errors)
    if len(bad_errors) <= tolerated_share * len(errors):
        return

    message = (
        f"{len(bad_errors):,} of {len(errors):,} rows are unlike those that the index was fitted "
        f"on. Their codes lose {np.median(bad_errors):.0%} of them, where "
        f"{np.median(usual_errors):.0%} is usual, so searches miss them. Make a new index from the "
        "old and new rows together"
    )
    refused_share = tolerated_share + _REFUSED_EXCESS_SHARE
    if not force and len(bad_errors) >= max(_FEWEST_REFUSED_ROWS, refused_share * len(errors)):
        raise ValueError(f"{message}. None was added; in Python, force=True adds them as they are")
    warnings.warn(message, stacklevel=3)


def _check_originals(originals: RowSource, codes: ndarray, codec: Codec) -> None:
    """Refuse rows for reranking that are not those of the codes, in the same order.

    A few rows are scored against one another's codes. Typically a row's own code must fall short
    of its best score by no more than a tenth of the range of its scores.
    """
    if len(originals) != len(codes):
        raise ValueError(f"rerank has {len(originals):,} rows, but the index holds {len(codes):,}")
    row_numbers = np.unique(np.linspace(0, len(codes) - 1, _ORDER_CHECK_ROWS).astype(int))
    rows = torch.cat(list(unit_chunks(originals, row_numbers))).numpy()
    scores = rows @ codec.unpack(codes[row_numbers]).T

    typical_shortfall = np.median(scores.max(1) - scores.diagonal())
    typical_range = np.median(np.ptp(scores, 1))
    if typical_shortfall > 0.1 * typical_range + 1e-4:
        raise ValueError("rerank must have the rows that were added, in the same order")


def _extended(old: ndarray, new: ndarray) -> ndarray:
    """``old`` and then ``new``, as a view of a buffer with room to grow. ``old`` stays valid.

    If ``old`` is such a view already and its buffer has room, only ``new`` is copied.
    """
    length = len(old) + len(new)
    if isinstance(old.base, ndarray) and old.base.ndim == old.ndim and len(old.base) > length:
        buffer = old.base
    else:
        capacity = length + length // 2 + 1
        buffer = np.empty((capacity, *old.shape[1:]), old.dtype)
        buffer[: len(old)] = old
    buffer[len(old) : length] = new
    return buffer[:length]

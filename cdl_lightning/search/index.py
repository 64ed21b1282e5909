"""The search index: fitting it, adding rows and searching them."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from threading import Lock
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cdl_lightning.base import checks, files
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.seeds import numpy_stream, seed_from
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.model.model import Model
from cdl_lightning.model.tensor_file import INDEX, Json
from cdl_lightning.search.codec import Codec
from cdl_lightning.search.guards import (
    check_coding_errors,
    check_originals,
    refuse_dominant_column,
    searchable_model,
    warn_of_large_errors,
)
from cdl_lightning.search.index_file import IndexContents, read_index, write_index
from cdl_lightning.search.learning import (
    FEWEST_TUNING_ROWS,
    MOST_HELD_OUT_ROWS,
    codec_without_rows,
    learn_codec,
    tune_codec,
)
from cdl_lightning.search.scan import best_matches
from cdl_lightning.search.stored_rows import StoredRows
from cdl_lightning.search.vectors import (
    ColumnNames,
    RowSource,
    id_texts,
    read_partners,
    read_vectors,
    unit_chunks,
)

DEFAULT_BYTES = 32
_FEWEST_BYTES = 4
_MOST_BYTES = 512

# The limits of the sample that a dictionary is learned from.
_FEWEST_SAMPLE_ROWS = 10
_MOST_SAMPLE_ROWS = 60_000
_MOST_SAMPLE_VALUES = 2**25
# The atoms of pairs are learned again if over this share of the first rows have an error above this
# quantile of the held-out rows'. By chance a tenth would.
_MOST_WORSE_SHARE = 0.2
_USUAL_ERROR_QUANTILE = 0.9

# Reranking scores 4 k + 20 candidates again.
_CANDIDATES_PER_MATCH = 4
_EXTRA_CANDIDATES = 20

# The locks are kept outside the indexes, which can therefore be pickled and copied.
_LOCKS: WeakKeyDictionary["SparseIndex", Lock] = WeakKeyDictionary()


class SparseIndex:
    """Stores rows as sparse codes of a few bytes, and finds the nearest to a query by cosine.

    The scan is exact over the codes; the query stays dense. Threads may share a fitted index.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> x = np.random.default_rng(0).standard_normal((500, 24))
    >>> index = cdl.SparseIndex(bytes_per_row=16, random_state=0).fit(x).add(x)
    >>> cosines, rows = index.search(x[[7, 42]], k=1)
    >>> rows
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
        self.summary_: Json = {}
        """What a fit on pairs chose, and in "held_out" how often partners are found."""

        self._has_begun_to_add = False
        """From then on no thread may change the codec, though no row may be stored yet."""
        # ``IndexContents`` describes these.
        self._codec: Codec | None = None
        self._preprocessor = Preprocessor((), n_inputs=0)
        self._held_out_errors = np.empty(0, np.float32)
        self._stored = StoredRows.empty(self.bytes_per_row)

    def __len__(self) -> int:
        return len(self._stored.codes)

    def __repr__(self) -> str:
        return f"SparseIndex(bytes_per_row={self.bytes_per_row}) of {len(self):,} rows"

    def __copy__(self) -> Self:
        return deepcopy(self)  # Two indexes must not append to the same buffers.

    @property
    def codec(self) -> Codec:
        """The dictionary and the layout of a code, which ``fit`` learns.

        :meta private:
        """
        if self._codec is None:
            raise ValueError("the index has no dictionary yet: call fit with a sample of rows")
        return self._codec

    @property
    def n_features(self) -> int:
        """The width of the rows and of the queries."""
        return self._preprocessor.n_inputs if self._preprocessor.steps else self.codec.n_features

    @property
    def dictionary_bytes(self) -> int:
        """The size of the atoms, the mean and the levels."""
        return self.codec.atoms_and_mean.nbytes + self.codec.levels.nbytes

    @property
    def _lock(self) -> Lock:
        """The lock under which the stored rows are changed or saved."""
        return _LOCKS.setdefault(self, Lock())

    @property
    def _is_from_pairs(self) -> bool:
        return bool(self.summary_)

    @property
    def _is_from_model(self) -> bool:
        """The cosine's exponent is 0 in an index from a model or from pairs, and in no other."""
        if self._codec is None or self._is_from_pairs:
            return False
        return self._codec.cosine_exponent == 0

    def fit(self, sample: object, paired: object = None) -> Self:
        """Learn the dictionary, from up to 60,000 of these rows. None of them is stored.

        Args:
            sample: Rows like those that will be stored, in any form that ``add`` takes.
            paired: Row i is a row that should be found with row i of ``sample``. The index then
                learns a linear map of all rows, and searches by the cosine after that map.
        """
        if len(self):
            raise ValueError("a new dictionary would lose the stored rows: make another index")
        if self._is_from_model:
            raise ValueError(
                "this index has a model's dictionary, which fit would replace: use add"
            )
        vectors = read_vectors(sample)
        rows = vectors.rows
        seed = seed_from(self.random_state)
        n_samples = sample_size(rows.shape[1], are_pairs=paired is not None)
        row_numbers = _draw_sample(len(rows), n_samples, seed)
        x = torch.cat(list(unit_chunks(rows, row_numbers)))
        if vectors.columns:
            refuse_dominant_column(x, vectors.columns)

        if paired is None:
            learned = learn_codec(x, self.bytes_per_row, seed)
            self._preprocessor = Preprocessor((), x.shape[1])
            self.summary_ = {}
        else:
            from cdl_lightning.search.pairs import learn_from_pairs

            partner_rows = read_partners(paired, vectors)
            partners = torch.cat(list(unit_chunks(partner_rows, row_numbers, "paired row")))
            self._preprocessor, learned, self.summary_ = learn_from_pairs(
                x, partners, self.bytes_per_row, seed
            )
            checks.warn(self.summary_["notes"])
        self._codec, self._held_out_errors = learned
        self._has_begun_to_add = False
        self.columns = vectors.columns
        warn_of_large_errors(self._held_out_errors)
        return self

    @classmethod
    def from_model(cls, model: Model, bytes_per_row: int = DEFAULT_BYTES) -> Self:
        """An empty index over a model's atoms, which searches by the cosine of preprocessed rows.

        The first ``add`` fits the codes' levels to its rows, if it has at least 100.

        Args:
            model: A model with a dictionary, whose rows are numbers, or an estimator that has one.
            bytes_per_row: The size of a row's code, from 4 to 512.
        """
        model = searchable_model(getattr(model, "model_", model))
        refuse_complex("SparseIndex", model.atoms)
        index = cls(bytes_per_row)
        index._codec = codec_without_rows(index.bytes_per_row, model.atoms.float())
        index._preprocessor = model.preprocessor
        table = model.schema.table or ()
        index.columns = tuple(column.name for column in table if column.kind == "number") or None
        return index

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

        self._adapt_to_first_rows(rows)
        encoded = [self.codec.encode(chunk) for chunk in self._unit_chunks(rows)]
        errors = np.concatenate([chunk.errors for chunk in encoded])
        # With an exponent of 0 a badly coded row scores no lower than others, and so can be found.
        may_store_all = force or self.codec.cosine_exponent == 0
        check_coding_errors(errors, self._held_out_errors, may_store_all)

        with self._lock:
            self._require_ids_for_all_or_none(new_rows_have_ids=ids is not None)
            codes = np.concatenate([chunk.codes for chunk in encoded])
            self._stored = self._stored.extended(codes, encoded_ids)
        return self

    def _adapt_to_first_rows(self, rows: RowSource) -> None:
        """While an index of pairs or from a model is empty, its codec can still follow the rows."""
        with self._lock:
            if self._has_begun_to_add or len(self):
                return
            if not len(self._held_out_errors):
                self._tune_levels(rows)
            elif self._is_from_pairs and self._needs_new_atoms(rows):
                self._learn_new_atoms(rows)
            self._has_begun_to_add = True

    def _tune_levels(self, rows: RowSource) -> None:
        if len(rows) < FEWEST_TUNING_ROWS:
            return
        x = self._unit_sample(rows, MOST_HELD_OUT_ROWS)
        # The model may have learned these rows, so their errors are no measure for others.
        self._codec, errors = tune_codec(
            self.bytes_per_row, self.codec.mean, self.codec.atoms, x, train=x[:0]
        )
        warn_of_large_errors(errors)

    def _needs_new_atoms(self, rows: RowSource) -> bool:
        """Whether the rows are at least as many as the pairs, and many are coded worse."""
        n_pairs = self.summary_["chosen"]["training_rows"] // 2
        if len(rows) < max(n_pairs, FEWEST_TUNING_ROWS):
            return False
        x = self._unit_sample(rows, MOST_HELD_OUT_ROWS)
        errors = self.codec.encode(x).errors
        is_worse = errors > np.quantile(self._held_out_errors, _USUAL_ERROR_QUANTILE)
        return bool(is_worse.mean() > _MOST_WORSE_SHARE)

    def _learn_new_atoms(self, rows: RowSource) -> None:
        """Learn the codec again from these rows. The linear map that the pairs gave stays."""
        x = self._unit_sample(rows, sample_size(self.codec.n_features))
        learned = learn_codec(x, self.bytes_per_row, seed=0, cosine_exponent=0.0)
        self._codec, self._held_out_errors = learned

    def _unit_sample(self, rows: RowSource, most: int) -> Tensor:
        return torch.cat(list(self._unit_chunks(rows, _draw_sample(len(rows), most, seed=0))))

    def _require_ids_for_all_or_none(self, new_rows_have_ids: bool) -> None:
        if len(self) == 0:
            return
        if new_rows_have_ids and not self._stored.has_ids:
            raise ValueError("the index's rows have no ids, but the new ones have some")
        if self._stored.has_ids and not new_rows_have_ids:
            raise ValueError("the index's rows have ids, but the new ones have none")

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
        codes = self._stored.codes  # It is read once, as another thread may add rows meanwhile.
        n_rows = len(codes)
        if checks.whole("k", k) > n_rows:
            raise ValueError(f"k={k}, but the index holds {n_rows:,} rows; add rows, or lower k")
        unit_queries = torch.cat(list(self._unit_chunks(query_rows, noun="query")))
        if rerank is None:
            matches = best_matches(self.codec, codes, unit_queries, k)
            return matches.scores.clip(-1, 1), matches.rows

        originals = self._read_rows(rerank, noun="original rows")
        check_originals(originals, codes, self.codec, self._preprocessor)
        n_candidates = min(_CANDIDATES_PER_MATCH * k + _EXTRA_CANDIDATES, n_rows)
        candidates = best_matches(self.codec, codes, unit_queries, n_candidates)
        for i, query in enumerate(unit_queries):
            chunks = self._unit_chunks(originals, candidates.rows[i])
            cosines = [chunk @ query for chunk in chunks]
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
        if not self._stored.has_ids:
            return row_numbers
        texts = [self._stored.id_of(row) for row in row_numbers.ravel().tolist()]
        return np.array(texts, object).reshape(row_numbers.shape)

    def save(self, path: files.Location) -> None:
        """Write the index atomically, for ``cdl.load``.

        Args:
            path: The file to write or replace.
        """
        with self._lock:
            self._stored = self._stored.in_memory()  # Windows cannot replace a mapped file.
            contents = IndexContents(
                codec=self.codec,
                preprocessor=self._preprocessor,
                summary=self.summary_,
                columns=self.columns,
                rows=self._stored,
                held_out_errors=self._held_out_errors,
            )
            write_index(path, contents)

    @classmethod
    def load(cls, path: files.Location, encoder: nn.Module | None = None) -> Self:
        """Open an index. The codes and ids of a large one stay mapped into memory.

        Args:
            path: A file that ``save`` or ``cdl index`` wrote.
            encoder: As for ``cdl.load``, if the index came from a model with a network.
        """
        if not files.is_file(path):
            raise FileNotFoundError(f"{path}: no such index; check the path")
        if not INDEX.is_format_of(path):
            raise ValueError(f"{path} is cut off, or is not an index; make one with cdl index")
        try:
            contents = read_index(path, encoder)
            index = cls(contents.codec.n_bytes)
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} cannot be opened ({error}); make or copy it again") from error

        index.columns = contents.columns
        index.summary_ = contents.summary
        index._codec = contents.codec
        index._preprocessor = contents.preprocessor
        index._held_out_errors = contents.held_out_errors
        index._stored = contents.rows
        return index

    def _unit_chunks(
        self, rows: RowSource, row_numbers: ndarray | None = None, noun: str = "row"
    ) -> Iterator[Tensor]:
        return unit_chunks(rows, row_numbers, noun, self._preprocessor)

    def _read_rows(self, x: object, noun: str) -> RowSource:
        """The vectors in ``x``, which must have the index's width. Messages call them ``noun``."""
        n_features = self.n_features
        rows = read_vectors(x, self.columns, n_features).rows
        if rows.shape[1] != n_features:
            raise ValueError(
                f"the {noun} have {rows.shape[1]} features, but the index has {n_features}"
            )
        return rows


def sample_size(n_features: int, are_pairs: bool = False) -> int:
    """The most rows of this width that a dictionary is learned from, or the most pairs."""
    n_rows = min(_MOST_SAMPLE_ROWS, _MOST_SAMPLE_VALUES // n_features)
    return n_rows // 2 if are_pairs else n_rows


def _draw_sample(n_rows: int, most: int, seed: int) -> ndarray:
    """The numbers of up to ``most`` random rows, in order."""
    if n_rows < _FEWEST_SAMPLE_ROWS:
        raise ValueError(f"fit needs at least {_FEWEST_SAMPLE_ROWS} rows, got {n_rows}")
    return np.sort(numpy_stream(seed, "sample").choice(n_rows, min(n_rows, most), replace=False))

"""``cdl index`` and ``cdl search``."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning import reading
from cdl_lightning.base.checks import warn
from cdl_lightning.base.files import output_file
from cdl_lightning.base.progress import bar
from cdl_lightning.base.tensors import chunk_rows
from cdl_lightning.cli.tables import layout_of, write_answers
from cdl_lightning.model import storage
from cdl_lightning.reading import Block, Layout
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.layout import as_rows
from cdl_lightning.reading.pairs import (
    require_equal_counts,
    require_equal_widths,
    require_same_order,
    shares_a_name,
)
from cdl_lightning.report.summary import describe_score
from cdl_lightning.search.index import DEFAULT_BYTES, SparseIndex, sample_size
from cdl_lightning.search.vectors import (
    CHUNKS_PER_ENCODING,
    ColumnNames,
    read_vectors,
    require_directions,
    vector_schema,
)


class _Batch(NamedTuple):
    rows: ndarray
    ids: list[str] | None


class _Sample(NamedTuple):
    rows: ndarray
    n_rows_read: int
    all_ids: list[str]
    """Those of all rows, if they are pairs."""


def index(options: Namespace) -> None:
    """Run ``cdl index``: store a file's rows in a new index, or with --add in an existing one."""
    for name in ("bytes", "paired", "model"):
        if options.add and getattr(options, name) is not None:
            raise ValueError(f"--add keeps the index's own dictionary and size: leave out --{name}")
    if options.paired and options.model:
        raise ValueError("--model has its dictionary already: leave out --paired")
    may_replace = options.overwrite or options.add
    inputs = [Path(path) for path in (options.data, options.paired, options.model) if path]
    with output_file(options.out, may_replace, *inputs):
        sparse_index, layout = _index_to_fill(options)
        with bar(None, "storing", True, unit=" rows", delay=3) as progress:
            for batch in _batches(_checked_blocks(options.data, layout, "row")):
                # A new index was made for this very file, so no row is refused for its error.
                sparse_index.add(batch.rows, batch.ids, force=not options.add)
                progress.update(len(batch.rows))
        sparse_index.save(options.out)
    if options.paired:
        print(describe_score(sparse_index.summary_), file=sys.stderr)
    print(f"{options.out} holds {_describe(sparse_index)}", file=sys.stderr)


def _index_to_fill(options: Namespace) -> tuple[SparseIndex, Layout]:
    """The index, and the layout in which the file's vectors are read for it."""
    n_bytes = DEFAULT_BYTES if options.bytes is None else options.bytes
    if options.add:
        sparse_index = SparseIndex.load(options.out)
    elif options.model:
        sparse_index = SparseIndex.from_model(storage.load(options.model), n_bytes)
    else:
        layout = _vector_layout(options.data, layout_of(options), columns=None, n_features=None)
        return _fitted(SparseIndex(n_bytes, random_state=0), options, layout), layout
    return sparse_index, _layout_for(sparse_index, options.data, layout_of(options))


def _fitted(sparse_index: SparseIndex, options: Namespace, layout: Layout) -> SparseIndex:
    """The index, fitted on a sample of the file and of any partners."""
    sample = _uniform_sample(
        _checked_blocks(options.data, layout, "row"), are_pairs=bool(options.paired)
    )
    # As a block, the sample tells the index the names of the table's columns.
    rows = sample.rows if layout.schema is None else Block(sample.rows, layout.schema)
    if not options.paired:
        return sparse_index.fit(rows)

    width = sample.rows.shape[1]
    partner_layout = replace(layout_of(options), id=None, ignore=())
    columns = read_vectors(rows).columns
    if not shares_a_name(_first_block(options.paired, partner_layout), columns or ()):
        columns = None
    partner_layout = _vector_layout(options.paired, partner_layout, columns, width)
    partners = _uniform_sample(
        _checked_blocks(options.paired, partner_layout, "row"), are_pairs=True
    )
    require_equal_counts(sample.n_rows_read, partners.n_rows_read, options.data, options.paired)
    require_equal_widths(width, partners.rows.shape[1], options.data, options.paired)
    require_same_order(sample.all_ids, partners.all_ids, options.data, options.paired)
    # The score is of the first rows finding the second, and here the second are stored.
    sparse_index.fit(partners.rows, paired=sample.rows)
    sparse_index.columns = read_vectors(rows).columns
    return sparse_index


def _describe(index: SparseIndex) -> str:
    return (
        f"{len(index):,} rows of {index.n_features:,} features: {index.bytes_per_row} bytes "
        f"a row, and {index.dictionary_bytes / 1e6:.2g} MB of atoms"
    )


def search(options: Namespace) -> None:
    """Run ``cdl search``: write the nearest rows of each query in a file."""
    with output_file(options.out, options.overwrite, Path(options.data), options.index):
        sparse_index = SparseIndex.load(options.index)
        write_answers(options.out, _match_lines(sparse_index, options))


def _match_lines(index: SparseIndex, options: Namespace) -> Iterator[Sequence[str | int | float]]:
    """Yield the output's header, and then a line for each match of each query."""
    originals = None
    if options.rerank:
        originals = reading.read(options.rerank, _layout_for(index, options.rerank, Layout()))
    layout = _layout_for(index, options.data, layout_of(options))
    # A k above the number of rows gives them all. An empty index is left to ``search`` to refuse.
    k = min(options.k, max(len(index), 1))

    n_answered = 0
    for block in _checked_blocks(options.data, layout, "query"):
        scores, rows = index.search(block.rows, k, originals)
        if n_answered == 0:  # The header waits for the first search, which may be refused.
            yield "query", "rank", "match", "score"

        query_numbers = range(n_answered, n_answered + len(rows))
        query_names: Sequence[str | int] = block.ids or query_numbers
        for query, match_ids, match_scores in zip(
            query_names, index.ids(rows), scores, strict=True
        ):
            matches = zip(match_ids, match_scores.tolist(), strict=True)
            for rank, (match_id, score) in enumerate(matches, start=1):
                yield query, rank, match_id, score
        n_answered += len(rows)


def _layout_for(index: SparseIndex, path: str, layout: Layout) -> Layout:
    return _vector_layout(path, layout, index.columns, index.n_features)


def _vector_layout(
    path: str, layout: Layout, columns: ColumnNames | None, n_features: int | None
) -> Layout:
    """The layout, narrowed to the file's vectors. ``vector_schema`` has the other arguments."""
    schema = vector_schema(_first_block(path, layout), path, columns, n_features)
    return replace(layout, schema=schema)


def _first_block(path: str, layout: Layout) -> Block:
    block = next(_stream(path, layout), None)
    if block is None:
        raise ValueError(f"{path} has a header but no rows")
    return block


def _stream(path: str, layout: Layout) -> Iterator[Block]:
    """The file's rows in blocks. An .npy file with one axis holds a single vector."""
    if path.lower().endswith(".npy") and Path(path).is_file():
        array = map_npy(Path(path))
        if array.ndim == 1:
            return iter([as_rows(array[None], path)])
    return reading.stream(path, layout)


def _checked_blocks(path: str, layout: Layout, noun: Literal["row", "query"]) -> Iterator[Block]:
    """Yield the file's blocks.

    Rows are checked here, where a message can give their number in the file. A query may lack its
    id, but a row that is to be stored may not.
    """
    start = 0
    for block in _stream(path, layout):
        row_numbers = range(start, start + len(block.rows))
        if noun == "row" and block.ids and "" in block.ids:
            row = row_numbers[block.ids.index("")]
            raise ValueError(f"{path}: row {row} has no id; give it one")
        if start:  # The first block's notes were given when its columns were chosen.
            warn(block.notes)
        require_directions(block.rows, row_numbers, f"{path}: {noun}")
        yield block
        start = row_numbers.stop


def _uniform_sample(blocks: Iterator[Block], are_pairs: bool) -> _Sample:
    """A sample from all over the file, which may be sorted, in one pass.

    Each row gets a random key, and the rows with the smallest keys so far are the sample. The keys
    depend only on the rows' positions, so two files of pairs give matching samples.
    """
    rng = np.random.default_rng(0)
    sample = np.empty((0, 0))
    keys = np.empty(0)
    n_rows_read = 0
    all_ids = []
    for batch in _batches(blocks):
        candidates = np.vstack([sample, batch.rows]) if len(sample) else batch.rows
        keys = np.append(keys, rng.random(len(batch.rows)))
        smallest = keys.argsort()[: sample_size(candidates.shape[1], are_pairs)]
        sample = candidates[smallest]
        keys = keys[smallest]
        n_rows_read += len(batch.rows)
        if are_pairs:
            all_ids += batch.ids or []
    return _Sample(sample, n_rows_read, all_ids)


def _batches(blocks: Iterator[Block]) -> Iterator[_Batch]:
    """Join blocks into larger batches, because each ``add`` computes the atoms' Gram matrix."""
    for first_block in blocks:
        n_blocks = CHUNKS_PER_ENCODING * chunk_rows(first_block.rows.size)
        group = [first_block, *islice(blocks, n_blocks - 1)]
        ids: list[str] = []
        for block in group:
            ids.extend(block.ids or ())
        yield _Batch(np.concatenate([block.rows for block in group]), ids or None)

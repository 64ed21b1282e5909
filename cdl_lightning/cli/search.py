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
from cdl_lightning.reading import Block, Layout
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.layout import as_rows
from cdl_lightning.search.index import DEFAULT_BYTES, SparseIndex, sample_size
from cdl_lightning.search.vectors import CHUNKS_PER_ENCODING, unit_vectors, vector_schema


class _Batch(NamedTuple):
    rows: ndarray
    ids: list[str] | None


def index(options: Namespace) -> None:
    """Run ``cdl index``: store a file's rows in a new index, or with --add in an existing one."""
    if options.add and options.bytes is not None:
        raise ValueError("--add keeps the index's own size of a row: leave out --bytes")
    may_replace = options.overwrite or options.add
    with output_file(options.out, may_replace, Path(options.data)):
        if options.add:
            sparse_index = SparseIndex.load(options.out)
            layout = _vector_layout(options.data, layout_of(options), sparse_index)
        else:
            n_bytes = DEFAULT_BYTES if options.bytes is None else options.bytes
            sparse_index = SparseIndex(n_bytes, random_state=0)
            layout = _vector_layout(options.data, layout_of(options), index=None)
            sample = _uniform_sample(_unit_blocks(options.data, layout, "row"))
            if layout.schema is None:
                sparse_index.fit(sample)
            else:  # As a block, the sample tells the index the names of the table's columns.
                sparse_index.fit(Block(sample, layout.schema))

        with bar(None, "storing", True, unit=" rows", delay=3) as progress:
            for batch in _batches(_unit_blocks(options.data, layout, "row")):
                # A new index was fitted on this very file, so no row is refused for its error.
                sparse_index.add(batch.rows, batch.ids, force=not options.add)
                progress.update(len(batch.rows))
        sparse_index.save(options.out)
    print(f"{options.out} holds {_describe(sparse_index)}", file=sys.stderr)


def _describe(index: SparseIndex) -> str:
    return (
        f"{len(index):,} rows of {index.codec.n_features:,} features: {index.bytes_per_row} bytes "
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
        originals = reading.read(options.rerank, _vector_layout(options.rerank, Layout(), index))
    layout = _vector_layout(options.data, layout_of(options), index)
    # A k above the number of rows gives them all. An empty index is left to ``search`` to refuse.
    k = min(options.k, max(len(index), 1))

    n_answered = 0
    for block in _unit_blocks(options.data, layout, "query"):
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


def _vector_layout(path: str, layout: Layout, index: SparseIndex | None) -> Layout:
    """The layout, narrowed to the file's vectors, which must suit the fitted ``index`` if any."""
    first_block = next(_stream(path, layout), None)
    if first_block is None:
        raise ValueError(f"{path} has a header but no rows")
    if index is None:
        schema = vector_schema(first_block, path, columns=None, n_features=None)
    else:
        schema = vector_schema(first_block, path, index.columns, index.codec.n_features)
    return replace(layout, schema=schema)


def _stream(path: str, layout: Layout) -> Iterator[Block]:
    """The file's rows in blocks. An .npy file with one axis holds a single vector."""
    if path.lower().endswith(".npy") and Path(path).is_file():
        array = map_npy(Path(path))
        if array.ndim == 1:
            return iter([as_rows(array[None], path)])
    return reading.stream(path, layout)


def _unit_blocks(path: str, layout: Layout, noun: Literal["row", "query"]) -> Iterator[Block]:
    """Yield the file's blocks with their rows scaled to length 1.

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
        rows = unit_vectors(block.rows.astype(float), row_numbers, f"{path}: {noun}")
        yield replace(block, rows=rows)
        start = row_numbers.stop


def _uniform_sample(blocks: Iterator[Block]) -> ndarray:
    """A sample from all over the file, which may be sorted, in one pass.

    Each row gets a random key, and the rows with the smallest keys so far are the sample.
    """
    rng = np.random.default_rng(0)
    sample = np.empty((0, 0))
    keys = np.empty(0)
    for batch in _batches(blocks):
        candidates = np.vstack([sample, batch.rows]) if len(sample) else batch.rows
        keys = np.append(keys, rng.random(len(batch.rows)))
        smallest = keys.argsort()[: sample_size(candidates.shape[1])]
        sample = candidates[smallest]
        keys = keys[smallest]
    return sample


def _batches(blocks: Iterator[Block]) -> Iterator[_Batch]:
    """Join blocks into larger batches, because each ``add`` computes the atoms' Gram matrix."""
    for first_block in blocks:
        n_blocks = CHUNKS_PER_ENCODING * chunk_rows(first_block.rows.size)
        group = [first_block, *islice(blocks, n_blocks - 1)]
        ids: list[str] = []
        for block in group:
            ids.extend(block.ids or ())
        yield _Batch(np.concatenate([block.rows for block in group]), ids or None)

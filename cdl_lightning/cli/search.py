"""``cdl index`` and ``cdl search``."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cdl_lightning import reading
from cdl_lightning.base.files import output_file
from cdl_lightning.base.progress import bar
from cdl_lightning.base.tensors import chunk_rows
from cdl_lightning.cli.tables import layout_of, write_answers
from cdl_lightning.reading import Block, Layout
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.layout import as_rows
from cdl_lightning.search.index import USUAL_BYTES, SparseIndex, sample_size
from cdl_lightning.search.vectors import directions, vector_schema


def index(options: Namespace) -> None:
    if options.add and options.bytes is not None:
        raise ValueError("--add keeps the index's own size of a row: leave out --bytes")
    with output_file(options.out, options.overwrite or options.add, Path(options.data)):
        n_bytes = USUAL_BYTES if options.bytes is None else options.bytes
        made = SparseIndex.load(options.out) if options.add else SparseIndex(n_bytes, 0)
        layout = _vector_layout(options.data, layout_of(options), made if options.add else None)
        if not options.add:
            sample = _sample(_blocks(options.data, layout, "row"))
            made.fit(Block(sample, layout.schema) if layout.schema else sample)
        with bar(None, "storing", True, unit=" rows", delay=3) as progress:
            for rows, ids in _gathered(_blocks(options.data, layout, "row")):
                made.add(rows, ids, force=not options.add)
                progress.update(len(rows))
        made.save(options.out)
    stored = f"{len(made):,} rows of {len(made.codec.mean):,} features"
    sizes = f"{made.bytes_per_row} bytes a row, and {made.dictionary_bytes / 1e6:.2g} MB of atoms"
    print(f"{options.out} holds {stored}: {sizes}", file=sys.stderr)


def search(options: Namespace) -> None:
    with output_file(options.out, options.overwrite, Path(options.data), options.index):
        write_answers(options.out, _matches(SparseIndex.load(options.index), options))


def _matches(index: SparseIndex, options: Namespace) -> Iterator[tuple[Any, ...]]:
    originals, done = None, 0
    if options.rerank:
        originals = reading.read(options.rerank, _vector_layout(options.rerank, Layout(), index))
    layout = _vector_layout(options.data, layout_of(options), index)
    for block in _blocks(options.data, layout, "query"):
        scores, rows = index.search(block.rows, min(options.k, len(index) or 1), originals)
        if not done:
            yield "query", "rank", "match", "score"
        names = block.ids or range(done, done + len(rows))
        for name, own, matches in zip(names, scores, index.ids(rows), strict=True):
            for rank, (match, score) in enumerate(zip(matches, own.tolist(), strict=True), 1):
                yield name, rank, match, score
        done += len(rows)


def _vector_layout(path: str, layout: Layout, index: SparseIndex | None) -> Layout:
    first = next(_stream(path, layout), None)
    if first is None:
        raise ValueError(f"{path} has a header but no rows")
    known = (None, None) if index is None else (index.columns, len(index.codec.mean))
    return replace(layout, schema=vector_schema(first, path, *known))


def _stream(path: str, layout: Layout) -> Iterator[Block]:
    if path.lower().endswith(".npy") and Path(path).is_file() and map_npy(Path(path)).ndim == 1:
        return iter([as_rows(map_npy(Path(path))[None], path)])
    return reading.stream(path, layout)


def _blocks(path: str, layout: Layout, what: str) -> Iterator[Block]:
    done = 0
    for block in _stream(path, layout):
        numbers = range(done, done := done + len(block.rows))
        if what == "row" and block.ids and "" in block.ids:
            raise ValueError(f"{path}: row {numbers[block.ids.index('')]} has no id; give it one")
        yield replace(block, rows=directions(block.rows.astype(float), numbers, f"{path}: {what}"))


def _sample(blocks: Iterator[Block]) -> np.ndarray | None:
    """A uniform sample of the rows, since the file may be sorted."""
    rng, rows, keys = np.random.default_rng(0), None, np.empty(0)
    for part, _ in _gathered(blocks):
        keys = np.append(keys, rng.random(len(part)))
        kept = keys.argsort()[: sample_size(part.shape[1])]
        rows, keys = (part if rows is None else np.vstack([rows, part]))[kept], keys[kept]
    return rows


def _gathered(blocks: Iterator[Block]) -> Iterator[tuple[np.ndarray, list[str] | None]]:
    """Larger batches, because each call of ``add`` computes the atoms' Gram matrix again."""
    for first in blocks:
        held = [first, *islice(blocks, 4 * chunk_rows(first.rows.size) - 1)]
        ids = [name for block in held for name in block.ids or ()]
        yield np.concatenate([block.rows for block in held]), ids or None

"""``cdl index`` and ``cdl search``."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cdl_lightning import reading
from cdl_lightning.base.files import output_file
from cdl_lightning.base.progress import bar
from cdl_lightning.cli.options import layout_of
from cdl_lightning.cli.sheets import as_text, printed, write_answers
from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.jobs.recordings.reading import is_recording
from cdl_lightning.reading import Block, Layout
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.layout import as_rows
from cdl_lightning.report.summary import shown
from cdl_lightning.search.index import USUAL_BYTES, SparseIndex, directions, sample_size

# Rows are stored this many numbers at a time, as each call prepares the dictionary anew.
_ADDED_NUMBERS = 2**23


def index(options: Namespace) -> None:
    if options.add and options.bytes is not None:
        raise ValueError("--add keeps the index's own size of a row: leave out --bytes")
    with output_file(options.out, options.overwrite or options.add, Path(options.data)):
        n_bytes = USUAL_BYTES if options.bytes is None else options.bytes
        made = SparseIndex.load(options.out) if options.add else SparseIndex(n_bytes, 0)
        layout = _vector_layout(options.data, layout_of(options), made.columns)
        if not options.add:
            sample = _sample(_blocks(options.data, layout, "row"))
            table = layout.schema and layout.schema.table
            names = tuple(column.name for column in table or () if column.kind == "number")
            shares = np.median(sample**2, 0)
            if len(names) >= 8 and shares.max() > 0.9:
                raise ValueError(
                    f"{options.data}: the column {names[shares.argmax()]!r} is nearly all of each "
                    "row's length, so all rows would be alike; rescale it, or name it in --ignore"
                )
            made.fit(sample).columns = names or None
        with bar(None, "storing", True, unit=" rows", delay=3) as progress:
            for rows, ids in _gathered(_blocks(options.data, layout, "row")):
                made.add(rows, ids)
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
        layout = _vector_layout(options.rerank, Layout(), index.columns)
        originals = reading.read(options.rerank, layout).rows
    layout = _vector_layout(options.data, layout_of(options), index.columns)
    for block in _blocks(options.data, layout, "query"):
        scores, rows = index.search(block.rows, min(options.k, len(index) or 1), originals)
        if not done:
            yield "query", "rank", "match", "score"
        names = block.ids or range(done, done + len(rows))
        for name, own, matches in zip(names, scores, index.ids(rows), strict=True):
            for rank, (match, score) in enumerate(zip(matches, printed(own), strict=True), 1):
                yield as_text(name), rank, as_text(match), score
        done += len(rows)


def _vector_layout(path: str, layout: Layout, columns: tuple[str, ...] | None) -> Layout:
    """Of a table: its lists of numbers; else the index's own columns, or all that hold numbers."""
    first = next(_stream(path, layout), None)
    if first is None:
        raise ValueError(f"{path} has a header but no rows")
    if not (table := first.schema.table):
        return layout
    used = [column for column in table if column.kind == "vector"]
    if len(used) > 1:
        names = " and ".join(repr(column.name) for column in used)
        raise ValueError(f"{path} has vectors in {names}: name the others with --ignore")
    used = used or [Column(name) for name in columns or ()]
    used = used or [column for column in table if column.kind == "number"]
    if not used:
        raise ValueError(f"{path} has no vectors: no column holds numbers, or lists of them")
    if columns is None and (others := [c.name for c in table if c not in used]):
        hint = "" if first.ids else "; --id takes one as the rows' ids"
        print(f"Not part of the vectors: {', '.join(map(shown, others))}{hint}", file=sys.stderr)
    schema = Schema.of_table(tuple(used), first.schema.id_column)
    return replace(layout, schema=replace(schema, decimal_comma=first.schema.decimal_comma))


def _stream(path: str, layout: Layout) -> Iterator[Block]:
    if path.lower().endswith(".npy") and is_recording(path):  # Here, one axis is one vector.
        return iter([as_rows(map_npy(Path(path))[None], path)])
    return reading.stream(path, layout)


def _blocks(path: str, layout: Layout, what: str) -> Iterator[Block]:
    done = 0
    for block in _stream(path, layout):
        numbers = range(done, done := done + len(block.rows))
        yield replace(block, rows=directions(block.rows.astype(float), numbers, f"{path}: {what}"))


def _sample(blocks: Iterator[Block]) -> np.ndarray:
    """Rows from all over the file, which may be sorted."""
    rng, rows, keys = np.random.default_rng(0), list[np.ndarray](), list[np.ndarray]()
    for block in blocks:
        rows.append(block.rows)
        keys.append(rng.random(len(block.rows)))
        most = sample_size(block.rows.shape[1])
        if sum(map(len, keys)) > 1.5 * most:
            kept = np.concatenate(keys).argsort()[:most]
            rows, keys = [np.concatenate(rows)[kept]], [np.concatenate(keys)[kept]]
    return np.concatenate(rows)[np.concatenate(keys).argsort()[:most]]


def _gathered(blocks: Iterator[Block]) -> Iterator[tuple[np.ndarray, list[str] | None]]:
    held = [next(blocks)]
    while held:
        following = next(blocks, None)
        if following is None or sum(block.rows.size for block in held) >= _ADDED_NUMBERS:
            ids = [name for block in held for name in block.ids or ()]
            yield np.concatenate([block.rows for block in held]), ids or None
            held = []
        held += [following] if following else []

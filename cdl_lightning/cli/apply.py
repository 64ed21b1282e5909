"""``cdl predict`` and ``cdl encode``: a block of rows in, a block of answers out."""

import heapq
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from cdl_lightning import reading
from cdl_lightning.base.files import output_file
from cdl_lightning.base.progress import bar
from cdl_lightning.base.tensors import as_tensor, chunk_rows, refuse_infinity
from cdl_lightning.cli.tables import as_text, layout_of, printed, write_answers, write_sparse
from cdl_lightning.coders import OMP
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.reading import Block

Columns = list[tuple[str, Any]]
# Answers are made for this many cells of output at a time.
_BLOCK_CELLS = 2**19
_SMALL_FILE, _SMALL_WORK = 2**17, 1e9


def predict(options: Namespace) -> None:
    with output_file(options.out, options.overwrite, Path(options.data)):
        _predict(options)


def encode(options: Namespace) -> None:
    with output_file(options.out, options.overwrite, Path(options.data)):
        _encode(options)


def _load(options: Namespace) -> Model:
    """Plain torch is done with a small job before the compiled kernels would be loaded."""
    model, data = storage.load(options.model), Path(options.data)
    coder, size = model.dictionary.coder, data.stat().st_size if data.is_file() else _SMALL_FILE
    if type(coder) is not OMP or not coder.sparsity or size >= _SMALL_FILE:
        return model
    # At most: a number takes two bytes, and meets each atom in each step.
    if size / 2 * len(model.dictionary.weight) * coder.sparsity > _SMALL_WORK:
        return model
    dictionary = replace(model.dictionary, coder=replace(coder, backend="torch"))
    return replace(model, dictionary=dictionary)


def _predict(options: Namespace) -> None:
    model = _load(options)
    if model.head is None:
        raise ValueError(
            f"{options.model} was trained for '{model.task}' and makes no predictions: use "
            "cdl encode, or train with --data.label or --task detect"
        )
    is_detector = isinstance(model.head, Detector)
    if options.top is not None and (model.classes is not None or options.top < 1):
        raise ValueError("--top takes a number of at least 1, and ranks a detector's rows only")
    if model.head.input_kind == "recording":
        from cdl_lightning.cli import series

        return series.predict(model, options)
    answer = _verdicts if is_detector else _labels
    width = model.schema.n_features if model.classes is None else len(model.classes)
    lines = _lines(model, options, lambda block: answer(model, block, options.details), width)
    if options.top:
        header = next(lines)
        ranked = heapq.nlargest(options.top, lines, key=lambda line: float(line[2] or "-inf"))
        lines = iter([header, *ranked])
    write_answers(options.out, lines)


def _labels(model: Model, block: Block, details: bool) -> Columns:
    assert model.classes is not None
    probabilities, names = model.predict_proba(block), [as_text(c) for c in model.classes.tolist()]
    columns = [("label", [names[best] for best in probabilities.argmax(1)])]
    columns.append(("probability", printed(probabilities.max(1))))
    if details:
        columns += [
            (f"probability_{c}", printed(p))
            for c, p in zip(model.classes, probabilities.T, strict=True)
        ]
    return columns


def _verdicts(model: Model, block: Block, details: bool) -> Columns:
    scores, rows = model.anomaly_score(block), block.rows
    flagged, reasons = scores > model.require(Detector).threshold, np.full(len(scores), "", object)
    if flagged.any() and model.preprocessor.keeps_columns:
        explained = model.explain(_part(block, np.flatnonzero(flagged)))
        reasons[flagged] = [as_text(explanation) for explanation in explained]
    columns = [
        ("label", np.where(flagged, "anomaly", "normal")),
        ("score", printed(scores)),
    ]
    if details:
        names = model.schema.columns or range(1, rows.shape[1] + 1)
        columns += [
            (f"share_{n}", printed(s))
            for n, s in zip(names, model.feature_shares(rows).T, strict=True)
        ]
    return [*columns, ("reason", reasons)]


def _encode(options: Namespace) -> None:
    model = _load(options)
    if options.out and options.out.suffix.lower() == ".npz":
        parts = (model.encode(block) for block in checked_blocks(model, options, _BLOCK_CELLS))
        n_rows = write_sparse(options.out, parts, len(model.dictionary.weight))
        return print(f"Wrote {n_rows:,} rows to {options.out}", file=sys.stderr)
    layer = model.layer
    slots = getattr(layer.coder, "sparsity", None) or getattr(layer.coder, "n_iter", None)
    slots = slots or min(layer.n_atoms, layer.n_features)

    def answer(block: Block) -> Columns:
        codes = model.encode(block)
        if options.dense:
            return [(f"atom_{j}", printed(z)) for j, z in enumerate(codes.to_dense().numpy().T)]
        spare = ((0, 0), (0, slots - codes.values.shape[1]))
        indices, values = np.pad(codes.indices.numpy(), spare), np.pad(codes.values.numpy(), spare)
        columns: Columns = []
        for k in range(slots):
            columns.append(
                (f"atom_{k + 1}", np.where(values[:, k] != 0, indices[:, k].astype(str), ""))
            )
            columns.append(
                (f"value_{k + 1}", np.where(values[:, k] != 0, printed(values[:, k]), ""))
            )
        return columns

    width = layer.n_atoms if options.dense else 2 * slots
    write_answers(options.out, _lines(model, options, answer, width))


def _lines(
    model: Model, options: Namespace, answer: Callable[[Block], Columns], width: int
) -> Iterator[tuple[Any, ...]]:
    """The header, and then a line for each row."""
    done = 0
    for block in checked_blocks(model, options, max(1, _BLOCK_CELLS // width)):
        names, columns = zip(*answer(block), strict=True)
        if not done:
            id_name = block.schema.id_column or "row"
            yield tuple(map(as_text, [f"id_{id_name}" if id_name in names else id_name, *names]))
        ids = range(done + 1, done + len(block.rows) + 1) if block.ids is None else block.ids
        empty = np.isnan(block.rows).all(1)  # With no values there is no answer.
        for line, is_empty in zip(
            zip(map(as_text, ids), *columns, strict=True), empty, strict=True
        ):
            yield line[:1] + ("",) * len(names) if is_empty else line
        done += len(block.rows)


def _part(block: Block, index: ndarray) -> Block:
    places = {row: place for place, row in enumerate(index.tolist())} if block.unseen else {}
    unseen = {(places[r], c): text for (r, c), text in block.unseen.items() if r in places}
    ids = None if block.ids is None else [block.ids[i] for i in index.tolist()]
    return replace(block, rows=block.rows[index], ids=ids, groups=None, unseen=unseen)


def checked_blocks(model: Model, options: Namespace, most: int) -> Iterator[Block]:
    """The new rows, checked against the model."""
    data, out, layout = options.data, options.out, layout_of(options)
    if model.head and model.head.input_kind == "recording":
        raise ValueError(f"{options.model} is a recording's detector, for cdl predict alone")
    done = 0
    with bar(None, "reading", bool(out), unit=" rows", delay=3) as progress:
        for block in new_blocks(model, data, layout):
            step = min(most, chunk_rows(block.rows.shape[1], least=16))
            for start in range(0, len(block.rows), step):
                part = _part(block, np.arange(start, min(start + step, len(block.rows))))
                try:
                    refuse_infinity(as_tensor(part.rows).double(), done + start)
                except ValueError as error:
                    raise ValueError(f"{data}: {error}") from None
                yield part
            done += len(block.rows)
            progress.update(len(block.rows))
    if not done:
        raise ValueError(f"{data} has a header but no rows")


def new_blocks(
    model: Model, path: str, layout: reading.Layout, whole: bool = False
) -> Iterator[Block]:
    """A file's rows as the model takes them. The reader's notes are printed."""
    schema = model.schema
    layout = replace(layout, image_shape=schema.image_shape, schema=schema)
    if read_file := getattr(model.head, "read_file", None):
        blocks, width = iter([read_file(path, layout)]), None
    else:
        blocks = iter([reading.read(path, layout)]) if whole else reading.stream(path, layout)
        width = schema.n_features
    for block in blocks:
        for note in block.notes:
            print(note, file=sys.stderr)
        if width not in (None, block.rows.shape[1]):
            raise ValueError(f"{path} has {block.rows.shape[1]} features; the model has {width}")
        yield block

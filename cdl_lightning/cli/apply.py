"""``cdl predict``, ``test``, ``encode`` and ``atoms``: a saved model on the rows of a file."""

import heapq
import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from cdl_lightning import reading
from cdl_lightning.base import checks
from cdl_lightning.base.files import atomic
from cdl_lightning.base.progress import bar
from cdl_lightning.base.tensors import as_tensor, chunk_rows, refuse_infinity
from cdl_lightning.cli.tables import is_typed, layout_of, write_answers, write_sparse
from cdl_lightning.data.labels import match_labels
from cdl_lightning.model import storage
from cdl_lightning.model.heads import ClassifyingHead, ExplainingScorer, ScoringHead, WatchingHead
from cdl_lightning.model.model import Model
from cdl_lightning.reading import Block, Layout
from cdl_lightning.reading.columns.guessing import FREE_TEXT

# Each is a list of text, or an array of numbers.
Columns = dict[str, Any]
# Answers are made for this many cells of output at a time.
_BLOCK_CELLS = 2**19


def predict(options: Namespace) -> None:
    model = storage.load(options.model)
    if model.head is None:
        raise ValueError(
            f"{options.model} was trained for '{model.task}' and makes no predictions: use "
            "cdl encode, or train with --data.label, --task cluster or --task detect"
        )
    if options.top is not None:
        checks.whole("--top", options.top)
    if options.ranked_class and (model.classes is None or not options.top):
        raise ValueError("--class says by which class or cluster --top ranks the rows")
    if isinstance(model.head, WatchingHead):
        from cdl_lightning.cli import series

        return series.predict(model, options)
    if options.state:
        raise ValueError(f"--state continues a recording, but {options.model} judges rows alone")
    width = model.schema.n_features if model.classes is None else len(model.classes)
    answer: Callable[[Block], Columns] = partial(_verdicts, model, options)
    rank_by = "score"
    if model.classes is not None:
        ranked = _ranked_class(model, options.ranked_class) if options.top else None
        answer = partial(_labels, model, options, ranked)
        rank_by = f"probability_{model.classes[ranked or 0]}"
    lines = _lines(model, options, answer, width)
    if options.top:
        header = next(lines)
        place = header.index(rank_by)
        answered = (line for line in lines if not math.isnan(line[place]))
        lines = iter([header, *heapq.nlargest(options.top, answered, key=itemgetter(place))])
    write_answers(options.out, lines)


def _ranked_class(model: Model, name: str | None) -> int:
    """By default the rarest in training."""
    head = model.require(ClassifyingHead)
    if name is None:
        number = len(head.classes) - 1 if head.log_prior is None else int(head.log_prior.argmin())
        print(f"Ranked by {head.classes[number]!r}; --class names another.", file=sys.stderr)
    elif not 0 <= (number := int(match_labels([name], head.classes)[0])) < len(head.classes):
        raise ValueError(f"--class {name} is none of the model's: {list(head.classes[:20])}")
    return number


def _labels(model: Model, options: Namespace, ranked: int | None, block: Block) -> Columns:
    assert model.classes is not None
    best = (probabilities := model.predict_proba(block)).argmax(1)
    columns = {"label": model.classes.astype(str)[best].tolist()}
    columns = {"cluster": best.astype(object)} if model.task == "cluster" else columns
    columns["probability"] = probabilities.max(1)
    for number, name in enumerate(model.classes):
        if options.details or number == ranked:
            columns[f"probability_{name}"] = probabilities[:, number]
    if options.reasons:
        columns["reason"] = _reasons(model, block, np.arange(len(probabilities)))
    elif ranked is not None and model.schema.table and model.preprocessor.keeps_columns:
        best = np.argsort(-probabilities[:, ranked], kind="stable")[: options.top]
        columns["reason"] = _reasons(model, block, best)
    return columns


def _verdicts(model: Model, options: Namespace, block: Block) -> Columns:
    scores = model.anomaly_score(block)
    flagged = scores > model.require(ScoringHead).threshold
    columns = {"label": np.where(flagged, "anomaly", "normal").tolist(), "score": scores}
    if not isinstance(model.head, ExplainingScorer):
        return columns
    if options.details:
        names = model.schema.columns or range(1, block.rows.shape[1] + 1)
        shares = zip(names, model.feature_shares(block).T, strict=True)
        columns |= {f"share_{name}": share for name, share in shares}
    explained = (flagged | options.reasons) & model.preprocessor.keeps_columns
    return columns | {"reason": _reasons(model, block, np.flatnonzero(explained))}


def _reasons(model: Model, block: Block, index: ndarray) -> list[str]:
    """In words, for the rows ``index``."""
    reasons = np.full(len(block.rows), "", object)
    reasons[index] = [str(r) for r in model.explain(block.part(index))] if len(index) else ""
    return reasons.tolist()


def encode(options: Namespace) -> None:
    model = storage.load(options.model)
    if options.out and options.out.suffix.lower() == ".npz":
        parts = (model.encode(block) for block in checked_blocks(model, options, _BLOCK_CELLS))
        return write_sparse(options.out, parts)
    layer = model.layer
    slots = getattr(layer.coder, "sparsity", None) or getattr(layer.coder, "n_iter", None)
    slots = slots or min(layer.n_atoms, layer.n_features)

    def answer(block: Block) -> Columns:
        codes = model.encode(block)
        if options.dense:
            return {f"atom_{j}": z for j, z in enumerate(codes.to_dense().numpy().T)}
        spare = ((0, 0), (0, slots - codes.values.shape[1]))
        indices, values = np.pad(codes.indices.numpy(), spare), np.pad(codes.values.numpy(), spare)
        return {
            f"{name}_{k + 1}": np.where(values[:, k] != 0, cells[:, k], np.nan)
            for k in range(slots)
            for name, cells in (("atom", indices), ("value", values))
        }

    width = layer.n_atoms if options.dense else 2 * slots
    write_answers(options.out, _lines(model, options, answer, width))


def _lines(
    model: Model, options: Namespace, answer: Callable[[Block], Columns], width: int
) -> Iterator[tuple[Any, ...]]:
    """The header, and then a line for each row. With no values there is no answer."""
    done = 0
    for block in checked_blocks(model, options, max(1, _BLOCK_CELLS // width)):
        answers, numbers = answer(block), range(done + 1, done + len(block.rows) + 1)
        for row in np.flatnonzero(np.isnan(block.rows).all(1)):
            for cells in answers.values():
                cells[row] = "" if isinstance(cells, list) else np.nan
        id_name = block.schema.id_column or "row"
        given: Columns = {f"id_{id_name}" if id_name in answers else id_name: block.ids or numbers}
        for name, cells in _kept(model, block, is_typed(options.out)).items():
            given.setdefault(f"input_{name}" if name in answers else name, cells)
        if not done:
            yield *given, *answers
        columns = (c.tolist() if isinstance(c, ndarray) else c for c in (given | answers).values())
        yield from zip(*columns, strict=True)
        done += len(block.rows)


def _kept(model: Model, block: Block, typed: bool) -> Columns:
    """As the file spells them; but in a ``typed`` output, the model's numbers are numbers."""
    sources = enumerate(model.schema.sources if typed else ())
    numbers = {column.name: place for place, column in sources if column.kind == "number"}
    return {
        name: block.rows[:, numbers[name]].astype(float) if name in numbers else cells
        for name, cells in block.kept.items()
    }


def checked_blocks(model: Model, options: Namespace, most: int) -> Iterator[Block]:
    """The new rows, checked against the model."""
    data, out, layout = options.data, options.out, layout_of(options)
    if isinstance(model.head, WatchingHead):
        raise ValueError(f"{options.model} is a recording's detector, for cdl predict alone")
    done = 0
    with bar(None, "reading", bool(out), unit=" rows", delay=3) as progress:
        for block in new_blocks(model, data, layout):
            step = min(most, chunk_rows(block.rows.shape[1], least=16))
            for start in range(0, len(block.rows), step):
                part = block.part(np.arange(start, min(start + step, len(block.rows))))
                try:
                    refuse_infinity(as_tensor(part.rows).double(), done + start)
                except ValueError as error:
                    raise ValueError(f"{data}: {error}") from None
                yield part
            done += len(block.rows)
            progress.update(len(block.rows))
    if not done:
        raise ValueError(f"{data} has a header but no rows")


def new_blocks(model: Model, path: str, layout: Layout, whole: bool = False) -> Iterator[Block]:
    """A file's rows as the model takes them. The reader's notes are printed."""
    schema = model.schema
    layout = replace(layout, image_shape=schema.image_shape, schema=schema)
    own_block = None if model.head is None else model.head.read_file(path, layout)
    if own_block is not None:
        blocks, width = iter([own_block]), None
    else:
        blocks = iter([reading.read(path, layout)]) if whole else reading.stream(path, layout)
        width = schema.n_features
    for block in blocks:
        for note in block.notes:
            print(note, file=sys.stderr)
        if layout.keep and not block.kept:
            raise ValueError(f"{path} has no named columns to keep")
        if width not in (None, block.rows.shape[1]):
            raise ValueError(f"{path} has {block.rows.shape[1]} features; the model has {width}")
        yield block


def test(options: Namespace) -> None:
    model, path = storage.load(options.model), options.data
    layout = replace(layout_of(options), label=options.label, with_labels=True)
    if isinstance(model.head, WatchingHead):
        from cdl_lightning.jobs.recordings.head import SeriesHead
        from cdl_lightning.jobs.recordings.reading import is_recording, read_recording

        recording = read_recording(path, layout_of(options), model.require(SeriesHead).windowing)
        layout = replace(layout, schema=recording.channels, id=recording.channels.id_column)
        labels = None if is_recording(path) else reading.read(path, layout).labels
        scores = model.evaluate(recording, labels)
    else:
        (block,) = new_blocks(model, path, layout, whole=True)
        scores, labels = model.evaluate(block, block.labels), block.labels
    if labels is None:
        print(f"{path} has no labels; name their column with --data.label.", file=sys.stderr)
    for name, value in scores.items():
        print(f"{name:<29}{_in_words(value)}")
    if options.out:
        with atomic(options.out) as draft:
            draft.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def _in_words(value: float | dict[str, float]) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name!r}: {share:.3f}" for name, share in value.items())
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def atoms(options: Namespace) -> None:
    from cdl_lightning.jobs.features.report import Strongest, meanings_table
    from cdl_lightning.report.summary import write_page

    model, top = storage.load(options.model), checks.whole("--top", options.top)
    is_page = options.out and options.out.suffix.lower() in (".html", ".htm")
    pictured = is_page and model.schema.image_shape and not options.text
    texts = (column.name for column in model.schema.table or () if column.reason == FREE_TEXT)
    options.id = options.text or options.id or next(texts, None)
    strongest = Strongest(len(model.codebook.weight), top)
    for block in checked_blocks(model, options, 2**16):
        if options.text and not block.ids:
            raise ValueError(f"{options.data} is an array, and has no column for --text")
        numbers = range(strongest.n_rows + 1, strongest.n_rows + len(block.rows) + 1)
        strongest.add(model.encode(block), block.rows if pictured else block.ids or numbers)
    if is_page:
        title = f"The atoms in {Path(options.data).name}"
        write_page(options.out, title, meanings_table(strongest.ranked(), model.schema))
        return print(f"Wrote {options.out}", file=sys.stderr)
    lines = (
        (atom, round(share, 4), *map(str, items), *[""] * (top - len(items)))
        for atom, share, items in strongest.ranked()
    )
    header = "atom", "share_of_rows", *(f"strongest_{n}" for n in range(1, top + 1))
    write_answers(options.out, [header, *lines])  # type: ignore[list-item]

"""A file's rows as a saved model takes them, and the lines of a table with an answer for each."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy import ndarray

from cdl_lightning import reading
from cdl_lightning.base.progress import bar
from cdl_lightning.base.tensors import as_tensor, chunk_rows, refuse_infinity
from cdl_lightning.cli.tables import Line, has_typed_cells, input_names, layout_of
from cdl_lightning.data.ragged import mostly_padding
from cdl_lightning.data.schema import Schema
from cdl_lightning.model.heads import WatchingHead
from cdl_lightning.model.model import Model
from cdl_lightning.reading import Block, Layout

Answers = dict[str, list[str] | ndarray]
"""A model's output for a block, by column name. A column is a list of text or an array."""
_InputColumn = Sequence[str] | range | ndarray
_InputColumns = dict[str, _InputColumn]

# Answers are made for about this many cells of output at a time.
CELLS_PER_BLOCK = 2**19
_SMALLEST_CHUNK_ROWS = 16
_SECONDS_BEFORE_PROGRESS_BAR = 3


def answer_lines(
    model: Model, options: Namespace, answer: Callable[[Block], Answers], cells_per_row: int
) -> Iterator[Line]:
    """The header, and then for each input row its id, its ``--keep`` columns and its answers.

    Args:
        model: The model whose schema the rows must match.
        options: The command's options.
        answer: Computes the answers for one block of rows.
        cells_per_row: About how many answers a row has, which sets the size of the blocks.
    """
    n_earlier_rows = 0
    for block in checked_blocks(model, options, max(1, CELLS_PER_BLOCK // cells_per_row)):
        answers = answer(block)
        _clear_answers_of_empty_rows(answers, block)

        id_name = block.schema.id_column or "row"
        ids: _InputColumn = ids_or_row_numbers(block, n_earlier_rows)
        copied = _copied_columns(block, model.schema, has_typed_cells(options.out))
        if block.ids and id_name in copied:  # The id's own column is written only once.
            ids = block.copied_columns[id_name]
            del copied[id_name]

        if not n_earlier_rows:
            yield *input_names(id_name, copied, answers), *answers
        yield from _lines_of([ids, *copied.values(), *answers.values()])
        n_earlier_rows += len(block.rows)


def ids_or_row_numbers(block: Block, n_earlier_rows: int) -> Sequence[str] | range:
    """The rows' ids, or if they have none, their numbers in the file, which start at 1."""
    first_number = n_earlier_rows + 1
    return block.ids or range(first_number, first_number + len(block.rows))


def _clear_answers_of_empty_rows(answers: Answers, block: Block) -> None:
    """In place, leave the answers blank for each row in which every value is missing."""
    for row in np.flatnonzero(np.isnan(block.rows).all(1)):
        for cells in answers.values():
            if isinstance(cells, list):
                cells[row] = ""
            else:
                cells[row] = np.nan


def _copied_columns(block: Block, schema: Schema, as_numbers: bool) -> _InputColumns:
    """The ``--keep`` columns, as text that is spelled as in the file.

    With ``as_numbers``, those that the model reads as numbers are given as numbers instead.
    """
    columns: _InputColumns = dict(block.copied_columns)
    if as_numbers:
        for place, column in enumerate(schema.sources):
            if column.kind == "number" and column.name in columns:
                columns[column.name] = block.rows[:, place].astype(float)
    return columns


def _lines_of(columns: Iterable[Sequence[str] | range | ndarray]) -> Iterator[Line]:
    """Columns as lines, whose cells are plain Python values."""
    plain_columns = [cells.tolist() if isinstance(cells, ndarray) else cells for cells in columns]
    return zip(*plain_columns, strict=True)


def checked_blocks(model: Model, options: Namespace, max_rows: int) -> Iterator[Block]:
    """The rows of ``options.data``, at most ``max_rows`` at a time, with no infinite value."""
    path = options.data
    if isinstance(model.head, WatchingHead):
        raise ValueError(f"{options.model} is a recording's detector, for cdl predict alone")

    n_earlier_rows = 0
    shows_progress = options.out is not None
    progress = bar(
        None, "reading", shows_progress, unit=" rows", delay=_SECONDS_BEFORE_PROGRESS_BAR
    )
    with progress:
        for block in read_blocks(model, path, layout_of(options)):
            for part in _split(block, max_rows):
                try:
                    refuse_infinity(as_tensor(part.rows).double(), first_row=n_earlier_rows)
                except ValueError as error:
                    raise ValueError(f"{path}: {error}") from None
                yield part
                n_earlier_rows += len(part.rows)
            progress.update(len(block.rows))
    if not n_earlier_rows:
        raise ValueError(f"{path} has a header but no rows")


def _split(block: Block, max_rows: int) -> Iterator[Block]:
    """Consecutive parts of at most ``max_rows`` rows, or fewer if the rows are wide."""
    n_rows = len(block.rows)
    if ragged := mostly_padding(block.rows):
        index = np.arange(n_rows)
        for positions, source in ragged.runs(index):
            yield replace(block, rows=source).part(index[positions])
        return
    part_size = min(max_rows, chunk_rows(block.rows.shape[1], least=_SMALLEST_CHUNK_ROWS))
    for start in range(0, n_rows, part_size):
        yield block.part(np.arange(start, min(start + part_size, n_rows)))


def read_blocks(model: Model, path: str, layout: Layout, whole: bool = False) -> Iterator[Block]:
    """A file's rows, with their columns matched to the model's. The reader's notes are printed.

    With ``whole``, there is exactly one block.
    """
    schema = model.schema
    layout = replace(layout, image_shape=schema.image_shape, schema=schema)
    if model.input_kind == "sequences" and layout.id == layout.time:
        layout = replace(layout, id=None)  # Times name a recording's rows, but no sequences.
    # A head whose samples are not plain rows, such as sequences of any length, reads them itself.
    head_block = None if model.head is None else model.head.read_file(path, layout)
    blocks: Iterable[Block]
    if head_block is not None:
        blocks = [head_block]
    elif whole:
        blocks = [reading.read(path, layout)]
    else:
        blocks = reading.stream(path, layout)

    for block in blocks:
        for note in block.notes:
            print(note, file=sys.stderr)
        if layout.keep and not block.copied_columns:
            raise ValueError(f"{path} has no named columns to keep")
        if layout.id and block.ids is None:
            raise ValueError(f"{path} has no named columns, so {layout.id!r} gives no ids")
        width = block.rows.shape[1]
        if head_block is None and width != schema.n_features:
            raise ValueError(f"{path} has {width} features; the model has {schema.n_features}")
        yield block

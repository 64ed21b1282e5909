"""A table's columns as raw rows: by their own kinds in training, and by a model's afterwards."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.data.schema import Block, Column, RowTimes, Schema
from cdl_lightning.reading import totals, usable_rows
from cdl_lightning.reading.columns import guessing, ignored, parsing, row_times
from cdl_lightning.reading.columns.converting import Converter, side_by_side
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader
from cdl_lightning.reading.layout import Layout, check_size, check_width
from cdl_lightning.reading.roles import NAMED_ID, ColumnMatch, Roles
from cdl_lightning.reading.source import Source

# The cells of consecutive rows, by the position of their column in the table.
CellsByColumn: TypeAlias = dict[int, Cells]

# A message explains the bad cells of this many columns, and only names the others.
_MOST_ERRORS_EXPLAINED = 30
# A row of totals may have its name in one of this many first columns, even if that is not used.
_NAMING_COLUMNS = 3


def read_table(source: Source, layout: Layout) -> Block:
    """Read all rows of ``source``. In training, a file's empty or weightless rows are dropped."""
    reader = _TableReader(source, layout)
    block = reader.add_last_notes(reader.read_all())
    if layout.schema or source.in_memory or layout.is_recording:  # Its empty rows are gaps.
        return block

    if source.weights is not None:
        block = replace(block, weights=source.weights[: len(block.rows)])
    if not layout.keeps_empty_rows:
        block = usable_rows.drop_unusable_rows(source, block)
    totals.refuse_unnamed_total(source.title, block)
    usable_rows.refuse_labels_differing_in_case(source.title, block.labels or [])
    return block


def stream_table(source: Source, layout: Layout) -> Iterator[Block]:
    """Yield blocks of rows. Without a model's schema, the first block settles the kinds."""
    reader = _TableReader(source, layout)
    n_spacers = 0
    for block, next_block in pairwise(chain(reader.read_blocks(), [None])):
        assert block is not None
        if block.ids is not None:  # A row with neither id nor values is only a rule or a spacer.
            spacers = [row for row in usable_rows.empty_rows(block.rows) if not block.ids[row]]
            block = usable_rows.drop_rows(block, spacers)
            n_spacers += len(spacers)
        if next_block is None:
            if n_spacers:
                spacer_rows = f"{n_spacers:,} row(s) with neither id nor values"
                reader.notes.append(f"{source.title}: {spacer_rows} were left out.")
            block = reader.add_last_notes(block)
        yield block


class _RawRows(NamedTuple):
    """A block's features, and by (row, feature) the text of levels that training did not have."""

    values: ndarray
    unseen: dict[tuple[int, int], str]


class _TableReader:
    """One pass over a source. Columns are given by their positions in the source."""

    def __init__(self, source: Source, layout: Layout) -> None:
        check_width(source.title, len(source.names) - 2)  # Two may be the id and the label.
        source.refuse_unused_options(layout)
        self.source = source
        self.layout = layout
        self.roles = Roles(source, layout)

        # After training with decimal commas, 1.100 is not assumed to mean 1.1.
        usual_decimal = source.usual_decimal
        if layout.schema and layout.schema.decimal_comma:
            usual_decimal = None
        self.number_reader = NumberReader(layout.decimal, usual_decimal)
        self.converter = Converter(self.number_reader)

        # A model's table says what the columns are. Without one, the first block is judged.
        self.table = layout.table
        self.matches: list[ColumnMatch] | None = None
        if layout.table:
            self.matches = self.roles.match_model_columns()
        self.free_text_column: int | None = None

        self.feature_columns = self._choose_feature_columns()
        if not self.feature_columns:
            raise ValueError(f"{source.title} has no feature columns besides its id and label")
        # The cells of these columns are handed on as text, just as the table spells them.
        verbatim = [*self.roles.id, self.roles.label, self.roles.group, *self.roles.keep]
        self.verbatim_columns = [position for position in verbatim if position is not None]
        self.ignored_columns = (
            [] if layout.is_recording else self.roles.ignored[: ignored.MOST_COLUMNS]
        )
        self.columns_to_read = list(
            dict.fromkeys(self.feature_columns + self.verbatim_columns + self.ignored_columns)
        )

        self.notes: list[str] = []
        """What became known only while the rows were read."""
        self.n_rows_read = 0
        self.cell_errors: dict[int, CellError] = {}

    def read_all(self) -> Block:
        """Join all batches into one block, so that the kinds are judged by all rows."""
        batches = []
        n_rows = 0
        for batch in self._batches():
            n_rows += self._count_rows(batch)
            width = sum(_count_entries(batch[position]) for position in self.feature_columns)
            self._check_size(n_rows, width, is_whole=True)
            batches.append(batch)

        may_be_empty = self.source.in_memory and self.layout.schema
        if not n_rows and not may_be_empty:
            raise ValueError(f"{self.source.title} has a header but no rows")

        decimal = self.number_reader.decimal or "."
        columns = {
            position: _concatenate([batch[position] for batch in batches], decimal)
            for position in self.columns_to_read
        }
        block = self._to_block(columns, is_whole=True)
        if self.layout.schema or self.layout.is_recording:
            return block
        summaries = (
            ignored.summarise(
                self.roles.names[position], columns[position], self.number_reader.decimal
            )
            for position in self.ignored_columns
        )
        return replace(
            block, times=self._find_times(columns), ignored=tuple(filter(None, summaries))
        )

    def read_blocks(self) -> Iterator[Block]:
        """Yield a block for each batch that has rows."""
        for batch in self._batches():
            if self._count_rows(batch):
                yield self._to_block(batch, is_whole=False)

    def add_last_notes(self, last_block: Block) -> Block:
        """Add the ``notes``, and what a tenth or more of all new rows had, and training had not."""
        notes = [*last_block.notes, *self.notes]
        if self.layout.schema is None or not self.n_rows_read:
            return replace(last_block, notes=tuple(notes))
        for novelty, n_rows in self.converter.novelties.items():
            if 10 * n_rows >= self.n_rows_read:
                notes.append(
                    f"{self.source.title}: the column {novelty.column_name!r} has "
                    f"{novelty.description} in {n_rows / self.n_rows_read:.0%} of the rows, so the "
                    "model cannot use it there as it did in training."
                )
        return replace(last_block, notes=tuple(notes))

    def _choose_feature_columns(self) -> list[int]:
        """Return the columns that the model uses, or without its table all that may be features."""
        if self.matches is not None:
            return list(dict.fromkeys(match.position for match in self.matches))

        # A model that was trained on an array takes a frame of its width as it comes.
        candidates = self.roles.schema_columns
        if self.source.in_memory and len(candidates) == self.layout.n_features:
            return candidates
        return [position for position in candidates if position not in self.roles.excluded]

    def _count_rows(self, columns: CellsByColumn) -> int:
        return len(columns[self.feature_columns[0]])

    def _check_size(self, n_rows: int, width: int, is_whole: bool) -> None:
        """Limit the width of any table, and the size of a file that is read whole."""
        if is_whole and not self.source.in_memory:
            check_size(self.source.title, n_rows, width)
        else:
            check_width(self.source.title, width)

    def _batches(self) -> Iterator[CellsByColumn]:
        """Yield the source's batches, with spelled vectors split and bare numbers parsed."""
        for columns in self._batches_without_totals():
            for position in self.feature_columns:
                columns[position] = parsing.split_vectors(columns[position])
            yield columns | self._parse_bare_numbers(columns)

    def _batches_without_totals(self) -> Iterator[CellsByColumn]:
        """Yield the source's batches, of which the last has lost any rows of totals or means."""
        positions = self.columns_to_read
        if self.source.reads_all_columns:
            first_columns = range(min(_NAMING_COLUMNS, len(self.source.names)))
            positions = list(dict.fromkeys([*positions, *first_columns]))

        batches = self.source.batches(positions)
        if self.source.may_have_totals:
            batches = totals.with_short_end_joined(batches)
        for batch, next_batch in pairwise(chain(batches, [None])):
            assert batch is not None
            columns = dict(zip(positions, batch, strict=True))
            if next_batch is None and self.source.may_have_totals:
                columns = self._without_totals(columns)
            yield {position: columns[position] for position in self.columns_to_read}

    def _without_totals(self, columns: CellsByColumn) -> CellsByColumn:
        levels = {match.position: match.column.levels for match in self.matches or ()}
        decimal = self.number_reader.decimal
        n_rows = self._count_rows(columns)
        names = totals.summary_rows(columns, n_rows, levels, decimal)
        for name in names:
            self.notes.append(
                f"{self.source.title}: the row {name!r} at its end was left out, as it sums up "
                "the rows above it."
            )
        return {position: cells[: n_rows - len(names)] for position, cells in columns.items()}

    def _find_times(self, columns: CellsByColumn) -> tuple[RowTimes, ...]:
        """Find the times among the ids, the features, and the useless or ignored columns."""
        described = dict(zip(self.roles.schema_columns, self.table, strict=True))
        for position in (set(self.roles.id) - described.keys()) | set(self.ignored_columns):
            name = self.roles.names[position]
            described[position] = row_times.describe_id(name, columns[position], self.number_reader)
        read_columns = [(described[i], columns[i]) for i in sorted(described) if i in columns]
        return row_times.find_times(read_columns, self.number_reader)

    def _parse_bare_numbers(self, columns: CellsByColumn) -> CellsByColumn:
        """Parse the columns of bare numbers whose spelling is not needed, which saves memory."""
        kinds = self.roles.kinds
        if self.matches:
            kinds = {match.position: match.column.kind for match in self.matches}
        candidates = {
            position: columns[position]
            for position in self.feature_columns
            if kinds.get(position, "number") == "number"
            and columns[position].type == pa.string()
            and position not in self.verbatim_columns
        }
        self.number_reader.settle_decimal(candidates.values())

        parsed = {}
        for position, text in candidates.items():
            numbers = self.number_reader.parse_bare(text)
            if numbers is not None and len(numbers):
                parsed[position] = numbers
        return parsed

    def _to_block(self, columns: CellsByColumn, is_whole: bool) -> Block:
        """Turn the next rows' cells into raw rows, with their labels, ids and other text."""
        if self.matches is None:
            self.matches = self._guess_table(columns)
        raw_rows = self._convert_features(columns, self.matches, is_whole)
        is_first_block = self.n_rows_read == 0
        self.n_rows_read += self._count_rows(columns)

        roles = self.roles
        text_columns = {roles.label, roles.group, self.free_text_column}
        texts: dict[int | None, list[str]] = {
            position: parsing.as_text(columns[position]).to_pylist()
            for position in text_columns
            if position is not None
        }
        ids = None
        if roles.id:
            ids = parsing.joined_text([columns[position] for position in roles.id]).to_pylist()

        return Block(
            rows=raw_rows.values,
            schema=self._schema(),
            labels=texts.get(roles.label),
            has_declared_labels=roles.label in self.source.nominal_columns,
            ids=ids,
            notes=self.source.notes if is_first_block else (),
            unseen=raw_rows.unseen,
            texts=texts.get(self.free_text_column),
            groups=texts.get(roles.group),
            copied_columns={
                roles.names[position]: parsing.as_written(columns[position]).to_pylist()
                for position in roles.keep
            },
        )

    def _convert_features(
        self, columns: CellsByColumn, matches: list[ColumnMatch], is_whole: bool
    ) -> _RawRows:
        """Convert every column before any error is raised, so that one message names them all."""
        parts = []
        unseen = {}
        width = 0
        for match in matches:
            try:
                converted = self.converter.convert(match.column, _matched_cells(columns, match))
            except CellError as error:
                self.cell_errors.setdefault(match.position, error)
                continue
            parts.append(converted.values)
            for row, text in converted.unseen.items():
                unseen[row, width] = text
            width += len(match.column.features)

        if self.cell_errors:
            raise ValueError(self._describe_cell_errors())
        n_rows = self._count_rows(columns)
        self._check_size(n_rows, width, is_whole)
        return _RawRows(side_by_side(parts, n_rows), unseen)

    def _schema(self) -> Schema:
        """Describe the raw rows, and how the table named and spelled what is in them."""
        names = self.roles.names
        id_names = [names[position] or "id" for position in self.roles.id]
        label = self.roles.label
        return replace(
            Schema.of_table(self.table, id_column=",".join(id_names) or None),
            decimal_comma=self.number_reader.decimal == ",",
            label_column=None if label is None else names[label],
        )

    def _guess_table(self, columns: CellsByColumn) -> list[ColumnMatch]:
        """Judge the kind of every column, and return those that give features."""
        table = {}
        for position in self.roles.schema_columns:
            try:
                table[position] = self._guess_column(position, columns)
            except CellError as error:
                self.cell_errors[position] = error
        self.table = tuple(table.values())

        if not self.roles.id and not self.source.in_memory:
            self.roles.id = _text_id_columns(table, columns)[:1]
        free_text = (i for i, column in table.items() if column.reason == guessing.FREE_TEXT)
        self.free_text_column = next(free_text, None)

        matches = [ColumnMatch(column, i) for i, column in table.items() if column.features]
        for match in matches:
            # New rows are matched by name, and this refuses a name that two columns share.
            self.roles.names.get(match.column.name)
        if not matches and not self.cell_errors:
            reasons = "; ".join(f"{column.name!r} is {column.reason}" for column in self.table[:20])
            raise ValueError(
                f"{self.source.title} has no feature columns: {reasons}. To keep one, name it in "
                "--data.kinds"
            )
        return matches

    def _guess_column(self, position: int, columns: CellsByColumn) -> Column:
        """Describe one column by its role, the kind that the user chose, or its cells."""
        name = self.roles.names[position]
        if position in self.roles.excluded and position not in self.feature_columns:
            return guessing.left_out(name, self.roles.excluded[position])

        kind = self.roles.kinds.get(position)
        if self.layout.schema:  # The model was trained on an array, and takes only numbers.
            kind = "number"
        if kind is None and position in self.source.nominal_columns:
            return guessing.declared_category(name, columns[position])
        column = guessing.guess_column(name, columns[position], self.number_reader, kind)
        if column.reason == guessing.COUNTER and self.layout.is_recording:
            return Column(name)  # In a recording, a column that counts up is a meter's reading.
        return column

    def _describe_cell_errors(self) -> str:
        """Write one message that names the first bad cell of each column."""
        names = self.roles.names
        positions = sorted(self.cell_errors)
        lines = []
        for position in positions[:_MOST_ERRORS_EXPLAINED]:
            error = self.cell_errors[position]
            location = self.source.locate_row(self.n_rows_read + error.row)
            lines.append(f"{location}, column {names[position]!r}: {error}{self._advice_on(error)}")
        if len(lines) == 1:
            return f"{self.source.title}, {lines[0]}"

        unexplained = [repr(names[position]) for position in positions[_MOST_ERRORS_EXPLAINED:]]
        if unexplained:
            lines.append(f"and {', '.join(unexplained)}")
        heading = f"{self.source.title} has problems in {len(positions)} columns:"
        return "\n  ".join([heading, *lines])

    def _advice_on(self, error: CellError) -> str:
        """The ways round a word among numbers. No option helps once the columns are set."""
        if not isinstance(error, parsing.WordAmongNumbers):
            return ""
        advice = "; correct or empty the cell"
        if self.layout.schema is not None:
            return advice
        advice += ", or name the column in --data.ignore"
        if self.layout.is_recording or self.layout.sequences:  # These have no categories.
            return advice
        return f"{advice}, or as a category in --data.kinds"


def _text_id_columns(table: dict[int, Column], columns: CellsByColumn) -> list[int]:
    """Return the columns of text that were left out as ids, and so can name the rows."""
    return [
        position
        for position, column in table.items()
        if column.reason in (NAMED_ID, guessing.DISTINCT_ID)
        and position in columns
        and pa.types.is_string(columns[position].type)
    ]


def _matched_cells(columns: CellsByColumn, match: ColumnMatch) -> Cells:
    """Return the cells for one of a model's columns: a whole column, or one entry of its lists."""
    cells = columns[match.position]
    if match.entry is None:
        return cells

    complaint = f"the model needs a list that holds {match.column.name}"
    if not parsing.is_vector(cells.type):
        raise CellError(0, complaint)
    is_too_short = pc.list_value_length(cells).to_numpy() <= match.entry
    if is_too_short.any():
        raise CellError(is_too_short.argmax(), complaint)
    return pc.list_element(cells, match.entry)


def _count_entries(cells: Cells) -> int:
    """Return the mean number of values in a cell, which is 1 unless the cells are vectors."""
    if not parsing.is_vector(cells.type):
        return 1
    return len(pc.list_flatten(cells)) // max(1, len(cells))


def _concatenate(batches: list[Cells], decimal: str) -> Cells:
    """Join one column's batches, of which some may be numbers already and others text."""
    if len({batch.type for batch in batches}) > 1:
        try:
            tables = [pa.table([batch], names=[""]) for batch in batches]
            return pa.concat_tables(tables, promote_options="permissive").column(0)
        except pa.ArrowException:  # The types have no common one but text.
            batches = [_as_text_with_decimal(batch, decimal) for batch in batches]
    chunks = [chunk for batch in batches for chunk in batch.chunks]
    return pa.chunked_array(chunks, batches[0].type)


def _as_text_with_decimal(cells: Cells, decimal: str) -> Cells:
    """Spell the cells, giving numbers that were parsed already the file's decimal mark again."""
    text = parsing.as_text(cells)
    if parsing.is_number(cells.type):
        return pc.replace_substring(text, ".", decimal)
    return text

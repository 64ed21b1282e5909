"""CSV and its relatives. We find the dialect and the header, and pyarrow parses the rows.

pyarrow is fast, but cannot read uneven rows, spaces that align columns or precede a quote, or
cells of several lines. From the first block with any of these, Python's csv module takes over.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from cdl_lightning.reading.columns.parsing import Cells, as_mask, as_text, may_contain
from cdl_lightning.reading.dialect import (
    OpenQuote,
    detect_dialect,
    detect_word_vectors,
    first_records,
    split_records,
)
from cdl_lightning.reading.header import Header, Record, find_header, usual_width
from cdl_lightning.reading.layout import Layout, default_names, normalise_name
from cdl_lightning.reading.source import Batch, Source
from cdl_lightning.reading.text import MAX_LINE_LENGTH, TextFile

# The number of cells in a block for pyarrow. A block of Python's strings has a quarter as many.
_BLOCK_CELLS = 2**20
# The length that is assumed for a cell, to turn a number of cells into one of characters.
_CHARACTERS_PER_CELL = 8
_MOST_BLOCK_CHARACTERS = 2**26


class DelimitedTable(Source):
    """A text file whose cells are separated by commas, semicolons, tabs, bars or spaces."""

    options = frozenset({"header", "encoding"})

    def __init__(self, file: TextFile, layout: Layout) -> None:
        self.file = file
        self.title = str(file.path)

        word_vectors = None
        if not _is_known_to_have_header(file, layout):
            word_vectors = detect_word_vectors(file.head)
        if word_vectors is not None:
            self.dialect = word_vectors.dialect
            self.index_columns = [0]
            self.may_have_totals = False  # "total" is a word like any other.
            header = Header(names=None, first_data_line=word_vectors.first_data_line)
            width = word_vectors.width
        else:
            self.dialect = detect_dialect(file.head)
            records = first_records(file.head, self.dialect)
            header = find_header(self.title, records, layout)
            width = usual_width([record.cells for record in records])
            if header.names and self._has_row_names(header, records):
                header.names.insert(0, "")

        self.names = header.names or default_names(width)
        self.headerless = header.names is None
        self.first_data_line = header.first_data_line
        self.notes = file.notes + header.notes
        if self.dialect.separator == ";":  # Semicolons often go with decimal commas.
            self.usual_decimal = None

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        is_aligned_with_spaces = self.dialect.separator == " " and self.dialect.has_quoting
        if is_aligned_with_spaces:
            yield from self._python_batches(columns, first_row=0)
            return

        n_rows_read = 0
        for text in self._text_blocks():
            table = self._parse_with_arrow(text)
            if table is None:
                yield from self._python_batches(columns, first_row=n_rows_read)
                return
            n_rows_read += len(table)
            yield [table.column(position) for position in columns]

    def locate_row(self, row: int) -> str:
        record = next(islice(self._data_records(), row, None))
        return f"line {record.line}"

    def _has_row_names(self, header: Header, records: list[Record]) -> bool:
        """Whether each row starts with a name that has no place in the header, as R writes them."""
        rows = [record.cells for record in records if record.line >= header.first_data_line]
        n_names = len(header.names or ())
        has_extra_cell = all(len(row) == n_names + 1 for row in rows)
        fills_last_cell = any(row[-1] for row in rows)  # Or else lines only end with a separator.
        first_cells_differ = len({row[0] for row in rows}) == len(rows)

        header_line = self.file.head[header.first_data_line - 2]
        is_in_style_of_r = self.dialect.separator in " \t" or header_line.startswith('"')
        return has_extra_cell and fills_last_cell and first_cells_differ and is_in_style_of_r

    def _text_blocks(self) -> Iterator[str]:
        """Yield the text below the header, in blocks of whole lines."""
        # Up to a limit, the blocks of a wide table have about as many rows as columns.
        square_block = min(_MOST_BLOCK_CHARACTERS, _CHARACTERS_PER_CELL * len(self.names) ** 2)
        block_characters = max(_CHARACTERS_PER_CELL * _BLOCK_CELLS, square_block)
        with self.file.open() as file:
            for _ in range(self.first_data_line - 1):
                file.readline()
            while text := file.read(block_characters):
                yield text + file.readline(MAX_LINE_LENGTH)

    def _parse_with_arrow(self, text: str) -> pa.Table | None:
        """Parse a block into columns of text, or return None if it needs Python's csv module."""
        if "\0" in text:
            return None
        has_quotes = self.dialect.has_quoting and '"' in text
        width = len(self.names)
        try:
            table = _read_csv(text, self.dialect.separator, width, has_quotes)
        except pa.ArrowInvalid:
            return None

        all_columns = table.columns
        columns = all_columns[:width]
        has_surplus_cells = any(cells.null_count < len(cells) for cells in all_columns[width:])
        if len(columns) < width or has_surplus_cells:
            return None
        if has_quotes and self._may_have_misread_quotes(text, columns):
            return None
        return _drop_blank_rows(table, columns)

    def _may_have_misread_quotes(self, text: str, columns: list[Cells]) -> bool:
        """Whether a cell spans lines, or kept its quotes because a space preceded them."""
        if any(may_contain(cells, b"\n", b"\r") for cells in columns):
            return True
        kept_quotes = any(may_contain(cells, b'"') for cells in columns)
        return kept_quotes and f'{self.dialect.separator} "' in text

    def _python_batches(self, columns: Sequence[int], first_row: int) -> Iterator[Batch]:
        """Read the data rows from ``first_row`` on with Python's csv module."""
        records = islice(self._data_records(), first_row, None)
        block_rows = max(1, _BLOCK_CELLS // 4 // len(self.names))
        while block := list(islice(records, block_rows)):
            self._refuse_uneven_rows(block)
            rows = [record.cells for record in block]
            yield [pa.chunked_array([[row[i] for row in rows]], pa.string()) for i in columns]

    def _refuse_uneven_rows(self, records: list[Record]) -> None:
        """Refuse a row with too few cells, or with values beyond the last column."""
        width = len(self.names)
        for line, cells in records:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise ValueError(
                    f"{self.title}, line {line}: {len(cells)} cells where the header has {width}; "
                    f"mend or remove it, and quote cells holding {self.dialect.separator!r}"
                )

    def _data_records(self) -> Iterator[Record]:
        """Yield the rows below the header that are not blank."""
        try:
            for record in split_records(self.file.lines(), self.dialect, strict=True):
                if record.line >= self.first_data_line:
                    yield record
        except OpenQuote as error:
            message = f"{self.title}, line {error.line}: a quote is left open ({error})"
            raise ValueError(message) from error


def _is_known_to_have_header(file: TextFile, layout: Layout) -> bool:
    """Whether the user said so, or a word of the first line is one of the expected names."""
    if layout.header:
        return True
    if not file.head:
        return False
    first_words = file.head[0].split()
    return not layout.expected_names.isdisjoint(map(normalise_name, first_words))


def _read_csv(text: str, separator: str, width: int, has_quotes: bool) -> pa.Table:
    """Parse lines with pyarrow. The first ``width`` columns stay text, with null for ""."""
    return arrow_csv.read_csv(
        pa.BufferReader(text.encode()),
        read_options=arrow_csv.ReadOptions(
            autogenerate_column_names=True,
            block_size=max(2**20, 2048 * width),  # pyarrow's own blocks must each hold a whole row.
        ),
        parse_options=arrow_csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if has_quotes else False,
        ),
        convert_options=arrow_csv.ConvertOptions(
            column_types={f"f{position}": pa.string() for position in range(width)},
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _drop_blank_rows(table: pa.Table, columns: list[Cells]) -> pa.Table:
    """Drop the rows that are blank in all ``columns``. Usually the first shows that none is."""
    is_blank = np.ones(len(table), bool)
    for cells in columns:
        is_blank &= as_mask(pc.equal(as_text(cells), ""))
        if not is_blank.any():
            return table
    return table.filter(~is_blank)

"""``cdl atoms``: for each atom of a saved model, the rows of a file that use it most strongly."""

import sys
from argparse import Namespace
from pathlib import Path

from cdl_lightning.base import checks
from cdl_lightning.cli.encode import load_model_of_codes
from cdl_lightning.cli.new_rows import checked_blocks, ids_or_row_numbers
from cdl_lightning.cli.tables import Line, write_answers
from cdl_lightning.data.schema import Schema
from cdl_lightning.jobs.features.report import Strongest, meanings_table
from cdl_lightning.model.model import Model
from cdl_lightning.reading.columns.guessing import FREE_TEXT
from cdl_lightning.report.summary import write_page

_ROWS_PER_BLOCK = 2**16


def atoms(options: Namespace) -> None:
    """Write a table of the atoms, or an HTML page, on which images are shown as pictures."""
    model = load_model_of_codes(options.model)
    n_top_rows = checks.whole("--top", options.top)
    is_page = options.out is not None and options.out.suffix.lower() in (".html", ".htm")
    shows_images = is_page and bool(model.schema.image_shape) and not options.text
    # The column whose text stands for a row is read as if it held the ids.
    options.id = options.text or options.id or _first_text_column(model.schema)

    strongest = _find_strongest_rows(model, options, n_top_rows, shows_images)
    if is_page:
        title = f"The atoms in {Path(options.data).name}"
        write_page(options.out, title, meanings_table(strongest.ranked(), model.schema))
        print(f"Wrote {options.out}", file=sys.stderr)
    else:
        write_answers(options.out, _table_lines(strongest, n_top_rows))


def _first_text_column(schema: Schema) -> str | None:
    """The name of the first column that training left out as free text, if there was one."""
    for column in schema.table or ():
        if column.reason == FREE_TEXT:
            return column.name
    return None


def _find_strongest_rows(
    model: Model, options: Namespace, n_top_rows: int, shows_images: bool
) -> Strongest:
    """Code the whole file, and keep the pixels or else the ids of each atom's strongest rows."""
    strongest = Strongest(len(model.codebook.weight), n_top_rows)
    for block in checked_blocks(model, options, _ROWS_PER_BLOCK):
        if options.text and not block.ids:
            raise ValueError(f"{options.data} is an array, and has no column for --text")
        examples = block.rows if shows_images else ids_or_row_numbers(block, strongest.n_rows)
        strongest.add(model.encode(block), examples)
    return strongest


def _table_lines(strongest: Strongest, n_top_rows: int) -> list[Line]:
    """The header, and a line for each atom, the most used first."""
    example_names = [f"strongest_{rank}" for rank in range(1, n_top_rows + 1)]
    lines: list[Line] = [("atom", "share_of_rows", *example_names)]
    for atom, share, examples in strongest.ranked():
        empty_cells = [""] * (n_top_rows - len(examples))
        lines.append((atom, round(share, 4), *map(str, examples), *empty_cells))
    return lines

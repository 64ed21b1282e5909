"""``cdl atoms``: what each atom stands for."""

import sys
from argparse import Namespace
from pathlib import Path

from cdl_lightning.base import checks
from cdl_lightning.base.files import output_file
from cdl_lightning.cli.apply import checked_blocks
from cdl_lightning.cli.tables import write_answers
from cdl_lightning.jobs.features.report import Strongest, meanings_table
from cdl_lightning.model import storage
from cdl_lightning.reading.columns.guessing import FREE_TEXT
from cdl_lightning.report.shell import write_page


def atoms(options: Namespace) -> None:
    with output_file(options.out, options.overwrite, Path(options.data)):
        model, top = storage.load(options.model), checks.whole("--top", options.top)
        is_page = options.out and options.out.suffix.lower() in (".html", ".htm")
        pictured = is_page and model.schema.image_shape and not options.text
        texts = (column.name for column in model.schema.table or () if column.reason == FREE_TEXT)
        options.id = options.text or options.id or next(texts, None)
        strongest = Strongest(len(model.dictionary.weight), top)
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
        write_answers(options.out, [header, *lines])

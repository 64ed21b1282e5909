"""Weka's ARFF, in which the header declares each column's kind."""

from __future__ import annotations

import io
import re

from cdl_lightning.reading.columns.cells import from_values
from cdl_lightning.reading.source import Loaded
from cdl_lightning.reading.text import TextFile

# liac-arff reads text, sparse rows and any alphabet, which SciPy's reader does not, but no dates.
_DATE = re.compile(r"""^(\s*@attribute\s+(?:'.*?'|".*?"|\S+)\s+)date\b.*""", re.IGNORECASE)


def read_arff(file: TextFile) -> Loaded:
    import arff

    lines = (_DATE.sub(r"\1string", line.rstrip()) for line in file.lines())
    try:
        content = arff.load(io.StringIO("\n".join(lines)))
    except arff.ArffException as error:
        raise ValueError(f"{file.path} cannot be read as ARFF: {error}") from error
    names, columns = [], []
    for c, (name, kind) in enumerate(content["attributes"]):
        cells = from_values([row[c] for row in content["data"]])
        names.append(name)
        columns.append(
            cells.cast("string").dictionary_encode() if isinstance(kind, list) else cells
        )
    table = Loaded(str(file.path), names, columns)
    table.notes = file.notes
    return table

"""The columns that a user left out of the features, in the small form that a report shows."""

from contextlib import suppress

import numpy as np

from cdl_lightning.data.schema import IgnoredColumn
from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader

MOST_COLUMNS = 8
"""Only so many of the ignored columns are read."""
_MOST_LEVELS = 20


def summarise(name: str, cells: Cells, decimal: str | None) -> IgnoredColumn | None:
    """The column as numbers, or as a few levels. None if it is neither, as free text is."""
    if parsing.is_number(cells.type) or parsing.is_text(cells.type):
        with suppress(CellError):
            return IgnoredColumn(name, NumberReader(decimal)(cells).to_numpy())
    if parsing.is_vector(cells.type):
        return None
    texts, inverse = parsing.distinct(cells)
    if len(texts) > _MOST_LEVELS:
        return None
    values = np.where(parsing.is_missing(texts)[inverse], np.nan, inverse)
    return IgnoredColumn(name, values, levels=tuple(texts.to_pylist()))

"""Taking the times out of a data frame."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from cdl_lightning.reading.columns.dates import are_dates
from cdl_lightning.reading.columns.parsing import Cells, joined_text
from cdl_lightning.reading.layout import Layout, Names
from cdl_lightning.reading.source import Frame


class Values(Sequence):
    """Arrow's cells as Python's values, one at a time."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, at: Any) -> Any:
        return Values(self.cells[at]) if isinstance(at, slice) else self.cells[int(at)].as_py()


class Timed(NamedTuple):
    rest: Any
    """The frame without them."""
    name: str | None = None
    cells: Cells | None = None
    values: Sequence[Any] | None = None
    """The frame's own objects."""


def split_times(x: Any, name: str | None) -> Timed:
    """The column or index of this name; with no name, an index or the only column of times."""
    frame = Frame(x, [str(column) for column in getattr(x, "column_names", x.columns)], Layout())
    names, index = Names("x", frame.names), getattr(x, "index", None)
    if name is not None and (place := names.get(name)) is not None:
        places = [place]
    elif name is not None and len(several := names.split(name)) > 1:
        places = [names.require(part, "the times") for part in several]
    elif index is not None and hasattr(index, "to_timestamp"):
        return Timed(x, None, pa.chunked_array([pa.array(index.to_timestamp())]), index)
    elif index is not None and (_holds_times(index) or (name and name == index.name)):
        return Timed(x, index.name, pa.chunked_array([pa.array(index)]), index)
    elif name is not None:
        raise names.absence([name], "the times")
    else:
        columns = enumerate(next(frame.batches(range(len(frame.names)))))
        places = [place for place, cells in columns if pa.types.is_temporal(cells.type)]
    if len(places) > 1 and name is None:
        listed = " and ".join(repr(frame.names[place]) for place in places)
        raise ValueError(f'x has times in {listed}: choose with time=, or time="Date,Time"')
    if not places:
        return Timed(x)
    found, name = next(frame.batches(places)), ",".join(frame.names[place] for place in places)
    cells = joined_text(found) if len(found) > 1 else found[0]
    others = [place for place in range(len(frame.names)) if place not in places]
    if index is None:
        return Timed(frame.x.select(others), name, cells, Values(cells))
    values = Values(cells) if len(found) > 1 else x.iloc[:, places[0]].array
    return Timed(x.iloc[:, others], name, cells, values)


def _holds_times(index: Any) -> bool:
    if index.dtype.kind != "O" or not len(index):
        return index.dtype.kind in "mMf"
    return bool(are_dates(pa.array(map(str, index[:20]))).all())

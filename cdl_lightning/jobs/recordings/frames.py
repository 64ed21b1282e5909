"""Finding the times in a pandas, polars or Arrow frame."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, overload

import pyarrow as pa

from cdl_lightning.jobs.recordings.recording import WrittenTime
from cdl_lightning.reading.columns.dates import are_dates
from cdl_lightning.reading.columns.parsing import Cells, joined_text
from cdl_lightning.reading.layout import Layout, Names
from cdl_lightning.reading.source import Frame

if TYPE_CHECKING:
    import pandas as pd

# An index of objects holds times if so many of its first labels are dates.
_LABELS_TO_TELL_DATES = 20


class TimeColumn(NamedTuple):
    name: str | None
    cells: Cells
    written_times: Sequence[WrittenTime]
    """The same times as the frame's own objects, in which answers are given."""


class SplitFrame(NamedTuple):
    other_columns: "pd.DataFrame | pa.Table"
    time_column: TimeColumn | None


def split_off_times(x: "pd.DataFrame | pa.Table", name: str | None) -> SplitFrame:
    """Separate a frame's times, if it has any, from its other columns.

    They are the first of these that exists: the columns that ``name`` names, an index of times or
    of that name, and the only column whose type is a time.
    """
    column_names = x.column_names if isinstance(x, pa.Table | pa.RecordBatch) else x.columns
    frame = Frame(x, [str(column) for column in column_names], Layout())
    names = Names("x", frame.names)
    if name is not None:
        positions = _named_positions(names, name)
        if positions:
            return _split_at(frame, positions)

    index = getattr(x, "index", None)  # Only pandas has one.
    if index is not None:
        time_column = _times_in_index(index, name)
        if time_column is not None:
            return SplitFrame(x, time_column)
    if name is not None:
        raise names.absence([name], "the times")

    positions = _temporal_positions(frame)
    if len(positions) > 1:
        listed = " and ".join(repr(frame.names[position]) for position in positions)
        raise ValueError(f'x has times in {listed}: choose with time=, or time="Date,Time"')
    return _split_at(frame, positions) if positions else SplitFrame(x, None)


def _named_positions(names: Names, name: str) -> list[int]:
    """The position of the column ``name``, or those of several as in "Date,Time", or none."""
    position = names.get(name)
    if position is not None:
        return [position]
    parts = names.split(name)
    if len(parts) > 1:
        return [names.require(part, "the times") for part in parts]
    return []


def _temporal_positions(frame: Frame) -> list[int]:
    """The positions of the columns whose type is a date, a time or a duration."""
    columns = next(frame.batches(range(len(frame.names))))
    return [position for position, cells in enumerate(columns) if pa.types.is_temporal(cells.type)]


def _times_in_index(index: "pd.Index", name: str | None) -> TimeColumn | None:
    """A pandas index as the times, if it holds periods or times, or has the wanted ``name``."""
    import pandas as pd

    if isinstance(index, pd.PeriodIndex):
        return TimeColumn(None, pa.chunked_array([pa.array(index.to_timestamp())]), index)
    if _holds_times(index) or (name and name == index.name):
        return TimeColumn(index.name, pa.chunked_array([pa.array(index)]), index)
    return None


def _holds_times(index: "pd.Index") -> bool:
    """Durations, dates and floats are times, but whole numbers are only the rows' labels."""
    if index.dtype.kind == "O" and len(index):
        first_labels = pa.array(map(str, index[:_LABELS_TO_TELL_DATES]))
        return bool(are_dates(first_labels).all())
    return index.dtype.kind in "mMf"


def _split_at(frame: Frame, positions: list[int]) -> SplitFrame:
    """Take the times from the columns at ``positions``. The text of several is joined."""
    name = ",".join(frame.names[position] for position in positions)
    columns = next(frame.batches(positions))
    cells = joined_text(columns) if len(columns) > 1 else columns[0]
    time_column = TimeColumn(name, cells, written_times=_PythonValues(cells))

    others = [position for position in range(len(frame.names)) if position not in positions]
    if isinstance(frame.x, pa.Table):
        return SplitFrame(frame.x.select(others), time_column)
    if len(positions) == 1:  # Answers keep pandas' own objects, such as a Timestamp with its zone.
        time_column = time_column._replace(written_times=frame.x.iloc[:, positions[0]].array)
    return SplitFrame(frame.x.iloc[:, others], time_column)


class _PythonValues(Sequence[WrittenTime]):
    """Arrow's cells as Python's values, each of which is converted only when it is asked for."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    def __len__(self) -> int:
        return len(self.cells)

    @overload
    def __getitem__(self, index: int) -> WrittenTime: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[WrittenTime]: ...

    def __getitem__(self, index: int | slice) -> WrittenTime | Sequence[WrittenTime]:
        if isinstance(index, slice):
            return _PythonValues(self.cells[index])
        return self.cells[int(index)].as_py()

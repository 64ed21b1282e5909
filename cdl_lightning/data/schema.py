"""What the rows of a data set look like, and a block of them as a reader found it.

Whatever a file holds, a reader turns it into raw rows: a matrix of numbers, with NaN for a missing
entry. One column of a table can fill several columns of the raw rows, as a date does, or none.
A "place" is the index of a column of the raw rows.
"""

import calendar
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, TypeVar

from numpy import ndarray

T = TypeVar("T")
Kind = Literal["number", "category", "date", "vector", "left out"]
PlainFields = dict[str, Any]
"""The fields of a dataclass as they were parsed from JSON."""
RowSource = Any
"""Raw rows: an array, a memory map, or an object that reads or computes rows on demand.

It has a length and a ``shape`` of (n_rows, n_columns), and an array of row numbers indexes it.
"""

# In raw rows, a category's value is the position of its level; this, if training had no such level.
UNSEEN = -1
# Matches the names of columns that hold ids, such as "id", "patient_id", "UUID" and "userId".
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|uuid|guid)$)|[a-z]I[dD]$")


@dataclass(frozen=True)
class Column:
    """A column of a table, as the user gave it. Its fields are plain values, for a model file."""

    name: str
    kind: Kind = "number"
    levels: tuple[str, ...] = ()
    """A category's levels, the commonest first, each as it was most often spelled."""
    parts: tuple[str, ...] = ()
    """The calendar parts into which a date is turned, such as "year" and "weekday"."""
    size: int = 1
    """A vector's length."""
    reason: str = ""
    """Why the column is left out, or why a date's trend is."""
    order: str = ""
    """Either "dmy" or "mdy", if a date was written with the year last."""
    percent: bool = False
    """Whether a number was written with a % sign."""
    first: int = 0
    """The number that an svmlight file gives to a vector's first entry."""
    clock: str = ""
    """If a number is a duration in seconds: whether 25:11 is "h:mm" or "m:ss"."""
    stated: tuple[str, ...] = ()
    """The parts that every training date stated. They are missing in a new date that does not."""

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the columns that this one fills in the raw rows."""
        if self.kind == "left out":
            return ()
        if self.kind == "date":
            return tuple(f"{self.name} ({part})" for part in self.parts)
        if self.kind == "vector":
            return tuple(f"{self.name}[{entry}]" for entry in range(self.size))
        return (self.name,)


@dataclass(frozen=True)
class Schema:
    """What the columns of the raw rows mean, and how new data must be read to match them."""

    shape: tuple[int, ...]
    """The shape of one sample as it was given. A raw row is that sample, flattened."""
    table: tuple[Column, ...] | None = None
    """If the rows came with column names: all columns but the labels and the ids, in order."""
    id_column: str | None = None
    image_shape: tuple[int, ...] | None = None
    """If the rows are images: (height, width) or (height, width, channels)."""
    column_major: bool = False
    """Whether images were flattened column by column, as MATLAB does."""
    decimal_comma: bool = False
    """Whether training had decimal commas. A new file's 1.100 is then 1.1 only if it shows so."""
    label_column: str | None = None
    durations_in_seconds: bool = False
    """Whether a recording's typed durations counted seconds, or else the file's own unit."""
    channels: tuple[Column, ...] | None = None
    """If sequences came as tables with a row for each step: all columns but the label and id."""
    time_column: str | None = None
    """The column by which those steps were ordered."""
    time_step: float | None = None
    """Their usual interval, if they had one. New sequences are resampled to it."""
    has_file_ids: bool = False
    """Whether each sequence was a file, so that ``id_column`` is no column of a table."""
    channels_first: bool = False
    """Whether arrays of sequences come as (samples, channels, time)."""
    is_complex: bool = False
    """Whether the rows hold complex numbers."""

    @classmethod
    def of_table(cls, table: tuple[Column, ...], id_column: str | None = None) -> Self:
        """The schema of the raw rows that these columns fill."""
        n_features = sum(len(column.features) for column in table)
        return cls(shape=(n_features,), table=table, id_column=id_column)

    @classmethod
    def from_plain(cls, plain: PlainFields) -> Self:
        """The schema whose ``asdict`` was written to JSON and parsed again as ``plain``."""
        table = tuple(Column(**with_tuples(column)) for column in plain["table"] or ())
        channels = tuple(Column(**with_tuples(column)) for column in plain.get("channels") or ())
        return replace(cls(**with_tuples(plain)), table=table or None, channels=channels or None)

    @property
    def n_features(self) -> int:
        """The width of the raw rows."""
        return math.prod(self.shape)

    @cached_property
    def sources(self) -> tuple[Column, ...]:
        """For each place, the table's column that fills it; with no table, "column 0" and so on."""
        if not self.table:
            return tuple(Column(f"column {place}") for place in range(self.n_features))
        return tuple(column for column in self.table for _ in column.features)

    @cached_property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the raw rows' columns, or None if they have none."""
        names: list[str] = []
        for column in self.table or ():
            names.extend(column.features)
        return tuple(names) if names else None

    @cached_property
    def categories(self) -> dict[int, int]:
        """For each place that holds a category, its number of levels."""
        if not self.table:
            return {}
        return {
            place: len(column.levels)
            for place, column in enumerate(self.sources)
            if column.kind == "category"
        }

    @cached_property
    def calendar(self) -> dict[int, str]:
        """For each place that comes from a date, the part of the date that it holds."""
        if not self.table:
            return {}
        places = [place for place, column in enumerate(self.sources) if column.parts]
        parts = [part for column in self.table for part in column.parts]
        return dict(zip(places, parts, strict=True))

    def name_of(self, place: int) -> str | int:
        """The name of a column of the raw rows, or its number if the columns have no names."""
        if self.columns:
            return self.columns[place]
        return place

    def title_of(self, place: int) -> str:
        """The name of a column of the raw rows, or words such as "column 3" if it has none."""
        if self.columns:
            return self.columns[place]
        return self.sources[place].name

    def shape_of(self, width: int) -> tuple[int, ...]:
        """The shape in which users' code gets a preprocessed row of ``width`` values.

        That is the samples' own shape, unless preprocessing has changed the width.
        """
        if width == self.n_features:
            return self.shape
        return (width,)


def with_tuples(plain: PlainFields) -> PlainFields:
    """The same fields, with tuples in place of the lists into which JSON turned them."""
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in plain.items()
    }


def rounded(value: float, gap: float) -> float:
    """``value``, rounded at the second significant digit of ``gap``, a difference that matters.

    >>> rounded(1234.5678, gap=3.0)
    1234.6
    """
    if not 0 < gap < math.inf:
        return value
    n_decimals = 1 - math.floor(math.log10(gap))
    return round(value, n_decimals) + 0.0  # The addition turns -0.0 into 0.0.


def in_words(schema: Schema, place: int, value: float) -> float | str:
    """A raw ``value`` at this ``place`` as a person would write it, such as a level or "Monday"."""
    column = schema.sources[place]
    if column.kind == "category":
        level = round(value)
        if 0 <= level < len(column.levels):
            return column.levels[level]
        return "a rare value"
    if column.kind != "date":
        return value

    part = schema.calendar.get(place)
    if part == "weekday":
        return calendar.day_name[min(max(round(value), 0), 6)]
    if part == "month":
        return calendar.month_name[min(max(round(value), 1), 12)]
    return float(round(value))


class RowTimes(NamedTuple):
    """A column that may say when each row was recorded."""

    values: ndarray
    """Floats that rise with time, with NaN where it is unknown."""
    are_dates: bool
    """If not, they are numbers under a name such as "time", which may also be a duration."""


class IgnoredColumn(NamedTuple):
    """A column that is no feature, but that a report may show."""

    name: str
    values: ndarray
    """Each row's number, or that of its level. NaN where it is missing."""
    levels: tuple[str, ...] = ()
    """Empty for a column of numbers."""


@dataclass(frozen=True, eq=False)
class Block:
    """Rows as a reader found them: all of a file, or a part of it."""

    rows: RowSource
    schema: Schema
    labels: Any = None
    """None, or a label for each row, in whatever container the user or the reader had them."""
    ids: Sequence[str] | None = None
    notes: tuple[str, ...] = ()
    """What the reader assumed, and how new rows differ from training, for the run to say."""
    unseen: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """The text of each raw cell (row, place) that holds an unseen level."""
    texts: Sequence[str] | None = None
    """In training, the first column of free text, by which the report shows rows."""
    groups: Sequence[str] | None = None
    """The cells of the column ``Layout.group``; "" where a cell is empty."""
    copied_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The text of the columns ``Layout.keep``."""
    times: tuple[RowTimes, ...] = ()
    """In training, the columns by which the splitter looks for a time order."""
    weights: ndarray | None = None
    """In training, each row's positive weight, if the file has weights."""
    ignored: tuple[IgnoredColumn, ...] = ()
    """In training, some of the columns ``Layout.ignore``."""
    has_declared_labels: bool = False
    """Whether the file declares its classes, so that even "?" or "NA" is one."""

    def times_at(self, index: ndarray) -> tuple[RowTimes, ...]:
        """The ``times`` of only the rows with these numbers."""
        return tuple(times._replace(values=times.values[index]) for times in self.times)

    def part(self, index: ndarray) -> Self:
        """A block of only the rows with these numbers, with their labels, ids and other cells."""
        numbers = index.tolist()

        def select(cells: Sequence[T] | None) -> list[T] | None:
            if cells is None:
                return None
            return [cells[number] for number in numbers]

        return replace(
            self,
            rows=self.rows[index],
            labels=select(self.labels),
            ids=select(self.ids),
            unseen=self._unseen_in(numbers),
            texts=select(self.texts),
            groups=select(self.groups),
            times=self.times_at(index),
            ignored=tuple(column._replace(values=column.values[index]) for column in self.ignored),
            weights=None if self.weights is None else self.weights[index],
            copied_columns={
                name: [cells[number] for number in numbers]
                for name, cells in self.copied_columns.items()
            },
        )

    def _unseen_in(self, numbers: list[int]) -> dict[tuple[int, int], str]:
        """The unseen levels in the rows with these ``numbers``, with the rows numbered anew."""
        if not self.unseen:
            return {}
        new_number = {row: position for position, row in enumerate(numbers)}
        return {
            (new_number[row], place): text
            for (row, place), text in self.unseen.items()
            if row in new_number
        }

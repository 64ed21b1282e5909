"""What the rows of a data set look like, and a block of them as a reader found it."""

import calendar
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from numpy import ndarray

Kind = Literal["number", "category", "date", "vector", "left out"]
# In raw rows, a category's value is the position of its level; this, if training had no such level.
UNSEEN = -1
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|uuid|guid)$)|[a-z]I[dD]$")


@dataclass(frozen=True)
class Column:
    """One of a table's own columns. Its fields are plain values, which a model file holds."""

    name: str
    kind: Kind = "number"
    levels: tuple[str, ...] = ()
    """A category's, the commonest first, each as it was most often spelled."""
    parts: tuple[str, ...] = ()
    """The calendar parts that a date gives."""
    size: int = 1
    """A vector's length."""
    reason: str = ""
    """Why it is left out, or why a date's trend is."""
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
        """The names of the raw rows' columns that it fills."""
        if self.kind == "date":
            return tuple(f"{self.name} ({part})" for part in self.parts)
        if self.kind == "vector":
            return tuple(f"{self.name}[{place}]" for place in range(self.size))
        return () if self.kind == "left out" else (self.name,)


@dataclass(frozen=True)
class Schema:
    """Raw rows are flat arrays of numbers; ``shape`` is that of one sample as it was given."""

    shape: tuple[int, ...]
    table: tuple[Column, ...] | None = None
    """If the rows came with column names: all columns but the labels and the ids, in order."""
    id_column: str | None = None
    image_shape: tuple[int, ...] | None = None
    column_major: bool = False
    """Whether images were flattened column by column, as MATLAB does."""
    decimal_comma: bool = False
    """If training had one, a new file's 1.100 is not taken to be 1.1 unless the file shows so."""
    label_column: str | None = None
    durations_in_seconds: bool = False
    """Whether a recording's typed durations counted seconds, or else the file's own unit."""

    @classmethod
    def of_table(cls, table: tuple[Column, ...], id_column: str | None = None) -> Self:
        return cls((sum(len(column.features) for column in table),), table, id_column)

    @property
    def n_features(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def sources(self) -> tuple[Column, ...]:
        """For each column of the raw rows, the table's column that fills it."""
        table = self.table or (Column(f"column {i}") for i in range(self.n_features))
        return tuple(column for column in table for _ in column.features)

    @cached_property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the raw rows' columns."""
        return tuple(name for column in self.table or () for name in column.features) or None

    @cached_property
    def categories(self) -> dict[int, int]:
        """For each column of the raw rows that is a category, its number of levels."""
        sources = enumerate(self.sources if self.table else ())
        return {place: len(c.levels) for place, c in sources if c.kind == "category"}

    @cached_property
    def calendar(self) -> dict[int, str]:
        """For each column of the raw rows that comes from a date, which part of it."""
        dates = [place for place, c in enumerate(self.sources if self.table else ()) if c.parts]
        return dict(zip(dates, (part for c in self.table or () for part in c.parts), strict=True))

    def name_of(self, place: int) -> str | int:
        """That of a column of the raw rows; with no names, its number."""
        return self.columns[place] if self.columns else place

    def title_of(self, place: int) -> str:
        """The same in words, such as "column 3"."""
        return self.columns[place] if self.columns else self.sources[place].name

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """The inverse of ``asdict``, by way of JSON."""
        table = tuple(Column(**with_tuples(column)) for column in plain["table"] or ())
        return replace(cls(**with_tuples(plain)), table=table or None)

    def shape_of(self, width: int) -> tuple[int, ...]:
        """The shape in which users' code gets a preprocessed row of ``width`` values."""
        return self.shape if width == self.n_features else (width,)


def with_tuples(plain: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in plain.items()}


def rounded(value: float, gap: float) -> float:
    """To two digits of ``gap``, the size of difference that matters."""
    return round(value, 1 - math.floor(math.log10(gap))) + 0.0 if 0 < gap < math.inf else value


def in_words(schema: Schema, place: int, value: float) -> float | str:
    """A raw value as the table would hold it."""
    column, part = schema.sources[place], schema.calendar.get(place)
    if column.kind == "category":
        is_known = 0 <= round(value) < len(column.levels)
        return column.levels[round(value)] if is_known else "a rare value"
    if column.kind != "date":
        return value
    if part == "weekday":
        return calendar.day_name[min(max(round(value), 0), 6)]
    if part == "month":
        return calendar.month_name[min(max(round(value), 1), 12)]
    return float(round(value))


@dataclass(frozen=True, eq=False)
class Block:
    """Rows as a reader found them: all of a file, or a part of it."""

    rows: Any
    schema: Schema
    labels: Any = None
    ids: Sequence[str] | None = None
    notes: tuple[str, ...] = ()
    """What the reader assumed, and how new rows differ from training, for the run to say."""
    unseen: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """The text of each raw cell (row, column) that holds an unseen level."""
    texts: Sequence[str] | None = None
    """In training, the first column of free text, by which the report shows rows."""
    groups: Sequence[str] | None = None
    """The cells of the column ``Layout.group``; "" where a cell is empty."""
    kept: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The text of the columns ``Layout.keep``."""

    def part(self, index: ndarray) -> Self:
        """The rows of these numbers."""
        numbers = index.tolist()

        def own(cells: Any) -> Any:
            return None if cells is None else [cells[number] for number in numbers]

        places = {row: place for place, row in enumerate(numbers)} if self.unseen else {}
        return replace(
            self,
            **{name: own(getattr(self, name)) for name in ("labels", "ids", "texts", "groups")},
            rows=self.rows[index],
            unseen={(places[r], c): text for (r, c), text in self.unseen.items() if r in places},
            kept={name: own(cells) for name, cells in self.kept.items()},
        )

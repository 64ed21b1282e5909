"""A recording's times: finding them in a frame, and reading them as numbers, or seconds."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.reading.columns import dates, parsing
from cdl_lightning.reading.columns.dates import are_dates
from cdl_lightning.reading.columns.parsing import CellError, Cells, as_text, is_text, joined_text
from cdl_lightning.reading.layout import Layout, Names
from cdl_lightning.reading.source import Frame

_ISO = tuple(pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC"))
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def read_times(parts: Iterable[Cells], decimal: str | None, near: float | None) -> ndarray:
    """Other spellings than ISO's are read at the end, when all rows can show day from month."""
    found = [cells if (times := _plain(cells)) is None else times for cells in parts]
    spelled = [number for number, part in enumerate(found) if not isinstance(part, ndarray)]
    firsts = np.cumsum([0, *map(len, found)])
    if spelled:
        text = pa.chunked_array([c for number in spelled for c in as_text(found[number]).chunks])
        try:
            times = _spelled(text, decimal, near)
        except CellError as error:
            raise CellError(firsts[spelled[0]] + error.row, str(error)) from None
        for number in spelled:
            found[number], times = np.split(times, [len(found[number])])
    times = np.concatenate(found)
    if not (known := np.isfinite(times)).all():
        raise CellError(known.argmin(), "it has no time; give it one, or remove the row")
    return times


def _plain(cells: Cells) -> ndarray | None:
    if len(cells) and re.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?", first := str(cells[0].as_py())):
        with suppress(pa.ArrowException):  # Digits alone, such as 20241231.
            form = "%Y%m%d%H%M%S"[: len(first) - 2]
            cells = pc.strptime(as_text(cells), form, "s")
    kinds = [pa.float64()]
    if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
        kinds = [cells.type]
    elif pa.types.is_date(cells.type) or is_text(cells.type):
        kinds = [*kinds * is_text(cells.type), *_ISO]
    for kind in kinds:
        with suppress(pa.ArrowException):
            if len(cells) > 100:  # A cast that fails takes long to say so.
                cells[:1].cast(kind)
            if not hasattr(kind, "unit"):
                return cells.cast(kind, safe=False).to_numpy()
            return cells.cast(kind).cast(pa.int64()).to_numpy() / _PER_SECOND[kind.unit]
    return None


def _spelled(text: Cells, decimal: str | None, near: float | None) -> ndarray:
    top = text[:100].combine_chunks()
    if dates.are_durations(top.filter(~parsing.is_missing(top))).any():
        return dates.durations(text)[0]
    if not dates.are_dates(top).any():
        return parsing.NumberReader(decimal)(text).to_numpy()

    def in_order(order: str) -> ndarray:
        return (dates.moments(text, order)[0] - np.datetime64(0, "s")) / np.timedelta64(1, "s")

    try:
        seconds = in_order("")
    except dates.EitherOrder:
        seconds = in_order(dates.evenest_order(text))
        if near is not None and np.ptp(seconds) < 86400:  # One day is even in either order.
            seconds = min(map(in_order, ("dmy", "mdy")), key=lambda times: abs(times[0] - near))
    match = pc.extract_regex(text, r"(?::|\s\d+\.\d\d\.)\d\d[.,](?P<digits>\d+)")
    fractions = pc.binary_join_element_wise("0.", pc.struct_field(match, 0).fill_null(""), "0", "")
    return seconds + fractions.cast(pa.float64()).to_numpy()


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

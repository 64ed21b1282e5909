"""Frames whose rows are time steps: one long frame, or a frame for each sample."""

from dataclasses import replace
from typing import TYPE_CHECKING

from cdl_lightning.reading import Layout
from cdl_lightning.reading.memory import DataFrame

if TYPE_CHECKING:
    from cdl_lightning.reading.source import Source


def column_names(frame: DataFrame) -> list[object]:
    """An Arrow table keeps its cells, and not its names, in ``columns``."""
    return list(getattr(frame, "column_names", frame.columns))


def with_roles_of_index(frame: DataFrame, layout: Layout) -> Layout:
    """As in sktime, a MultiIndex's last level holds the times, and the others the id."""
    levels = _level_names(frame)
    if len(levels) < 2:
        return layout
    if layout.id is None:
        time = layout.time or levels[-1]
        return replace(layout, id=",".join(name for name in levels if name != time), time=time)
    if layout.time is None and levels[-1] not in layout.id.split(","):
        return replace(layout, time=levels[-1])
    return layout


def frame_source(frame: DataFrame, layout: Layout, title: str = "x") -> "Source":
    """The frame as a table, in which the index levels that ``layout`` names are columns."""
    from cdl_lightning.reading.source import Frame

    names = [str(name) for name in column_names(frame)]
    levels = _level_names(frame)
    if levels:
        frame = frame.rename_axis(index=levels).set_axis(names, axis="columns")
    source = Frame(frame, names, layout)
    source.title = title
    return source


def _level_names(frame: DataFrame) -> list[str]:
    """The names of a pandas frame's index levels. Those that have none are numbered."""
    if not hasattr(frame, "iloc"):
        return []
    names = frame.index.names
    return [f"level_{i}" if name is None else str(name) for i, name in enumerate(names)]


def has_columns(frame: DataFrame, names: str | None) -> bool:
    """Whether the frame has the columns "a,b", and not only index levels of those names."""
    return names is not None and set(names.split(",")) <= set(column_names(frame))

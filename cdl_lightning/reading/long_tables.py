"""Recognising a long table, which has a row for each time step of each of its sequences."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from cdl_lightning.data.schema import ID_NAME, Block
from cdl_lightning.reading.layout import are_default_names, normalise_name

# Normalised names such as "time", "time (s)", "time ms" and "timestamp".
_TIME_NAME = re.compile(
    r"(time ?(stamp|step|point)?s?|date ?time|date)( ?[(\[].*| (s|ms|us|ns|sec|seconds|idx|index))?"
)
# These count only in lower case, since T is as often a temperature.
_SHORT_TIME_NAMES = ("t", "step")
# So many numbered columns are time steps, while fewer may be channels.
_FEWEST_NUMBERED_STEPS = 16
# A column may name sequences if its values have on average at least so many rows.
_FEWEST_ROWS_PER_SEQUENCE = 5


def find_time_column(names: Iterable[str]) -> str | None:
    """The column whose name says that it holds times. A "Date" and a "Time" give "Date,Time"."""
    found = [
        name
        for name in names
        if name in _SHORT_TIME_NAMES or _TIME_NAME.fullmatch(normalise_name(name))
    ]
    by_normal_name = {normalise_name(name): name for name in found}
    if {"date", "time"} <= set(by_normal_name):
        return f"{by_normal_name['date']},{by_normal_name['time']}"
    return found[0] if found else None


def seems_long(block: Block) -> bool:
    """Whether a table's rows seem to be time steps, so that no row is a sequence in itself."""
    names = list(block.schema.columns or ())
    if not names:
        return False
    used_columns = [column.name for column in block.schema.table or () if column.features]
    if find_time_column(used_columns) or any(map(ID_NAME.search, used_columns)):
        return True
    if are_numbered(names):
        if len(names) >= _FEWEST_NUMBERED_STEPS:
            return False
        if not are_default_names(names):
            return _ids_repeat(block)
    return _ids_repeat(block) or _has_column_of_sequences(block)


def notes_on_steps(block: Block) -> tuple[str, ...]:
    """For a table that is read as plain rows: a note, if it has times and one label for each id."""
    columns = [column.name for column in block.schema.table or () if column.reason != "ignored"]
    time = find_time_column(columns)
    if time is None or block.ids is None or not isinstance(block.labels, list):
        return ()
    if not _names_labelled_sequences(block.ids, block.labels):
        return ()
    return (
        f"Each row is judged alone. If the rows of one id are a sequence, give its times "
        f"({time!r}) with --data.time, and its id with --data.id.",
    )


def are_numbered(names: Sequence[str]) -> bool:
    """Whether the names differ only in their numbers, as t1, t2 and t3 do."""
    return len({re.sub(r"-?[\d.]+", "0", name) for name in names}) == 1


def _ids_repeat(block: Block) -> bool:
    """Ids that were also given as the groups are meant to repeat, and do not count."""
    if block.ids is None or block.ids == block.groups:
        return False
    return len(set(block.ids)) < len(block.ids)


def _has_column_of_sequences(block: Block) -> bool:
    """Whether some column could be the id. Without labels to tell by, only the first is tried."""
    if block.labels is None or np.shape(block.labels) != (len(block.rows),):
        first_column = block.rows[:, 0].tolist()
        return _names_labelled_sequences(first_column, [""] * len(first_column))
    labels = list(map(str, block.labels))
    columns = (np.nan_to_num(column).tolist() for column in block.rows.T)
    return any(_names_labelled_sequences(column, labels) for column in columns)


def _names_labelled_sequences(ids: Sequence[object], labels: Sequence[object]) -> bool:
    """Whether there are several ids, each with many rows and one label."""
    n_ids = len(set(ids))
    if not 1 < n_ids <= len(ids) / _FEWEST_ROWS_PER_SEQUENCE:
        return False
    return len(set(zip(ids, labels, strict=False))) == n_ids

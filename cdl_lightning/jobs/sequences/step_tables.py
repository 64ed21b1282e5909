"""Tables with a row for each time step: a long one with many sequences, or one for each sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy import ndarray

from cdl_lightning.data.schema import ID_NAME, Block, Column, Schema
from cdl_lightning.jobs.recordings.times import read_times
from cdl_lightning.jobs.sequences.blocks import block_of
from cdl_lightning.jobs.sequences.rates import TimedSequence, at_one_rate
from cdl_lightning.jobs.sequences.row_owners import RowOwners
from cdl_lightning.reading import Layout
from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.columns.guessing import COUNTER
from cdl_lightning.reading.layout import Names, list_names
from cdl_lightning.reading.long_tables import find_time_column
from cdl_lightning.reading.source import Source
from cdl_lightning.reading.tables import read_table

# Times are on a grid if every interval is this close to a whole number of the usual one.
_GRID_TOLERANCE = 0.25
# Absent steps become gaps only if that makes a sequence at most so many times as long.
_MAX_GROWTH_BY_GAPS = 4


class _Steps(NamedTuple):
    """A table's rows, in the table's order."""

    block: Block
    """Its rows hold only the channels, and its schema's ``table`` describes them."""
    times: ndarray | None
    time_column: str | None


class LongTable(NamedTuple):
    block: Block
    """A sample for each id, in the order in which the ids first appear."""
    owners: RowOwners


def read_long_table(source: Source, layout: Layout) -> LongTable:
    """Read the rows of each ``layout.id`` as one sequence."""
    steps = _read_steps(source, layout)
    rows = steps.block
    assert rows.ids is not None
    if "" in rows.ids:
        location = source.locate_row(rows.ids.index(""))
        raise ValueError(f"{source.title}, {location} has no id, so it is in no sequence")
    owners = RowOwners.of(source.title, rows.ids)
    if len(owners.ids) == len(rows.ids) > 1:
        raise ValueError(f"{source.title}: no {layout.id!r} repeats, so its rows are no time steps")
    if steps.times is None and not owners.are_contiguous:
        raise ValueError(
            f"{source.title}: the rows of one id are not together, so their order is unknown; "
            "name the column of times with --data.time (time= in Python)"
        )

    sequences = []
    for name, row_numbers in zip(owners.ids, owners.rows_of_each(), strict=True):
        title = f"{source.title}, id {name!r},"
        _refuse_repeated_times(title, steps, row_numbers)
        sequences.append(_sequence_of(title, steps, row_numbers))
    block = replace(
        _block_of_steps(sequences, steps, layout, source.title),
        ids=owners.ids,
        labels=owners.one_for_each(rows.labels, "label"),
        groups=owners.one_for_each(rows.groups, "group"),
        copied_columns={
            name: owners.one_for_each(cells, f"value of {name!r}") or []
            for name, cells in rows.copied_columns.items()
        },
    )
    return LongTable(block, owners)


def read_sample_tables(sources: Iterable[Source], layout: Layout, name: str) -> Block:
    """Read each table as one sequence. All must have the first one's channels, in any order."""
    first: _Steps | None = None
    first_names: set[str] = set()
    later_names: set[str] = set()
    sequences = []
    labels = []
    groups = []
    copied_columns: dict[str, list[str]] = {}
    for source in sources:
        if first is None:
            steps = _read_steps(source, layout)
            first = steps
            first_names = set(source.names)
        else:
            steps = _read_steps(source, layout, earlier=first.block.schema)
            later_names.update(source.names)
        n_rows = len(steps.block.rows)
        if not n_rows:
            raise ValueError(f"{source.title} has no rows")
        sequences.append(_sequence_of(source.title, steps, np.arange(n_rows)))
        owner = RowOwners([source.title], np.zeros(n_rows, int), name)
        labels += owner.one_for_each(steps.block.labels, "label") or [""]
        groups += owner.one_for_each(steps.block.groups, "group") or [""]
        for column, cells in steps.block.copied_columns.items():
            cell = owner.one_for_each(cells, f"value of {column!r}") or [""]
            copied_columns.setdefault(column, []).extend(cell)

    assert first is not None
    block = _block_of_steps(sequences, first, layout, name)
    notes = block.notes
    unused = sorted(later_names - first_names)
    if unused and layout.schema is None:
        notes += (
            f"The first table lacks these columns, which are left out: {list_names(unused)}.",
        )
    return replace(
        block,
        labels=labels if any(labels) else None,
        groups=groups if layout.group else None,
        notes=notes,
        copied_columns=copied_columns,
    )


def holds_several_sequences(source: Source, layout: Layout) -> bool:
    """Whether a table's times start again, or a column that is named like an id has several."""
    id_columns = [name for name in source.names if ID_NAME.search(name)]
    steps = _read_steps(source, replace(layout, keep=",".join(id_columns)))
    n_rows = len(steps.block.rows)
    if any(1 < len(set(cells)) < n_rows for cells in steps.block.copied_columns.values()):
        return True
    if steps.times is None:
        return False
    is_sorted = (np.diff(steps.times) >= 0).all()
    return not is_sorted and len(np.unique(steps.times)) < n_rows


def _read_steps(source: Source, layout: Layout, earlier: Schema | None = None) -> _Steps:
    """Read the channels of a model or of an ``earlier`` table by name, or else all the numbers."""
    names = Names(source.title, source.names)
    time_column = _time_column(names, layout)
    time_names = []
    if time_column is not None:
        positions = [names.require(name, "the times") for name in names.split(time_column)]
        time_names = [names[position] for position in positions]
    for name in names.split(layout.id or ""):
        names.require(name, "the id of each row's sequence, which --data.id names")
    kept_names = [names[names.require(name, "--keep")] for name in names.split(layout.keep or "")]
    _refuse_other_kinds(layout, time_names)

    expected = earlier or _channels_of_model(layout.schema)
    table_layout = replace(
        layout,
        schema=expected,
        label=_label_column(names, layout),
        ignore=[*layout.ignore, *time_names],
        keep=",".join([*kept_names, *time_names]) or None,
        is_recording=True,
    )
    block = read_table(source, table_layout)
    times = _times([block.copied_columns[name] for name in time_names], source, layout)
    block = replace(block, copied_columns={name: block.copied_columns[name] for name in kept_names})
    if expected is None:
        block = _only_numbers(block, source.title)
    return _Steps(block, times, time_column)


def _refuse_other_kinds(layout: Layout, time_names: list[str]) -> None:
    for name, kind in (layout.kinds or {}).items():
        if kind in ("category", "date") and name not in time_names:
            raise ValueError(
                f"--data.kinds makes {name!r} a {kind}, but a sequence's channels are numbers: "
                "leave it out, or give each of its levels a column of 0 and 1"
            )


def _channels_of_model(schema: Schema | None) -> Schema | None:
    """The schema of one time step, if there is a model and its channels have names."""
    if schema is None or schema.channels is None:
        return None
    return replace(Schema.of_table(schema.channels), decimal_comma=schema.decimal_comma)


def _time_column(names: Names, layout: Layout) -> str | None:
    """The user's column of times, or else a model's, or else the one whose name says so."""
    if layout.time:
        return layout.time
    schema = layout.schema
    taken = {layout.id, layout.label, layout.group, *(layout.kinds or ())}
    taken.update(name for entry in layout.ignore for name in names.split(entry))
    if schema is not None:
        time = schema.time_column
        # A single sample's rows are in order without times, but a long table's may not be.
        is_required = layout.id and not schema.has_file_ids
        if time is not None and (is_required or all(map(names.matches, names.split(time)))):
            return time
        taken.update(column.name for column in schema.channels or ())
    return find_time_column(name for name in names.names if name not in taken)


def _label_column(names: Names, layout: Layout) -> str | None:
    """The user's column of labels, or in new rows that of training if they have it."""
    if layout.label is not None or layout.schema is None:
        return layout.label
    needs_labels = layout.with_labels or layout.schema.channels is None  # They are no channel.
    name = layout.schema.label_column or "label"
    return name if needs_labels and names.matches(name) else None


def _times(columns: Sequence[Sequence[str]], source: Source, layout: Layout) -> ndarray | None:
    """The text of one column of times, or of several such as a date and a time, as numbers."""
    if not columns:
        return None
    text = parsing.joined_text([pa.chunked_array([cells], pa.string()) for cells in columns])
    try:
        return read_times([text], layout.decimal, nearby_time=None)
    except parsing.CellError as error:
        location = source.locate_row(error.row)
        raise ValueError(f"{source.title}, the time of {location}: {error}") from None


def _with_features(columns: Iterable[Column]) -> Iterator[tuple[Column, slice]]:
    """Each column, and where its features lie in a row. One that is left out has none."""
    start = 0
    for column in columns:
        stop = start + len(column.features)
        yield column, slice(start, stop)
        start = stop


def _only_numbers(block: Block, title: str) -> Block:
    """Leave out categories and dates. An empty column stays, as a later table may fill it."""
    columns = []
    parts = []
    for column, features in _with_features(block.schema.table or ()):
        values = block.rows[:, features]
        if column.kind in ("category", "date"):
            columns.append(Column(column.name, "left out", reason="not numbers"))
        elif column.reason == "empty":
            columns.append(Column(column.name))
            parts.append(np.full((len(values), 1), np.nan))
        else:
            columns.append(column)
            parts.append(values)
    if not any(column.features for column in columns):
        raise ValueError(f"{title} has no column of numbers that could be a channel")
    rows = np.hstack(parts)
    schema = replace(block.schema, shape=rows.shape[1:], table=tuple(columns))
    return replace(block, rows=rows, schema=schema)


def _refuse_repeated_times(title: str, steps: _Steps, row_numbers: ndarray) -> None:
    if steps.times is not None and len(np.unique(steps.times[row_numbers])) < len(row_numbers):
        raise ValueError(
            f"{title} has several rows with one {steps.time_column!r}. If it takes more columns "
            "to name a sequence, give them all, as in --data.id subject,trial"
        )


def _sequence_of(title: str, steps: _Steps, row_numbers: ndarray) -> TimedSequence:
    """These rows in the order of their times. Steps that are absent from a grid become NaN."""
    if steps.times is None or len(row_numbers) == 1:
        return TimedSequence(title, steps.block.rows[row_numbers])
    in_order = row_numbers[np.argsort(steps.times[row_numbers], kind="stable")]
    values = steps.block.rows[in_order]
    times = steps.times[in_order]
    places = _places_on_grid(times)
    if places is None:
        return TimedSequence(title, values, float(np.median(np.diff(times))), is_even=False)
    with_gaps = np.full((places[-1] + 1, values.shape[1]), np.nan)
    with_gaps[places] = values
    return TimedSequence(title, with_gaps, time_step=float(np.ptp(times) / places[-1]))


def _places_on_grid(times: ndarray) -> ndarray | None:
    """The step of each of these sorted times, or None if they are on no regular grid."""
    intervals = np.diff(times)
    if not intervals.all():
        return None
    in_steps = intervals / np.quantile(intervals, 0.5, method="lower")
    whole_steps = in_steps.round().clip(min=1)
    is_on_grid = np.abs(in_steps - whole_steps).max() <= _GRID_TOLERANCE
    if not is_on_grid or whole_steps.sum() > _MAX_GROWTH_BY_GAPS * len(times):
        return None
    return np.append(0, whole_steps.cumsum()).astype(int)


def _block_of_steps(
    sequences: Sequence[TimedSequence], steps: _Steps, layout: Layout, name: str
) -> Block:
    """The sequences, with a schema that remembers the columns of the table ``steps``."""
    table_schema = steps.block.schema
    channels = table_schema.table or ()
    if layout.schema is None:
        channels, sequences = _only_signals(channels, sequences, layout)
    resampled = at_one_rate(sequences, layout.schema)

    block = block_of(resampled.arrays, name)
    schema = replace(
        block.schema,
        channels=channels,
        id_column=table_schema.id_column if layout.id else None,
        time_column=steps.time_column,
        time_step=resampled.time_step,
        label_column=table_schema.label_column,
        decimal_comma=table_schema.decimal_comma,
    )
    notes = (*steps.block.notes, *_notes_on_times(sequences, steps.time_column, layout))
    return replace(block, schema=schema, notes=(*notes, *resampled.notes))


def _notes_on_times(
    sequences: Sequence[TimedSequence], time_column: str | None, layout: Layout
) -> list[str]:
    notes = []
    if layout.schema is None and layout.time is None:
        if time_column is not None:
            notes.append(f"The column {time_column!r} is taken as the times, and is no channel.")
        elif layout.id:
            notes.append("No column of times is named, so steps are taken in the rows' order.")
    n_uneven = sum(not sequence.is_even for sequence in sequences)
    if n_uneven:
        notes.append(
            f"The times of {n_uneven:,} sequence(s) are unevenly spaced; their rows are taken as "
            "consecutive steps."
        )
    return notes


class _Channels(NamedTuple):
    columns: tuple[Column, ...]
    sequences: Sequence[TimedSequence]


def _are_counters(sequences: list[ndarray]) -> ndarray:
    """For each channel, whether its values in all sequences are n, n + 1, ..., in any order."""
    are_counters = []
    for channel in range(sequences[0].shape[1]):
        values = np.concatenate([sequence[:, channel] for sequence in sequences])
        values = values[~np.isnan(values)]
        has_range = len(values) > 1 and np.ptp(values) == len(values) - 1
        are_counters.append(has_range and (np.diff(np.sort(values)) == 1).all())
    return np.array(are_counters)


def _only_signals(
    columns: tuple[Column, ...], sequences: Sequence[TimedSequence], layout: Layout
) -> _Channels:
    """Leave out the columns that never change within a sequence, or that number all the rows.

    Such a column is no signal, but a label, a speaker's number or a place in the file, and would
    leak the class. The user keeps it by giving it a kind.
    """
    arrays = [sequence.values for sequence in sequences]
    lows = np.array([np.fmin.reduce(array) for array in arrays])
    highs = np.array([np.fmax.reduce(array) for array in arrays])
    varies_within = (highs > lows).any(0)
    is_dead = np.fmin.reduce(lows) == np.fmax.reduce(highs)  # A stuck sensor is still a channel.
    is_counter = _are_counters(arrays)
    is_signal = (varies_within | is_dead) & ~is_counter
    if not (varies_within & is_signal).any():
        return _Channels(columns, sequences)

    judged = []
    is_kept = np.zeros_like(is_signal)
    for column, features in _with_features(columns):
        is_chosen = column.name in (layout.kinds or ())
        if not column.features or is_chosen or is_signal[features].any():
            judged.append(column)
            is_kept[features] = True
        else:
            reason = COUNTER if is_counter[features.start] else "it never changes in a sequence"
            judged.append(Column(column.name, "left out", reason=reason))
    narrowed = [sequence._replace(values=sequence.values[:, is_kept]) for sequence in sequences]
    return _Channels(tuple(judged), narrowed)

"""The commands for a recording: its intervals, its rows' scores, and a watcher's alarms."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator

import numpy as np

from cdl_lightning.base.files import one_writer
from cdl_lightning.cli.tables import Line, input_names, layout_of, write_answers
from cdl_lightning.jobs.recordings.alarms import RaisedAlarm
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.scan import Scan, TimedInterval
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model

# A verdict of 0, 1 or -1 is an index into these.
_VERDICT_LABELS = np.array(["", "normal", "anomaly"])


def predict(model: Model, options: Namespace) -> None:
    """Write the answers that the command's ``options`` ask for, with notes on standard error."""
    modes = [mode for mode in (options.top, options.details, options.state) if mode]
    if len(modes) > 1:
        raise ValueError("for a recording, give only one of --top, --details and --state")
    if options.keep and not options.details:
        raise ValueError("--keep copies cells of rows, so for a recording it needs --details")
    if options.reasons:
        raise ValueError("a recording's answers always name a channel, so leave out --reasons")
    if options.state:
        _watch(model, options)
    else:
        _scan(model, options)


def _scan(model: Model, options: Namespace) -> None:
    """Judge the whole file, and write its intervals, or with --details a line for each row."""
    scan = model.require(SeriesHead).scan(model, options.data, layout_of(options))
    if options.details:
        lines = _row_lines(scan)
    else:
        lines = _interval_lines(TimedInterval._fields, scan.timed_intervals(options.top))
    write_answers(options.out, lines)

    for note in scan.notes:
        print(note, file=sys.stderr)
    if not options.details and not scan.intervals:
        print("No stretch is unusual; --details gives every step's score.", file=sys.stderr)


def _watch(model: Model, options: Namespace) -> None:
    """Go on from the state file with the new rows, and write the alarms that they raise."""
    state = options.state
    if options.out and options.out.resolve() == state.resolve():
        raise ValueError("--out and --state must be two files")
    state.parent.mkdir(parents=True, exist_ok=True)
    with one_writer(state):
        watcher = model.require(SeriesHead).watch(model, state if state.exists() else None)
        alarms = watcher.raise_alarms(options.data, layout_of(options))
        # The alarms are written before the state, so a run that is killed in between loses none.
        write_answers(options.out, _interval_lines(RaisedAlarm._fields, alarms))
        sys.stdout.flush()
        watcher.save(state)

    for note in watcher.notes:
        print(note, file=sys.stderr)
    for alarm in watcher.ongoing:
        print(f"The alarm on {alarm.channel!r} from {alarm.start} goes on.", file=sys.stderr)
    if watcher.ongoing:
        print("If that is the new normal, cdl accept takes it as usual.", file=sys.stderr)


def accept(options: Namespace) -> None:
    """``cdl accept``: take a watcher's ongoing alarms as usual, or else its latest."""
    model = storage.load(options.model)
    if not isinstance(model.head, SeriesHead):
        raise ValueError(f"{options.model} is not a recording's detector, so it has no watcher")
    if not options.state.is_file():
        raise FileNotFoundError(f"{options.state}: no such state; cdl predict --state writes it")
    with one_writer(options.state):
        watcher = model.head.watch(model, options.state)
        alarms = watcher.accept(options.channel)
        if not alarms:
            raise ValueError(f"{options.state} has no alarm to accept")
        watcher.save(options.state)
    for alarm in alarms:
        print(f"What {alarm.channel!r} did from {alarm.start} to {alarm.end} now counts as usual.")


def _interval_lines(
    header: Line, intervals: Iterable[TimedInterval | RaisedAlarm]
) -> Iterator[Line]:
    """The header, and a line for each interval in which all but the score is text."""
    yield header
    for start, end, score, *other_fields in intervals:
        yield str(start), str(end), score, *map(str, other_fields)


def _row_lines(scan: Scan) -> Iterator[Line]:
    """A header, and a line for each row in the file's order. Only a flagged row names a channel."""
    recording = scan.recording
    channels = scan.windowing.channels
    names = np.array([str(channels.name_of(channel)) for channel in range(channels.n_features)])
    for batch in recording.batches():
        if batch.first_row == 0:
            time_column = recording.channels.id_column or "time"
            answer_names = ("label", "score", "channel")
            time_name, *kept_names = input_names(time_column, batch.kept_cells, answer_names)
            yield time_name, *answer_names, *kept_names
        steps = batch.rows if recording.row_steps is None else recording.row_steps[batch.rows]
        channels_at_fault = np.where(scan.is_flagged[steps], names[scan.channels_at(steps)], "")
        yield from zip(
            map(str, batch.written_times),
            _VERDICT_LABELS[scan.verdicts[steps]].tolist(),
            scan.scores[steps].tolist(),
            channels_at_fault.tolist(),
            *batch.kept_cells.values(),
            strict=True,
        )

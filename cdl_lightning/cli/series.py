"""The answers of a recording's detector, as the lines of a table."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cdl_lightning.base.files import one_writer
from cdl_lightning.cli.tables import Line, layout_of, write_answers
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.scan import Scan
from cdl_lightning.jobs.recordings.scoring import CHANGES
from cdl_lightning.model.model import Model


def predict(model: Model, options: Namespace) -> None:
    if sum(map(bool, (options.top, options.details, options.state))) > 1:
        raise ValueError("for a recording, give only one of --top, --details and --state")
    if options.keep and not options.details:
        raise ValueError("--keep copies cells of rows, so for a recording it needs --details")
    if options.state:
        return _watch(model, options)
    scan = model.require(SeriesHead).scan(model, options.data, layout_of(options))
    lines = _spelled(scan.COLUMNS, scan.lines(options.top))
    lines = _step_lines(scan) if options.details else lines
    write_answers(options.out, lines)
    for note in scan.notes:
        print(note, file=sys.stderr)
    if not options.details and not scan.findings:
        print("No stretch is unusual; --details gives every step's score.", file=sys.stderr)


def _watch(model: Model, options: Namespace) -> None:
    """The alarms are written before the state, so a run that is killed in between loses none."""
    if options.out and options.out.resolve() == options.state.resolve():
        raise ValueError("--out and --state must be two files")
    options.state.parent.mkdir(parents=True, exist_ok=True)
    with one_writer(options.state):
        watcher = model.require(SeriesHead).watch(
            model, options.state if options.state.exists() else None
        )
        alarms = watcher.lines(options.data, layout_of(options))
        write_answers(options.out, _spelled(Scan.COLUMNS[:5], alarms))
        sys.stdout.flush()
        watcher.save(options.state)
    if watcher.n_repeated:
        print(f"{watcher.n_repeated:,} rows were not new, and were passed over.", file=sys.stderr)
    for alarm in watcher.ongoing:
        print(f"The alarm on {alarm.channel!r} from {alarm.start!r} goes on.", file=sys.stderr)


def _spelled(header: Line, lines: Iterable[tuple[Any, ...]]) -> Iterator[Line]:
    yield header
    for start, end, score, *rest in lines:
        yield str(start), str(end), score, *map(str, rest)


def _step_lines(scan: Scan) -> Iterator[Line]:
    """One for each of the recording's rows, in its own order."""
    recording, channels = scan.recording, scan.windowing.channels
    names = np.array([str(channels.name_of(c)) for c in range(channels.n_features)])
    for rows, block in recording.numbered():
        if not rows.start:
            yield recording.channels.id_column or "time", "label", "score", "channel", *block.kept
        places = rows if recording.places is None else recording.places[rows]
        flagged, causes = scan.flagged[places], scan.causes[places]
        assert block.ids is not None
        yield from zip(
            map(str, block.ids),
            np.array(["", "normal", "anomaly"])[scan.verdicts[places]].tolist(),
            scan.scores[places].tolist(),
            np.where(flagged, names[causes // len(CHANGES)], "").tolist(),
            *block.kept.values(),
            strict=True,
        )

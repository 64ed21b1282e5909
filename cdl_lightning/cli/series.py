"""The answers of a recording's detector, as the lines of a table."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from cdl_lightning.cli.tables import as_text, layout_of, printed, write_answers
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.scan import Scan
from cdl_lightning.model.model import Model


def predict(model: Model, options: Namespace) -> None:
    if options.top and options.details:
        raise ValueError("--details gives every step of a recording, so it takes no --top")
    scan = model.require(SeriesHead).scan(model, options.data, layout_of(options))
    lines = step_lines(scan) if options.details else interval_lines(scan, options.top)
    write_answers(options.out, lines)
    for note in scan.notes:
        print(note, file=sys.stderr)
    if not options.details and not scan.findings:
        print("No stretch is unusual; --details gives every step's score.", file=sys.stderr)


def interval_lines(scan: Scan, top: int | None) -> Iterator[tuple[Any, ...]]:
    yield scan.COLUMNS
    for start, end, score, *rest in scan.lines(top):
        yield tuple(map(as_text, (start, end, *printed([score]), *rest)))


def step_lines(scan: Scan) -> Iterator[tuple[Any, ...]]:
    """One for each of the recording's rows, in its own order."""
    recording, windowing = scan.recording, scan.windowing
    channels = np.array([as_text(windowing.channels.name_of(v.channel)) for v in windowing.views])
    yield as_text(recording.channels.id_column or "time"), "label", "score", "channel"
    for rows, block in recording.numbered():
        places = rows if recording.places is None else recording.places[rows]
        scores, causes = scan.scores[places].astype(float), scan.causes[places]
        flagged = scores > scan.threshold
        assert block.ids is not None
        yield from zip(
            map(as_text, block.ids),
            np.where(flagged, "anomaly", np.where(causes >= 0, "normal", "")).tolist(),
            printed(scores),
            np.where(flagged, channels[causes], "").tolist(),
            strict=True,
        )

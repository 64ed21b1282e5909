"""The answers of a recording's detector, as the lines of a table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from cdl_lightning.cli.sheets import as_text, printed
from cdl_lightning.data.series.recording import Recording
from cdl_lightning.model import intervals
from cdl_lightning.model.heads import SeriesHead
from cdl_lightning.model.model import Model


def interval_lines(
    model: Model, recording: Recording, top: int | None
) -> Iterator[tuple[Any, ...]]:
    threshold = model.require(SeriesHead).threshold
    found = intervals.find(model.trace(recording), threshold, model.windowing)[:top]
    timed = intervals.in_own_time(found, recording, model.windowing)
    yield "start", "end", "score", "channel", "change"
    for finding, (start, end, score, channel) in zip(found, timed, strict=True):
        yield *map(as_text, (start, end)), *printed([score]), as_text(channel), finding.cause.aspect


def step_lines(model: Model, recording: Recording) -> Iterator[tuple[Any, ...]]:
    """One for each of the recording's rows, in its own order."""
    trace, windowing = model.trace(recording), model.windowing
    channels = np.array([as_text(windowing.channels.name_of(v.channel)) for v in windowing.views])
    yield as_text(recording.channels.id_column or "time"), "label", "score", "channel"
    for rows, block in recording.numbered():
        places = rows if recording.places is None else recording.places[rows]
        scores = trace.scores[places].astype(float)
        flagged, assessed = scores > model.require(SeriesHead).threshold, trace.causes[places] >= 0
        assert block.ids is not None
        yield from zip(
            map(as_text, block.ids),
            np.where(flagged, "anomaly", np.where(assessed, "normal", "")).tolist(),
            printed(scores),
            np.where(flagged, channels[trace.causes[places]], "").tolist(),
            strict=True,
        )

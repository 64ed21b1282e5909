"""The report's sections on a recording."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.scan import Scan
from cdl_lightning.jobs.recordings.windows import Windows
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, ORANGE, figure_grid
from cdl_lightning.report.summary import Section, html_table, shown

_LISTED, _DRAWN, _CHANNELS, _POINTS = 20, 6, 8, 1500


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    windows, head = Windows.of(dataset.rows), model.require(SeriesHead)
    scan = head.scan(model, windows.recording)
    lines = [
        (rank, start, end, f"{score:.3g}", *rest)
        for rank, (start, end, score, *rest) in enumerate(scan.lines(_LISTED), 1)
    ]
    text = f"Scores above {head.threshold:.3g} are flagged: {len(scan.findings):,} in all."
    yield "Unusual stretches", text, html_table(("", *Scan.COLUMNS), lines) if lines else ""
    text = "The unusual stretches are marked on the channel at fault. Gaps in time are closed up."
    yield "The recording", text, _overview(scan, windows)
    if scan.findings:
        text = "The dotted lines are the limits of the channel's usual values."
        yield "The worst stretches", text, _worst(scan, windows)


def _overview(scan: Scan, windows: Windows) -> Figure:
    at_fault = (finding.channel for finding in scan.findings)
    channels = sorted(list(dict.fromkeys([*at_fault, *range(len(windows.signals))]))[:_CHANNELS])
    height, length = 1.9 if len(channels) < 3 else 1.15, len(scan.scores)
    figure, panels = figure_grid(len(channels) + 1, 1, height, sharex=True)
    edges = np.unique(np.linspace(0, length, _POINTS, endpoint=False).astype(int))
    for panel, channel in zip(panels, [*channels, None], strict=True):
        signal = scan.scores if channel is None else windows.signals[channel]
        ends = np.stack([f.reduceat(signal, edges) for f in (np.fmin, np.fmax)], 1)
        panel.plot(edges.repeat(2), ends.ravel(), color="grey" if channel is None else BLUE, lw=0.6)
        _title(panel, "anomaly score" if channel is None else _name(scan, channel))
        for rank, f in enumerate(scan.findings[:200], 1):
            if channel in (None, f.channel):
                panel.axvspan(f.first, f.last, color=ORANGE, alpha=0.35, lw=1.5)
            if channel is None and rank <= _DRAWN:
                panel.annotate(str(rank), (f.peak, f.score), ha="center", va="bottom", size=9)
    panels[-1].axhline(scan.head.threshold, color=ORANGE, lw=0.8, linestyle=":")
    panels[-1].set_xlim(0, length - 1)
    _time_ticks(scan, panels[-1], np.linspace(0, length - 1, 6))
    return figure


def _worst(scan: Scan, windows: Windows) -> Figure:
    found = scan.findings[:_DRAWN]
    figure, panels = figure_grid(len(found), min(len(found), 2), 2.2)
    for rank, (panel, f) in enumerate(zip(panels, found, strict=True), 1):
        span = windows.window_of[f.channel]
        first = max(f.first - 2 * span, f.peak - 6 * span, 0)
        steps = np.arange(first, min(f.last + 2 * span, f.peak + 6 * span, len(scan.scores)))
        signal = windows.signals[f.channel, steps]
        panel.axvspan(max(f.first, first), min(f.last, steps[-1]), color=ORANGE, alpha=0.15, lw=0)
        panel.plot(steps, signal, color=BLUE, lw=1)
        for limit in scan.value_limits(f.channel):
            panel.axhline(limit, color="grey", lw=0.8, linestyle=":")
        _title(panel, f"{rank}. {_name(scan, f.channel)}: {f.change}")
        _time_ticks(scan, panel, np.quantile(steps, [0.2, 0.8]))
    return figure


def _name(scan: Scan, channel: int) -> str:
    name = scan.windowing.channels.name_of(channel)
    name = shown(name) if isinstance(name, str) else f"channel {name}"
    return f"{name} (increments)" if channel in scan.windowing.counters else name


def _time_ticks(scan: Scan, panel: Axes, places: ndarray) -> None:
    times = scan.recording.times_at(places.astype(int))
    labels = [shown(time, 32).replace(" ", "\n", 1) for time in times]
    panel.set_xticks(places.astype(int), labels, parse_math=False, fontsize=8)


def _title(panel: Axes, text: str) -> None:
    panel.set_title(text, loc="left", fontsize=10, parse_math=False)

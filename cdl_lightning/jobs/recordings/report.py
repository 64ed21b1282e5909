"""The report's sections on a recording."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.scan import GridInterval, Scan, TimedInterval
from cdl_lightning.jobs.recordings.windows import Windows
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, ORANGE, figure_grid
from cdl_lightning.report.summary import Section, display_name, html_table

# So many of the worst intervals are listed, shaded in the overview, and drawn in close-up.
_N_LISTED_INTERVALS = 20
_N_SHADED_INTERVALS = 200
_N_CLOSE_UPS = 6
_MAX_DRAWN_CHANNELS = 8
# The overview draws the lowest and the highest value in each of so many bins.
_N_OVERVIEW_BINS = 1500
_N_OVERVIEW_TICKS = 6
# A close-up goes so many windows beyond its interval, but at most so many from the peak.
_WINDOWS_AROUND_INTERVAL = 2
_MAX_WINDOWS_AROUND_PEAK = 6
_MAX_TICK_CHARACTERS = 32


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    """A table of the training recording's unusual intervals, an overview, and close-ups."""
    windows = Windows.of(dataset.rows)
    head = model.require(SeriesHead)
    scan = head.scan(model, windows.recording)

    text = f"Scores above {head.threshold:.3g} are flagged: {len(scan.intervals):,} in all."
    yield "Unusual stretches", text, _table_of_intervals(scan)
    text = "The unusual stretches are marked on the channel at fault. Gaps in time are closed up."
    if scan.windowing.n_channels > _MAX_DRAWN_CHANNELS:
        text += f" Of the {scan.windowing.n_channels:,} channels, {_MAX_DRAWN_CHANNELS} are drawn."
    yield "The recording", text, _overview(scan, windows.signals)
    if scan.intervals:
        text = "The dotted lines are the limits of the channel's usual values."
        yield "The worst stretches", text, _close_ups(scan, windows)


def _table_of_intervals(scan: Scan) -> str:
    lines = []
    for rank, timed in enumerate(scan.timed_intervals(_N_LISTED_INTERVALS), start=1):
        score = f"{timed.score:.3g}"
        lines.append((rank, timed.start, timed.end, score, timed.channel, timed.change, timed.peak))
    return html_table(("", *TimedInterval._fields), lines) if lines else ""


def _overview(scan: Scan, signals: ndarray) -> Figure:
    """The whole recording: a panel for each of a few channels, and one for the score."""
    channels = _channels_to_draw(scan)
    panel_height = 1.9 if len(channels) < 3 else 1.15
    figure, panels = figure_grid(len(channels) + 1, 1, panel_height, sharex=True)
    *channel_panels, score_panel = panels

    shaded_intervals = scan.intervals[:_N_SHADED_INTERVALS]
    for panel, channel in zip(channel_panels, channels, strict=True):
        _draw_envelope(panel, signals[channel], BLUE)
        _set_title(panel, _channel_name(scan, channel))
        _shade(panel, [interval for interval in shaded_intervals if interval.channel == channel])

    _draw_envelope(score_panel, scan.scores, "grey")
    _set_title(score_panel, "anomaly score")
    _shade(score_panel, shaded_intervals)
    for rank, interval in enumerate(scan.intervals[:_N_CLOSE_UPS], start=1):
        top = (interval.peak, interval.score)
        score_panel.annotate(str(rank), top, ha="center", va="bottom", size=9)
    score_panel.axhline(scan.calibration.threshold, color=ORANGE, lw=0.8, linestyle=":")
    last_step = len(scan.scores) - 1
    score_panel.set_xlim(0, last_step)
    _set_time_ticks(score_panel, scan, np.linspace(0, last_step, _N_OVERVIEW_TICKS))
    return figure


def _channels_to_draw(scan: Scan) -> list[int]:
    """Those of the worst intervals, and then the first of the others."""
    channels_at_fault = [interval.channel for interval in scan.intervals]
    by_priority = list(dict.fromkeys([*channels_at_fault, *range(scan.windowing.n_channels)]))
    return sorted(by_priority[:_MAX_DRAWN_CHANNELS])


def _draw_envelope(panel: Axes, values: ndarray, colour: str) -> None:
    """Draw a line through each bin's extremes, so that no spike is lost in a long recording."""
    positions = np.linspace(0, len(values), _N_OVERVIEW_BINS, endpoint=False)
    bin_starts = np.unique(positions.astype(int))
    lowest = np.fmin.reduceat(values, bin_starts)
    highest = np.fmax.reduceat(values, bin_starts)
    extremes = np.stack([lowest, highest], axis=1).ravel()
    panel.plot(bin_starts.repeat(2), extremes, color=colour, lw=0.6)


def _shade(panel: Axes, intervals: list[GridInterval]) -> None:
    for interval in intervals:
        panel.axvspan(interval.first, interval.last, color=ORANGE, alpha=0.35, lw=1.5)


def _close_ups(scan: Scan, windows: Windows) -> Figure:
    """A panel for each of the worst intervals, with the limits of its channel's values."""
    intervals = scan.intervals[:_N_CLOSE_UPS]
    figure, panels = figure_grid(len(intervals), min(len(intervals), 2), 2.2)
    for rank, (panel, interval) in enumerate(zip(panels, intervals, strict=True), start=1):
        channel = interval.channel
        steps = _steps_around(interval, windows.window_lengths[channel], len(scan.scores))
        first_shaded = max(interval.first, steps[0])
        last_shaded = min(interval.last, steps[-1])
        panel.axvspan(first_shaded, last_shaded, color=ORANGE, alpha=0.15, lw=0)
        panel.plot(steps, windows.signals[channel, steps], color=BLUE, lw=1)
        for limit in scan.value_limits(channel):
            panel.axhline(limit, color="grey", lw=0.8, linestyle=":")
        _set_title(panel, f"{rank}. {_channel_name(scan, channel)}: {interval.change}")
        _set_time_ticks(panel, scan, np.quantile(steps, [0.2, 0.8]))
    return figure


def _steps_around(interval: GridInterval, window: int, grid_length: int) -> ndarray:
    context = _WINDOWS_AROUND_INTERVAL * window
    max_distance = _MAX_WINDOWS_AROUND_PEAK * window
    start = max(interval.first - context, interval.peak - max_distance, 0)
    stop = min(interval.last + context, interval.peak + max_distance, grid_length)
    return np.arange(start, stop)


def _channel_name(scan: Scan, channel: int) -> str:
    name = scan.windowing.channels.name_of(channel)
    text = display_name(name) if isinstance(name, str) else f"channel {name}"
    if channel in scan.windowing.counters:
        text += " (increments)"
    return text


def _set_time_ticks(panel: Axes, scan: Scan, positions: ndarray) -> None:
    """Label the steps at these positions with their times, with the date above the time of day."""
    steps = positions.astype(int)
    times = scan.recording.written_times_at(steps)
    labels = [display_name(time, _MAX_TICK_CHARACTERS).replace(" ", "\n", 1) for time in times]
    panel.set_xticks(steps, labels, parse_math=False, fontsize=8)


def _set_title(panel: Axes, text: str) -> None:
    panel.set_title(text, loc="left", fontsize=10, parse_math=False)

"""The report's parts for a recording."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy import ndarray

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.recordings.aspects import (
    Aspect,
    WindowBatch,
    WindowView,
    is_usable,
    picture_of,
)
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.scan import Scan
from cdl_lightning.jobs.recordings.scoring import member_residuals
from cdl_lightning.jobs.recordings.windows import Windows
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, ORANGE, figure_grid
from cdl_lightning.report.shell import Section, html_table
from cdl_lightning.report.summary import shown

_LISTED, _DRAWN, _CHANNELS, _SHAPES, _POINTS = 20, 6, 8, 12, 1500
# Two shapes are one if, at the best shift, they differ by less than this share of their energy.
_SAME = 0.15


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    report = SeriesReport(model, Windows.of(dataset.rows))
    yield report.opening()
    yield from report.figures()


class SeriesReport:
    def __init__(self, model: Model, windows: Windows) -> None:
        self.model, self.windows, self.head = model, windows, model.require(SeriesHead)
        self.scan = self.head.scan(model, windows.recording)
        self.found = self.scan.findings
        channels = [*(f.cause.channel for f in self.found), *(v.channel for v in windows.views)]
        self.channels = list(dict.fromkeys(channels))[:_CHANNELS]

    def opening(self) -> tuple[str, str, str]:
        """A title, a line of text, and a table."""
        lines = [
            (rank, start, end, f"{score:.3g}", *rest)
            for rank, (start, end, score, *rest) in enumerate(self.scan.lines(_LISTED), 1)
        ]
        text = f"Scores above {self.head.threshold:.3g} are flagged: {len(self.found):,} in all."
        return "Unusual stretches", text, html_table(("", *Scan.COLUMNS), lines) if lines else ""

    def figures(self) -> Iterator[tuple[str, str, Figure]]:
        text = (
            "The unusual stretches are marked on the channel at fault. Gaps in time are closed up."
        )
        yield "The recording", text, self._overview()
        if self.found:
            yield (
                "The worst stretches",
                "Beside the nearest shapes and levels that are usual.",
                self._worst(),
            )
        if shapes := self._common_shapes():
            text = "With the share of its channel's windows that each explains, at any shift."
            figure, panels = figure_grid(len(shapes), 4, 1.5)
            for panel, (share, channel, shape) in zip(panels, shapes, strict=True):
                panel.plot(shape, color=BLUE)
                _title(panel, f"{share:.0%} of {shown(self._name(channel), 16)}")
            yield "The commonest shapes", text, figure

    def _overview(self) -> Figure:
        channels, length = sorted(self.channels), len(self.windows.grid)
        figure, panels = figure_grid(
            len(channels) + 1, 1, 1.9 if len(channels) < 3 else 1.15, sharex=True
        )
        edges = np.unique(np.linspace(0, length, _POINTS, endpoint=False).astype(int))
        for panel, channel in zip(panels, [*channels, None], strict=True):
            signal = self.scan.scores if channel is None else self.windows.grid[:, channel]
            ends = np.stack([f.reduceat(signal, edges) for f in (np.fmin, np.fmax)], 1)
            panel.plot(
                edges.repeat(2), ends.ravel(), color="#566070" if channel is None else BLUE, lw=0.6
            )
            _title(panel, "anomaly score" if channel is None else self._name(channel))
            for rank, f in enumerate(self.found[:200], 1):
                if channel in (None, f.cause.channel):
                    panel.axvspan(f.first, f.last, color=ORANGE, alpha=0.35, lw=1.5)
                if channel is None and rank <= _DRAWN:
                    panel.annotate(str(rank), (f.peak, f.score), ha="center", va="bottom", size=9)
        panels[-1].axhline(self.head.threshold, color=ORANGE, lw=0.8, linestyle=":")
        panels[-1].set_xlim(0, length - 1)
        self._time_ticks(panels[-1], np.linspace(0, length - 1, 6))
        return figure

    def _worst(self) -> Figure:
        found, grid = self.found[:_DRAWN], self.windows.grid
        figure, panels = figure_grid(len(found), min(len(found), 2), 2.2)
        for rank, (panel, f) in enumerate(zip(panels, found, strict=True), 1):
            shape = self._view(f.cause.channel, "shape")
            level = self._view(f.cause.channel, "level") if f.cause.aspect == "level" else None
            span = f.cause.span if shape is None else self.windows.views[shape].span
            first = max(f.first - 2 * span, f.peak - 6 * span, 0)
            steps = np.arange(first, min(f.last + 2 * span, f.peak + 6 * span, len(grid)))
            signal = grid[steps, f.cause.channel].astype(float)
            panel.axvspan(
                max(f.first, first), min(f.last, steps[-1]), color=ORANGE, alpha=0.15, lw=0
            )
            panel.plot(steps, signal, color=BLUE, lw=1, label="recorded")
            if shape is not None:
                panel.plot(
                    steps,
                    self.expected(shape, level, signal),
                    color=ORANGE,
                    lw=1,
                    label="expected",
                )
            _title(panel, f"{rank}. {self._name(f.cause.channel)}: {f.cause.aspect}")
            self._time_ticks(panel, np.quantile(steps, [0.2, 0.8]))
        figure.legend(
            *panels[0].get_legend_handles_labels(),
            frameon=False,
            ncols=2,
            loc="outside upper right",
        )
        return figure

    def _view(self, channel: int, aspect: Aspect) -> int | None:
        """The number of the one whose span is nearest to the window."""
        views, window = self.windows.views, self.windows.window_of[channel]
        own = [n for n, v in enumerate(views) if (v.channel, v.aspect) == (channel, aspect)]
        return min(own, key=lambda number: abs(views[number].span - window), default=None)

    def _nearest(
        self, number: int, signal: ndarray, starts: ndarray
    ) -> tuple[WindowView, ndarray, ndarray]:
        """The windows that can be scored, and their atoms in the member that fits them worst."""
        view = self.windows.views[number]
        rows = WindowBatch.at(signal, starts, view.span).rows(view)
        usable = is_usable(rows)
        residuals, atoms = member_residuals(
            self.model.dictionary, self.head.members_of(number), rows[usable]
        )
        return view, starts[usable], atoms[torch.arange(len(atoms)), residuals.argmax(1)].numpy()

    def expected(self, shape: int, level: int | None, signal: ndarray) -> ndarray:
        """The mean of the nearest atoms over each step. With no ``level``, at the signal's own."""
        total = np.zeros(len(signal))
        for number in (shape, level):
            span = self.windows.views[shape if number is None else number].span
            starts = np.arange(0, len(signal) - span + 1, max(1, span // 16))
            if number is None:
                pictures = WindowBatch.at(signal, starts, span).bridged.mean(1)
            else:
                view, starts, atoms = self._nearest(number, signal, starts)
                pictures = picture_of(view, self.model.dictionary.atoms.numpy()[atoms])
            sums, counts = np.zeros((2, len(signal)))
            for start, picture in zip(starts, pictures, strict=True):
                sums[start : start + span] += picture
                counts[start : start + span] += 1
            total += sums / np.where(counts > 0, counts, np.nan)
        return total

    def _common_shapes(self) -> list[tuple[float, int, ndarray]]:
        shapes = []
        for channel in sorted(self.channels):
            if (number := self._view(channel, "shape")) is not None:
                starts = self.windows.starts[number]
                starts = starts[:: -(-len(starts) * self.windows.views[number].span // 2**21)]
                view, _, atoms = self._nearest(number, self.windows.grid[:, channel], starts)
                used, counts = np.unique(atoms, return_counts=True)
                pictures = picture_of(view, self.model.dictionary.atoms.numpy()[used])
                merged = without_shifts(pictures, counts / len(atoms))
                shapes += [
                    (share, channel, shape)
                    for share, shape in merged[: max(1, _SHAPES // len(self.channels))]
                ]
        return [shape for shape in shapes if shape[0] >= 0.005]

    def _name(self, channel: int) -> str:
        name = self.scan.windowing.channels.name_of(channel)
        return shown(name) if isinstance(name, str) else f"channel {name}"

    def _time_ticks(self, panel: Any, places: ndarray) -> None:
        times = self.windows.recording.times_at(places.astype(int))
        labels = [shown(time, 32).replace(" ", "\n", 1) for time in times]
        panel.set_xticks(places.astype(int), labels, parse_math=False, fontsize=8)


def without_shifts(shapes: ndarray, shares: ndarray) -> list[tuple[float, ndarray]]:
    """The commonest first, each with the shares of the shapes that are it, turned round."""
    spectra, energies = np.fft.rfft(shapes), (shapes**2).sum(1)
    left, merged = np.argsort(-shares, kind="stable"), []
    while len(left):
        best = np.fft.irfft(spectra[left] * spectra[left[0]].conj(), shapes.shape[1]).max(1)
        same = 2 * best >= (1 - _SAME) * (energies[left] + energies[left[0]])
        same[0] = True
        merged.append((float(shares[left[same]].sum()), shapes[left[0]]))
        left = left[~same]
    return sorted(merged, key=lambda pair: -pair[0])


def _title(panel: Any, text: str) -> None:
    panel.set_title(text, loc="left", fontsize=10, parse_math=False)

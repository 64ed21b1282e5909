"""A recording as a Dataset, whose rows are a bounded sample of its windows."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.jobs.recordings.aspects import MOST_VALUES, Aspect, Windowing, WindowView
from cdl_lightning.jobs.recordings.reading import is_recording, read_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.kernels import windows as kernels
from cdl_lightning.reading import Layout

# Stretches of the recording are dealt out among this many folds.
N_FOLDS = 3
MOST_CHANNELS, LONGEST_WINDOW = 500, 100_000
# The shortest span, and the window where there is no period.
_SHORTEST, _USUAL = 8, 100
# A channel rests at a value that this share of its samples has. A trend goes on so many spreads.
_RESTING, _TREND_SLACK = 0.1, 10
_FEWEST_WINDOWS = 8
# The smallest of this many changes from one sample to the next is the sensor's resolution.
_QUANTUM_MOVES = 20
# For each aspect: its spans beside the fine one, in windows; and how many windows are learned from.
_ASPECTS: dict[Aspect, tuple[tuple[float, ...], int]] = {
    "shape": ((0.5, 1, 2), 4000),
    "roughness": ((0.5, 1), 1500),
    "amplitude": ((0.5, 1.5), 2500),
    "level": ((0.5, 1), 1500),
}


class Windows:
    """A source of rows: those of the first view, then those of the next, and so on."""

    def __init__(self, recording: Recording, window: int | None, seed: int) -> None:
        self.recording = recording = recording.placed()
        _check_size(recording, window)
        self.grid = recording.whole()
        counters = [c for c, signal in enumerate(self.grid.T) if _only_rises(signal)]
        wrapping = (c for c in counters if _restarts(self.grid[:, c]).sum() > 1)
        plain = Windowing(recording.channels, recording.step, 0, (), is_uneven=recording.is_uneven)
        plain = replace(plain, counters=tuple(counters), wrapping=tuple(wrapping))
        self.signals = plain.signals(self.grid)
        periods, seasons = zip(*map(find_periods, self.signals), strict=True)
        usual = np.median([period for period in periods if period] or [_USUAL])
        own_windows = (np.clip(p or usual, _SHORTEST, recording.n_steps // 16) for p in periods)
        self.window_of = windows = [int(window or own) for own in own_windows]
        self.window = int(np.median(windows))
        # Many short stretches give each fold some of every phase of a long recording.
        n_stretches = N_FOLDS * int(np.clip(len(self.grid) // (100 * max(windows)), 1, 4))
        self.stretch = -(-len(self.grid) // n_stretches)
        self.views, self.starts = list[WindowView](), list[ndarray]()
        self.least_spreads = list[float]()
        """For each view, the residual that rounding alone may leave."""
        self.units = np.tile([[0.0], [1.0], [np.inf], [1.0]], len(windows))
        """As ``Calibration.units``."""
        for channel, own in enumerate(windows):
            self._add_channel(channel, own, numpy_stream(seed, "windows"))
        views = tuple(self.views)
        self.windowing = replace(plain, window=self.window, views=views, seasons=seasons)
        self.firsts = np.cumsum([0, *map(len, self.starts)])
        self._rows = [rows.astype(np.float32) for rows in map(self.rows_of, views, self.starts)]
        self.shape = (int(self.firsts[-1]), MOST_VALUES + 1)

    @classmethod
    def of(cls, rows: Rows) -> Self:
        assert isinstance(rows.source, cls)
        return rows.source

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray) -> ndarray:
        out = np.zeros((len(index), self.shape[1]), np.float32)
        numbers = np.searchsorted(self.firsts, index, side="right") - 1
        for number in np.unique(numbers):
            rows, own = self._rows[number], numbers == number
            out[own, : rows.shape[1]] = rows[index[own] - self.firsts[number]]
        return out

    def rows_of(self, view: WindowView, starts: ndarray) -> ndarray:
        return view.measure(self.signals[view.channel], starts, as_rows=True)

    def fold_of(self, starts: ndarray, span: int) -> ndarray:
        """That of each window's middle."""
        return (starts + span // 2) // self.stretch % N_FOLDS

    def apart_from(self, fold: int, starts: ndarray, span: int) -> ndarray:
        """Which windows share no sample with any window of the fold."""
        ends = (starts - span).clip(0), starts, (starts + span).clip(0, len(self.grid) - span)
        return np.all([self.fold_of(end, span) != fold for end in ends], 0)

    def _add_channel(self, channel: int, window: int, rng: np.random.Generator) -> None:
        samples = self.signals[channel, :: -(-len(self.grid) // 100_003)]
        if not len(samples := samples[~np.isnan(samples)]):
            return
        middle, moves = np.median(samples), np.abs(np.diff(samples))
        # What is finer than this is taken for rounding: that of floats, or the sensor's own.
        grain = 0.002 * _typical(np.abs(samples - middle)) + 1e-6 * abs(middle) + 1e-30
        quantum = moves[moves > 0].min() if (moves > 0).sum() >= _QUANTUM_MOVES else 0
        spread, has_trend = _typical(np.abs(samples - middle)), _has_trend(samples)
        values, counts = np.unique(samples, return_counts=True)
        resting = values[counts.argmax()] if counts.max() > _RESTING * len(samples) else np.inf
        slack = grain + quantum + has_trend * _TREND_SLACK * spread
        self.units[:, channel] = middle, spread + grain, resting, slack
        for aspect, (lengths, most) in _ASPECTS.items():
            if aspect == "level" and has_trend:
                continue
            for span in sorted({kernels.FINE, *(max(_SHORTEST, int(window * k)) for k in lengths)}):
                room = len(self.grid) - span + 1
                starts = np.sort(rng.choice(room, min(most, room), replace=False))
                self._add_view(WindowView(channel, aspect, span, grain), starts, grain, quantum)

    def _add_view(self, view: WindowView, starts: ndarray, grain: float, quantum: float) -> None:
        """Unless missing samples leave some fold with too few windows to learn from."""
        values = view.measure(self.signals[view.channel], starts)
        usable = ~np.isnan(values).all(1)
        values, starts = values[usable], starts[usable]
        n_apart = (self.apart_from(fold, starts, view.span).sum() for fold in range(N_FOLDS))
        if min(n_apart) < _FEWEST_WINDOWS:
            return
        rounding = 0.2 * quantum * values.shape[1] ** 0.5
        if view.aspect in ("roughness", "amplitude"):
            floor = max(0.07 * _typical(np.exp(np.nanmean(values, 1))), quantum / 2)
            view = replace(view, floor=float(floor))
            values, grain = view.measure(self.signals[view.channel], starts), 0.01
            rounding /= float(np.exp(np.nanmedian(values)))
        centre = 0.0 if view.aspect == "shape" else float(np.nanmedian(values))
        scale = max(_typical(np.sqrt(np.nansum((values - centre) ** 2, 1))), grain, rounding)
        self.views.append(replace(view, centre=centre, scale=float(scale)))
        self.starts.append(starts)
        self.least_spreads.append(1e-3 + rounding / scale)


def nearest_atoms(rows: ndarray, atoms: Tensor, members: Sequence[Tensor]) -> Sequence[ndarray]:
    """(rows, members): each of a view's members' residual, and the atom that it chose."""
    own, first = torch.cat(list(members)), int(members[0][0])
    found = np.empty((len(rows), N_FOLDS)), np.empty((len(rows), N_FOLDS), np.int64)
    bounds, work = np.cumsum([0, *map(len, members)]), np.empty((2, len(own)))
    kernels.nearest_atoms(rows, atoms[own].T.contiguous().numpy(), bounds, work, found)
    return found[0], found[1] + first


def windowed(recording: Recording, window: int | None, seed: int) -> Dataset:
    source = Windows(recording, window, seed)
    recording, channels = source.recording, recording.channels
    if not source.views:
        raise ValueError(
            f"{recording.name} has too few unbroken stretches to learn from: most of its samples "
            "are missing, or its gaps in time come too often"
        )
    checksum = zlib.crc32(repr(source.views).encode())
    for start in range(0, len(source.grid), 2**16):
        checksum = zlib.crc32(source.grid[start : start + 2**16].tobytes(), checksum)
    used = {view.channel for view in source.views}
    notes = recording.notes + tuple(
        f"The channel {channels.name_of(c)!r} is mostly missing, so its shapes are not watched."
        for c in range(channels.n_features)
        if c not in used
    )
    schema, whole = Schema(source.shape[1:]), (_in_words(recording, source.window), channels)
    dataset = Dataset(Rows(source), None, schema, checksum, None, recording.name, notes)
    return replace(dataset, kind="recording", cut_from=whole)


def read_dataset(source: Any, y: Any, layout: Layout, seed: int) -> Dataset | None:
    """The windows of a file or a frame, if it is a recording."""
    is_file = isinstance(source, str | os.PathLike)
    if not (layout.time or layout.window is not None or (is_file and is_recording(source))):
        return None
    if y is not None or layout.label or layout.id:
        raise ValueError("a recording takes no labels or ids: ignore those columns")
    return windowed(read_recording(source, replace(layout, id=layout.time)), layout.window, seed)


def _in_words(recording: Recording, window: int) -> str:
    count, facts = recording.channels.n_features, [f"a recording of {recording.n_rows:,} steps"]
    if recording.step:
        facts.append(f"sampling interval {float(f'{recording.step:.3g}'):,.10g} (dates in seconds)")
    facts.append(f"{count:,} channel" if count == 1 else f"{count:,} channels")
    return f"{', '.join(facts)}; windows of {window:,} steps"


def _check_size(recording: Recording, window: int | None) -> None:
    n_rows, n_channels = recording.n_steps, recording.channels.n_features
    if window is not None and checks.whole("window", window, _SHORTEST) > LONGEST_WINDOW:
        raise ValueError(f"window must be at most {LONGEST_WINDOW:,}; average the samples first")
    least = _FEWEST_WINDOWS * max(window or 0, 2 * _SHORTEST)
    if n_rows < least or n_channels > MOST_CHANNELS:
        problem = f"too short: it needs {_FEWEST_WINDOWS} windows, which is {least:,} steps"
        raise ValueError(
            f"{recording.name} has {n_rows:,} steps of {n_channels:,} channel(s), and is "
            + (problem if n_rows < least else f"over the limit of {MOST_CHANNELS} channels")
            + "; time must run down the rows" * (n_channels > n_rows)
        )


def _restarts(counts: ndarray) -> ndarray:
    return np.diff(counts.astype(float)) < -np.abs(counts[1:])


def _only_rises(signal: ndarray) -> bool:
    """Whether it is a counter or a meter, with at most a few faulty readings."""
    moves = np.diff(signal.astype(float))
    n_up, n_down = (moves > 0).sum(), (moves < 0).sum()
    return bool(n_up >= _QUANTUM_MOVES and n_down <= 0.03 * n_up)


def _has_trend(samples: ndarray) -> bool:
    """Whether the level rises or falls throughout, so that none is usual."""
    moves = np.diff([part.mean() for part in np.array_split(samples, min(10, len(samples)))])
    return bool((moves > 0).all() or (moves < 0).all())


def _typical(sizes: ndarray) -> float:
    """The root of the mean square, which a few wild values do not raise."""
    most = 3 * np.quantile(sizes, 0.9) or np.inf
    return float(np.sqrt(np.mean(np.minimum(sizes, most) ** 2)))


_JUDGED_STEPS, _SHORTEST_PERIOD = 2**16, 6


def find_periods(signal: ndarray) -> tuple[int, int]:
    """The first clear peak of the autocorrelation that is nearly the highest; and the highest.

    They may be a day and a week. Both are 0 if there is no such peak.
    """
    from scipy.signal import find_peaks

    first = int(np.argmin(np.isnan(signal)))
    x = signal[first : first + _JUDGED_STEPS].astype(float)
    if np.isnan(x).all():
        return 0, 0
    x = x.clip(*np.nanquantile(x, [0.005, 0.995]))
    x = np.nan_to_num(x - np.nanmean(x))
    correlations = np.fft.irfft(np.abs(np.fft.rfft(x, 2 * len(x))) ** 2)[: len(x) // 4 + 1]
    if not correlations[0] > 0:
        return 0, 0
    clear = max(0.1, 4 / np.sqrt(len(x)))  # Noise alone seldom reaches this.
    lags = find_peaks(correlations / correlations[0], height=clear, prominence=clear)[0]
    if not len(lags := lags[lags >= _SHORTEST_PERIOD]):
        return 0, 0
    heights = correlations[lags]
    unbiased = heights / (len(x) - lags) * len(x) / correlations[0]
    season = lags[np.argmax(1 - unbiased <= 1.3 * (1 - unbiased.max()) + 0.01)]
    return int(lags[np.argmax(heights >= 0.85 * heights.max())]), int(season)

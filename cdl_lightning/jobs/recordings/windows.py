"""A recording as a Dataset, whose rows are a bounded sample of its windows."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.base import checks
from cdl_lightning.base.files import is_path
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.jobs.recordings.channels import (
    ChannelSummary,
    find_periods,
    is_counter,
    profiles_of,
    robust_rms,
    wraps_around,
)
from cdl_lightning.jobs.recordings.descriptors import (
    ASPECTS,
    MAX_SHAPE_PARTS,
    N_FOLDS,
    Aspect,
    Descriptor,
    Windowing,
    signals_of,
)
from cdl_lightning.jobs.recordings.grid import place_on_grid
from cdl_lightning.jobs.recordings.reading import is_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.time_column import read_training_recording
from cdl_lightning.kernels import windows as kernels
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Layout

# Each fold gets one segment for every so many window lengths in the recording, up to a maximum.
_WINDOWS_PER_ROUND_OF_SEGMENTS = 100
_MAX_SEGMENTS_PER_FOLD = 4

_MAX_CHANNELS = 500
_SHORTEST_WINDOW = 8
_LONGEST_WINDOW = 100_000
_WINDOW_WITHOUT_PERIOD = 100
# A recording is at least so many windows long, and a member has at least so many to learn from.
_MIN_WINDOWS = 8
# A window that is taken from a period fits into the recording at least so many times.
_MIN_PERIODS = 16

# Each aspect is measured over the kernels' fine span, and over these multiples of the window.
_SPANS_IN_WINDOWS: dict[Aspect, tuple[float, ...]] = {
    "shape": (0.5, 1, 2),
    "roughness": (0.5, 1),
    "amplitude": (0.5, 1.5),
    "level": (0.5, 1),
}
# A descriptor learns from at most so many windows, which bounds the memory of training.
_MAX_SAMPLED_WINDOWS: dict[Aspect, int] = {
    "shape": 4000,
    "roughness": 1500,
    "amplitude": 2500,
    "level": 1500,
}

# Rounding is taken to move each of a window's values by this share of the sensor's resolution.
_ROUNDING_PER_RESOLUTION = 0.2
# The floor under a logarithm is at least this share of the typical amplitude or roughness.
_FLOOR_SHARE = 0.07
_MIN_LOGARITHM_SCALE = 0.01
_MIN_USUAL_RESIDUAL = 1e-3
_CHECKSUM_CHUNK_STEPS = 2**16


def read_dataset(source: UserInput, y: UserInput, layout: Layout, seed: int) -> Dataset | None:
    """The windows of a file, a frame or an array, or None if it is not a recording."""
    has_recording_options = bool(layout.time) or layout.window is not None
    if not (has_recording_options or (is_path(source) and is_recording(source))):
        return None
    if y is not None or layout.label or layout.id:
        raise ValueError(
            "a recording takes no labels or ids: ignore those columns, or for labelled sequences "
            "give both --data.id and --data.time"
        )
    layout.refuse("a recording", "group")
    recording = read_training_recording(source, replace(layout, id=layout.time))
    return dataset_of_windows(recording, layout.window, seed)


def dataset_of_windows(recording: Recording, window: int | None, seed: int) -> Dataset:
    """Sample the recording's windows. Without a ``window``, each channel's period is taken."""
    windows = Windows(recording, window, seed)
    if not windows.samples:
        raise ValueError(
            f"{recording.name} has too few unbroken stretches to learn from: most of its samples "
            "are missing, or its gaps in time come too often"
        )
    return Dataset(
        rows=Rows(windows),
        classes=None,
        schema=Schema(windows.shape[1:]),
        checksum=_checksum(windows),
        name=recording.name,
        notes=(*windows.recording.notes, *_notes_on_missing_channels(windows.windowing)),
        kind="recording",
        cut_from=(_describe(windows), recording.channels),
    )


@dataclass(frozen=True)
class Folds:
    """Three folds in time: consecutive segments of the grid belong to folds 0, 1, 2, 0, ..."""

    grid_length: int
    segment_length: int

    @classmethod
    def for_grid(cls, grid_length: int, longest_window: int) -> Self:
        """A long recording gets more segments, which gives each fold some of its every phase."""
        n_rounds = grid_length // (_WINDOWS_PER_ROUND_OF_SEGMENTS * longest_window)
        segments_per_fold = int(np.clip(n_rounds, 1, _MAX_SEGMENTS_PER_FOLD))
        segment_length = math.ceil(grid_length / (N_FOLDS * segments_per_fold))
        return cls(grid_length, segment_length)

    def of_windows(self, starts: ndarray, span: int) -> ndarray:
        """Each window's fold, which is that of its middle."""
        middles = starts + span // 2
        return middles // self.segment_length % N_FOLDS

    def are_apart(self, fold: int, starts: ndarray, span: int) -> ndarray:
        """Whether each window shares no sample with any window of the ``fold``."""
        previous_starts = (starts - span).clip(0)
        next_starts = (starts + span).clip(0, self.grid_length - span)
        neighbourhood = np.stack([previous_starts, starts, next_starts])
        return (self.of_windows(neighbourhood, span) != fold).all(0)


class WindowSample(NamedTuple):
    """The windows that one descriptor's members learn from."""

    descriptor: Descriptor
    starts: ndarray
    rounding_residual: float
    """The residual of a row that rounding alone may leave."""


class Windows:
    """A source of rows: the sampled windows of the first descriptor, then of the next, and so on.

    Attributes:
        recording: The recording, placed on its grid.
        grid: Its samples, (steps, channels).
        signals: Its signals, (channels, steps).
        window_lengths: Each channel's window, in steps.
        folds: Its folds in time.
        profiles: Its channels' profiles.
        samples: The sampled windows of each descriptor.
        windowing: What the model needs in order to cut a new recording alike.
        first_rows: The number of each sample's first row, and at the end the number of rows.
    """

    def __init__(self, recording: Recording, window: int | None, seed: int) -> None:
        self.recording = place_on_grid(recording)
        _check_size(self.recording, window)
        self.grid = self.recording.whole_grid()
        channels = range(recording.channels.n_features)
        counters = tuple(channel for channel in channels if is_counter(self.grid[:, channel]))
        wrapping = tuple(channel for channel in counters if wraps_around(self.grid[:, channel]))
        self.signals = signals_of(self.grid, counters, wrapping)

        periods, seasons = zip(*map(find_periods, self.signals), strict=True)
        self.window_lengths = _window_lengths(window, periods, self.recording.n_sampled_steps)
        self.folds = Folds.for_grid(len(self.grid), max(self.window_lengths))
        summaries = [ChannelSummary.of(signal) for signal in self.signals]
        self.profiles = profiles_of(summaries)

        self.samples: list[WindowSample] = []
        for channel, summary in enumerate(summaries):
            if summary is not None:
                self.samples += self._sample_channel(channel, summary, seed)
        self.windowing = Windowing(
            channels=recording.channels,
            time_step=self.recording.time_step,
            window=int(np.median(self.window_lengths)),
            descriptors=tuple(sample.descriptor for sample in self.samples),
            seasons=seasons,
            counters=counters,
            wrapping_counters=wrapping,
            is_uneven=self.recording.is_uneven,
        )
        self._rows = [self.rows_of(sample).astype(np.float32) for sample in self.samples]
        self.first_rows = np.cumsum([0, *map(len, self._rows)])
        self.shape = (int(self.first_rows[-1]), 1 + MAX_SHAPE_PARTS)

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """The source behind the rows of a recording's Dataset."""
        assert isinstance(rows.source, cls)
        return rows.source

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray) -> ndarray:
        """The rows with these numbers, padded with zeros to the width of the widest descriptor."""
        out = np.zeros((len(index), self.shape[1]), np.float32)
        sample_numbers = np.searchsorted(self.first_rows, index, side="right") - 1
        for number in np.unique(sample_numbers):
            rows = self._rows[number]
            is_in_sample = sample_numbers == number
            out[is_in_sample, : rows.shape[1]] = rows[index[is_in_sample] - self.first_rows[number]]
        return out

    def rows_of(self, sample: WindowSample) -> ndarray:
        """The sample's rows in double precision, and without padding."""
        descriptor = sample.descriptor
        return descriptor.rows(self.signals[descriptor.channel], sample.starts)

    def _sample_channel(
        self, channel: int, summary: ChannelSummary, seed: int
    ) -> Iterator[WindowSample]:
        """Draw random windows for each aspect and span of one channel."""
        rng = numpy_stream(seed, "windows")
        for aspect in ASPECTS:
            if aspect == "level" and summary.has_trend:
                continue
            for span in _spans(aspect, self.window_lengths[channel]):
                n_starts = len(self.grid) - span + 1
                n_windows = min(_MAX_SAMPLED_WINDOWS[aspect], n_starts)
                starts = np.sort(rng.choice(n_starts, n_windows, replace=False))
                descriptor = Descriptor(channel, aspect, span, floor=summary.precision)
                sample = self._usable_sample(descriptor, starts, summary)
                if sample is not None:
                    yield sample

    def _usable_sample(
        self, descriptor: Descriptor, starts: ndarray, summary: ChannelSummary
    ) -> WindowSample | None:
        """Keep the windows that can be measured. Returns None if a member would have too few."""
        signal = self.signals[descriptor.channel]
        values = descriptor.values(signal, starts)
        is_measured = ~np.isnan(values).all(1)
        starts = starts[is_measured]
        for fold in range(N_FOLDS):
            if self.folds.are_apart(fold, starts, descriptor.span).sum() < _MIN_WINDOWS:
                return None
        return _standardised_sample(descriptor, signal, starts, values[is_measured], summary)


def _window_lengths(window: int | None, periods: Sequence[int], n_steps: int) -> list[int]:
    """Each channel's window: the user's, or else its period, or else the others' median period."""
    if window is not None:
        return [int(window)] * len(periods)
    true_periods = [period for period in periods if period]
    fallback = np.median(true_periods) if true_periods else _WINDOW_WITHOUT_PERIOD
    longest = n_steps // _MIN_PERIODS
    return [int(np.clip(period or fallback, _SHORTEST_WINDOW, longest)) for period in periods]


def _spans(aspect: Aspect, window: int) -> list[int]:
    spans = {max(_SHORTEST_WINDOW, int(window * factor)) for factor in _SPANS_IN_WINDOWS[aspect]}
    return sorted(spans | {kernels.FINE})


def _standardised_sample(
    descriptor: Descriptor,
    signal: ndarray,
    starts: ndarray,
    values: ndarray,
    summary: ChannelSummary,
) -> WindowSample:
    """Fit the descriptor's floor, centre and scale to the ``values`` of its windows at ``starts``.

    The scale is the values' typical distance from the centre, but no less than rounding may cause.
    """
    rounding = _ROUNDING_PER_RESOLUTION * summary.resolution * descriptor.width**0.5
    min_scale = summary.precision
    if descriptor.aspect in ("roughness", "amplitude"):
        # These are logarithms. Without a floor, a flat window would lie infinitely far out.
        typical_size = robust_rms(np.exp(np.nanmean(values, 1)))
        floor = max(_FLOOR_SHARE * typical_size, summary.resolution / 2)
        descriptor = replace(descriptor, floor=float(floor))
        values = descriptor.values(signal, starts)
        min_scale = _MIN_LOGARITHM_SCALE
        rounding /= float(np.exp(np.nanmedian(values)))  # A change dx moves log(x) by dx / x.

    # A shape has had its window's mean subtracted already.
    centre = 0.0 if descriptor.aspect == "shape" else float(np.nanmedian(values))
    distances = np.sqrt(np.nansum((values - centre) ** 2, 1))
    scale = max(robust_rms(distances), min_scale, rounding)
    return WindowSample(
        descriptor=replace(descriptor, centre=centre, scale=float(scale)),
        starts=starts,
        rounding_residual=_MIN_USUAL_RESIDUAL + rounding / scale,
    )


def _check_size(recording: Recording, window: int | None) -> None:
    """Refuse a bad window, a recording that is too short for it, and too many channels."""
    if window is not None and checks.whole("window", window, _SHORTEST_WINDOW) > _LONGEST_WINDOW:
        raise ValueError(f"window must be at most {_LONGEST_WINDOW:,}; average the samples first")

    n_steps = recording.n_sampled_steps
    n_channels = recording.channels.n_features
    min_steps = _MIN_WINDOWS * max(window or 0, 2 * _SHORTEST_WINDOW)
    if n_steps < min_steps:
        problem = f"too short: it needs {_MIN_WINDOWS} windows, which is {min_steps:,} steps"
    elif n_channels > _MAX_CHANNELS:
        problem = f"over the limit of {_MAX_CHANNELS} channels"
    else:
        return
    if n_channels > n_steps:
        problem += "; time must run down the rows"
    raise ValueError(
        f"{recording.name} has {n_steps:,} steps of {n_channels:,} channel(s), and is {problem}"
    )


def _checksum(windows: Windows) -> int:
    """A checksum of the descriptors and of all samples, which are copied a chunk at a time."""
    checksum = zlib.crc32(repr(windows.windowing.descriptors).encode())
    for start in range(0, len(windows.grid), _CHECKSUM_CHUNK_STEPS):
        chunk = windows.grid[start : start + _CHECKSUM_CHUNK_STEPS]
        checksum = zlib.crc32(chunk.tobytes(), checksum)
    return checksum


def _notes_on_missing_channels(windowing: Windowing) -> Iterator[str]:
    described_channels = {descriptor.channel for descriptor in windowing.descriptors}
    for channel in range(windowing.n_channels):
        if channel not in described_channels:
            name = windowing.channels.name_of(channel)
            yield f"The channel {name!r} is mostly missing, so its shapes are not watched."


def _describe(windows: Windows) -> str:
    """The recording and its windows in words, for the run to print."""
    recording = windows.recording
    facts = [f"a recording of {recording.n_rows:,} steps"]
    if recording.time_step:
        rounded_time_step = float(f"{recording.time_step:.3g}")
        facts.append(f"sampling interval {rounded_time_step:,.10g} (dates in seconds)")
    n_channels = recording.channels.n_features
    facts.append("1 channel" if n_channels == 1 else f"{n_channels:,} channels")
    return f"{', '.join(facts)}; windows of {windows.windowing.window:,} steps"

"""How a recording is cut into windows, and what is measured of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import Schema, with_tuples
from cdl_lightning.kernels import windows as kernels
from cdl_lightning.model.tensor_file import Json

Aspect = Literal["shape", "roughness", "amplitude", "level"]
# The kernels number the aspects in this order.
ASPECTS: tuple[Aspect, ...] = get_args(Aspect)
# A descriptor has one member for each fold, which is learned from the other folds.
N_FOLDS = 3

# A shape or a roughness has one value for each of the window's equal parts.
MAX_SHAPE_PARTS = 48
_MAX_ROUGHNESS_PARTS = 4
_MIN_STEPS_PER_ROUGHNESS_PART = 6


@dataclass(frozen=True)
class Descriptor:
    """One aspect of one channel's windows of one length, which turns a window into a row."""

    channel: int
    aspect: Aspect
    span: int
    """The length of a window, in steps."""
    floor: float = 0.0
    """This is added to an amplitude or a roughness before its logarithm is taken."""
    centre: float = 0.0
    scale: float = 1.0
    """A row holds (values - centre) / scale, softly clipped, after a constant."""

    @property
    def width(self) -> int:
        """The number of values that it measures of a window."""
        if self.aspect == "shape":
            return min(self.span, MAX_SHAPE_PARTS)
        if self.aspect == "roughness":
            return min(self.span // _MIN_STEPS_PER_ROUGHNESS_PART, _MAX_ROUGHNESS_PARTS)
        return 1

    def values(self, signal: ndarray, starts: ndarray) -> ndarray:
        """Measure the signal's windows that begin at ``starts``, as (windows, width).

        A shape or a level is in the signal's units, and the other aspects are logarithms of them.
        A value is NaN if too many of its samples are missing.
        """
        return self._measure(signal, starts, as_rows=False)[:, 1:]

    def rows(self, signal: ndarray, starts: ndarray) -> ndarray:
        """The same windows as the rows that a dictionary codes, (windows, 1 + width)."""
        return self._measure(signal, starts, as_rows=True)

    def _measure(self, signal: ndarray, starts: ndarray, as_rows: bool) -> ndarray:
        out = np.empty((len(starts), 1 + self.width))
        work = np.empty(self.span)
        kernels.measure(signal, starts, as_records([self]), as_rows, work, out)
        return out


def as_records(descriptors: Sequence[Descriptor]) -> ndarray:
    """The descriptors as the kernels take them. The fields that are learned later are zero."""
    records = np.zeros(len(descriptors), kernels.DESCRIPTOR)
    for field in ("channel", "span", "width", "floor", "centre", "scale"):
        records[field] = [getattr(descriptor, field) for descriptor in descriptors]
    records["aspect"] = [ASPECTS.index(descriptor.aspect) for descriptor in descriptors]
    return records


@dataclass(frozen=True)
class Windowing:
    """How the training recording was laid out and cut. A new recording is treated alike."""

    channels: Schema
    time_step: float | None
    """The time from one step to the next, or None if the recording had no times."""
    window: int
    """The window in steps: the user's, or else the median of the channels' windows."""
    descriptors: tuple[Descriptor, ...]
    """These are sorted by channel, and then by aspect."""
    seasons: tuple[int, ...] = ()
    """For each channel, the lag at which it repeats best, or 0 if it does not repeat."""
    counters: tuple[int, ...] = ()
    """The channels that only rise, and are judged by their increments."""
    wrapping_counters: tuple[int, ...] = ()
    """The counters that are known to start again from 0."""
    is_uneven: bool = False
    """Whether the rows had no usual time step, and were taken one after another."""

    @classmethod
    def from_plain(cls, plain: Json) -> Self:
        """Rebuild it from the result of ``asdict``, after that has been through JSON."""
        fields = with_tuples(plain)
        fields["channels"] = Schema.from_plain(plain["channels"])
        fields["descriptors"] = tuple(Descriptor(**entry) for entry in plain["descriptors"])
        return cls(**fields)

    @property
    def n_channels(self) -> int:
        return self.channels.n_features

    @property
    def longest_span(self) -> int:
        return max(descriptor.span for descriptor in self.descriptors)


def signals_of(grid: ndarray, counters: Sequence[int], wrapping_counters: Sequence[int]) -> ndarray:
    """Turn samples of (steps, channels) into signals of (channels, steps).

    A counter's signal is its increments. Where a wrapping counter restarts, its increment counts
    as missing, so that the restart is no anomaly.
    """
    signals = np.array(grid.T, float, order="C")
    for channel in counters:
        counts = signals[channel]
        increments = np.diff(counts, prepend=np.nan)
        if channel in wrapping_counters:
            increments[is_restart(increments, counts)] = np.nan
        signals[channel] = increments
    return signals


def is_restart(increments: ndarray, counts: ndarray) -> ndarray:
    """Whether a counter fell by more than the count at which it arrived, so by over half."""
    return increments < -np.abs(counts)

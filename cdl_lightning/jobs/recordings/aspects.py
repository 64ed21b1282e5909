"""What is measured of a window. Each result depends on the window's own samples alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from cdl_lightning.data.schema import Schema
from cdl_lightning.jobs.recordings.timeline import LONGEST_HOLE

Aspect = Literal["shape", "roughness", "amplitude", "level"]


@dataclass(frozen=True)
class WindowView:
    """One aspect of one channel's windows of one length, and the units in which it is a row."""

    channel: int
    aspect: Aspect
    span: int
    floor: float = 0.0
    """Added to an amplitude or a roughness before its logarithm is taken."""
    centre: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Windowing:
    """How a recording is cut into rows."""

    channels: Schema
    step: float | None
    """The time between its samples, if it had times."""
    window: int
    """In steps: the one that was given, or the median of the channels' own."""
    views: tuple[WindowView, ...]

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Windowing:
        """The inverse of ``asdict``, by way of JSON."""
        views = tuple(WindowView(**view) for view in plain["views"])
        return cls(Schema.from_plain(plain["channels"]), plain["step"], plain["window"], views)


# A row is a constant, with which one atom's residual is a distance; then up to this many values.
MOST_VALUES = 48
_CONSTANTS = {"shape": 3.0, "roughness": 10.0, "amplitude": 10.0, "level": 10.0}
# Values beyond this many usual spreads grow only as their logarithm.
_SOFT_LIMIT = 16.0


@dataclass(frozen=True, eq=False)
class WindowBatch:
    """Some windows of one channel."""

    samples: ndarray
    """(windows, span), NaN where missing."""

    @classmethod
    def at(cls, signal: ndarray, starts: ndarray, span: int) -> WindowBatch:
        return cls(sliding_window_view(signal, span)[starts].astype(float, copy=False))

    @cached_property
    def bridged(self) -> ndarray:
        """With a line across each short hole. A window that this cannot mend is all NaN."""
        holed = np.flatnonzero(np.isnan(self.samples.sum(1)))
        if not len(holed):
            return self.samples
        x, span = self.samples[holed], self.samples.shape[1]
        seen, place = ~np.isnan(x), np.arange(span)
        before = np.maximum.accumulate(np.where(seen, place, 0), 1)
        after = np.minimum.accumulate(np.where(seen, place, span - 1)[:, ::-1], 1)[:, ::-1]
        left, right = np.take_along_axis(x, before, 1), np.take_along_axis(x, after, 1)
        x = left + (right - left) * (place - before) / np.maximum(after - before, 1)
        longest = np.clip(span // 16, 2, LONGEST_HOLE)
        x[((after - before).max(1) > longest + 1) | np.isnan(x.sum(1))] = np.nan
        whole = self.samples.copy()
        whole[holed] = x
        return whole

    def measure(self, view: WindowView) -> ndarray:
        """(windows, values), in the signal's units or their logarithm. NaN is masked."""
        x, level = self.bridged, self.bridged.mean(1, keepdims=True)
        if view.aspect == "level":
            return level
        if view.aspect == "amplitude":
            return np.log(x.std(1, keepdims=True) + view.floor)
        if view.aspect == "shape":
            shape = _thinned(x, MOST_VALUES) - level
            if x is not self.samples:
                shape[_thinned(~np.isnan(self.samples), MOST_VALUES) == 0] = np.nan
            return shape
        # Bridges are smooth, so only true samples count here.
        bends, parts = np.abs(np.diff(self.samples, 2)), width_of(view) - 1
        if x is self.samples:
            return np.log(_thinned(bends, parts) + view.floor)
        known = _thinned(~np.isnan(bends), parts)
        known[(known < 0.75) | np.isnan(level)] = np.nan
        return np.log(_thinned(np.nan_to_num(bends), parts) / known + view.floor)

    @cached_property
    def missing_weight(self) -> ndarray:
        """From 1 down: bridges miss a signal's peaks, which only a shape's mask can make up for."""
        return 1 / (1 + 12 * np.isnan(self.samples).mean(1))

    def rows(self, view: WindowView) -> ndarray:
        values = (self.measure(view) - view.centre) / (view.scale * _SOFT_LIMIT)
        rows = np.empty((len(values), values.shape[1] + 1))
        rows[:, 0], rows[:, 1:] = _CONSTANTS[view.aspect], _SOFT_LIMIT * np.arcsinh(values)
        return rows


def width_of(view: WindowView) -> int:
    """That of its rows."""
    return 1 + {"shape": min(view.span, MOST_VALUES), "roughness": min(view.span // 6, 4)}.get(
        view.aspect, 1
    )


def is_usable(rows: ndarray) -> ndarray:
    return ~np.isnan(rows[:, 1:]).all(1)


def picture_of(view: WindowView, atoms: ndarray) -> ndarray:
    """The shapes or levels that atoms stand for: (atoms, span), in the signal's units."""
    count = width_of(view) - 1
    values = atoms[:, 1 : count + 1] * (_CONSTANTS[view.aspect] / atoms[:, :1])
    values = np.sinh(values / _SOFT_LIMIT) * (view.scale * _SOFT_LIMIT) + view.centre
    edges = _edges(view.span, count)
    middles = (edges[1:] + edges[:-1] - 1) / 2
    return np.array([np.interp(np.arange(view.span), middles, row) for row in values])


def _edges(span: int, count: int) -> ndarray:
    return np.arange(count + 1) * span // count


def _thinned(x: ndarray, most: int) -> ndarray:
    """Each row as the means of at most ``most`` parts."""
    if x.shape[1] <= most:
        return x.astype(float)
    edges = _edges(x.shape[1], most)
    return np.add.reduceat(x, edges[:-1], 1, float) / np.diff(edges)

"""How a recording is cut into windows, and what is measured of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import Schema, with_tuples
from cdl_lightning.kernels import windows

Aspect = Literal["shape", "roughness", "amplitude", "level"]
ASPECTS: tuple[Aspect, ...] = get_args(Aspect)
MOST_VALUES = 48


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

    @property
    def width(self) -> int:
        """The values of a window. Its row has a constant before them."""
        widths = {"shape": min(self.span, MOST_VALUES), "roughness": min(self.span // 6, 4)}
        return widths.get(self.aspect, 1)

    def measure(self, signal: ndarray, starts: ndarray, as_rows: bool = False) -> ndarray:
        """Of each window: its values in the signal's units or their logarithm; or its row."""
        out = np.empty((len(starts), self.width + 1))
        windows.measure(signal, starts, table_of([self]), as_rows, np.empty(self.span), out)
        return out if as_rows else out[:, 1:]


def table_of(views: Sequence[WindowView]) -> ndarray:
    """The views as the kernels take them."""
    table = np.zeros(len(views), windows.VIEW)
    for name in ("channel", "span", "width", "floor", "centre", "scale"):
        table[name] = [getattr(view, name) for view in views]
    table["aspect"] = [ASPECTS.index(view.aspect) for view in views]
    return table


@dataclass(frozen=True)
class Windowing:
    channels: Schema
    step: float | None
    """The time between its samples, if it had times."""
    window: int
    """In steps: the one that was given, or the median of the channels' own."""
    views: tuple[WindowView, ...]
    seasons: tuple[int, ...] = ()
    """For each channel, the lag at which it repeats best; 0 if it has none."""
    counters: tuple[int, ...] = ()
    """The channels that only rise, and are watched by their increments."""
    wrapping: tuple[int, ...] = ()
    """Those of them that are known to start again from 0."""
    is_uneven: bool = False
    """Whether the rows had no usual step, and were taken one after another."""

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """The inverse of ``asdict``, by way of JSON."""
        views = tuple(WindowView(**view) for view in plain["views"])
        parts: dict[str, Any] = {"views": views, "channels": Schema.from_plain(plain["channels"])}
        return cls(**with_tuples(plain) | parts)

    @property
    def longest(self) -> int:
        return max(view.span for view in self.views)

    def signals(self, grid: ndarray) -> ndarray:
        """(channels, steps): what is watched of a grid of (steps, channels)."""
        signals = np.array(grid.T, float, order="C")
        for channel in self.counters:
            counts = signals[channel]
            increments = np.diff(counts, prepend=np.nan)
            if channel in self.wrapping:
                increments[increments < -np.abs(counts)] = np.nan
            signals[channel] = increments
        return signals

"""A score for each step of a recording: from the windows over it, and from its statistics."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.jobs.detection.relations import Relations
from cdl_lightning.jobs.recordings import limits
from cdl_lightning.jobs.recordings.aspects import ASPECTS, Windowing, table_of
from cdl_lightning.jobs.recordings.limits import HISTORY, RUNS, STATISTICS, Stretches
from cdl_lightning.kernels import threads, windows

# A cause is a channel's number times the count of these, plus the number of the change.
CHANGES = (*ASPECTS, *STATISTICS[1:])
SEASON, RELATION, _GRAIN = STATISTICS.index("season"), STATISTICS.index("relation"), 2048


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibration(Relations):
    """Each view has a member for each of three folds, which has learned from the other two.

    An atom's group is three times its view, plus its fold. Files of format 2 end at ``threshold``.
    """

    groups: Tensor
    windowing: Windowing
    spreads: Tensor
    """Each atom's usual residual."""
    medians: Tensor
    """Each view's, of residual over spread, on held-out windows."""
    tails: Tensor
    """From there to about their 99th percentile."""
    clean: bool
    """If not, a member may have learned an anomaly, so the members' highest score counts."""
    threshold: float = math.inf
    units: Tensor | None = None
    """Each channel's centre, spread, resting value (infinite if it has none) and slack."""
    maxima: Tensor | None = None
    stretch: int = 0
    """The block maxima of training, and their blocks' length."""
    bar: float = math.inf
    """The score of a statistic that just passes its limit, and the default threshold."""
    last_steps: Tensor | None = None
    """The end of the training recording, with infinity where a sample is missing."""
    last_time: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.windowing, dict):  # As a model file holds it.
            object.__setattr__(self, "windowing", Windowing.from_plain(self.windowing))

    @cached_property
    def table(self) -> ndarray:
        table, ends = table_of(self.windowing.views), np.append(0, self.groups.bincount().cumsum(0))
        table["median"], table["tail"] = self.medians.numpy(), self.tails.numpy()
        table["bounds"] = np.lib.stride_tricks.sliding_window_view(ends, 4)[::3]
        return table

    @property
    def history(self) -> int:
        """The earlier steps that a score can rest on."""
        return 2 * max(self.windowing.longest, HISTORY, *self.windowing.seasons) + 4


class Steps(NamedTuple):
    """What is measured of consecutive steps."""

    statistics: ndarray
    """(statistics, channels, steps). The first is the windows' score; NaN is not measured."""
    aspects: ndarray
    """(channels, steps): the one that adds most to that score."""


class Tracer:
    """Measures a recording's steps in order. Its results do not depend on how they are cut.

    Args:
        causal: Whether a window counts only for the steps from its last on.
        held_out: If not 0, the length of the folds' stretches, as in ``kernels.windows``.
        continues: Whether the steps follow those of training.
    """

    def __init__(
        self,
        head: Calibration,
        atoms: Tensor,
        causal: bool = False,
        held_out: int = 0,
        continues: bool = False,
    ) -> None:
        self.head, self.atoms = head, atoms.T.contiguous().numpy()
        self.rule, n_channels = (head.clean, causal, held_out), head.windowing.channels.n_features
        self.grid, self.done = np.full((head.history, n_channels), np.nan), 0
        """``history`` steps before the next one, and all that wait."""
        self.lengths = np.ones(head.history)
        """How many steps each of those stands for: a gap in time is closed up."""
        self.runs = np.zeros((4, n_channels))
        """The three runs among the statistics, and the steps since a gap in time."""
        if continues and head.last_steps is not None:
            self.grid = head.last_steps.masked_fill(head.last_steps.isinf(), torch.nan).numpy()
            self.runs[3] = head.history
        self.stretches: Stretches | None = None
        self.limits = self.margins = np.full((2, len(STATISTICS), n_channels), np.nan)
        if head.maxima is not None:
            self.set_limits(Stretches(head.maxima.numpy().copy(), head.stretch))

    @property
    def n_waiting(self) -> int:
        return len(self.grid) - self.head.history

    def extend(self, grid: ndarray, lengths: ndarray) -> None:
        self.grid = np.concatenate([self.grid, grid])
        self.lengths = np.append(self.lengths, lengths)

    def advance(self, n: int) -> Steps:
        """The next ``n`` steps. Unless it is causal, a window's length more should be waiting."""
        head, low = self.head, self.head.history
        signals = head.windowing.signals(self.grid[: low + n + head.windowing.longest])
        statistics = np.full((len(STATISTICS), len(signals), n), np.nan)
        statistics[0], aspects = self._window_scores(signals, n)
        if head.units is not None:
            centre, spread, resting, _ = head.units.numpy()[..., None]
            recent, lengths = signals[:, low - HISTORY : low + n], self.lengths[low : low + n]
            statistics[1:SEASON] = limits.recent_statistics(recent)
            x, is_still = recent[:, HISTORY:], recent[:, HISTORY:] == recent[:, HISTORY - 1 : -1]
            missing = np.isnan(self.grid[low : low + n].T)
            unbroken = np.broadcast_to(lengths == 1, x.shape)
            goes_on = np.stack([is_still & (x != resting), x == resting, missing, unbroken])
            runs = limits.run_lengths(goes_on, lengths, self.runs)
            statistics[RUNS:], self.runs = runs[:3], runs[..., -1].copy()
            if (lags := np.array(head.windowing.seasons)).any():
                errors = limits.seasonal_errors(signals, np.arange(low, low + n), lags)
                has_seasons = (runs[3] > 2 * lags[:, None] + 3) & (lags[:, None] > 0)
                statistics[SEASON] = np.where(has_seasons, errors, np.nan)
            if head.centres is not None:
                x = (recent[:, HISTORY - 7 :] - centre) / spread
                errors = head.errors(torch.from_numpy(x.T)).numpy().T * spread + 0 * x
                statistics[RELATION] = limits.trailing_medians(errors, 8)
        self.grid, self.lengths, self.done = self.grid[n:], self.lengths[n:], self.done + n
        return Steps(statistics, aspects)

    def _window_scores(self, signals: ndarray, n: int) -> tuple[ndarray, ndarray]:
        head, low, longest = self.head, self.head.history, self.head.windowing.longest
        scores, aspects = np.zeros((len(signals), n)), np.full((len(signals), n), -1, np.int8)
        model = head.table, self.atoms, head.spreads.numpy(), self.rule
        grain, most_atoms = max(_GRAIN, 8 * longest), np.diff(head.table["bounds"]).max()

        def work(spans: threads.Spans) -> None:
            scratch = np.empty((9, max(min(grain, n), longest, len(self.atoms), most_atoms)))
            for start, stop in spans:
                out = scores[:, start:stop].copy(), aspects[:, start:stop].copy()
                windows.score_steps(signals, self.done - low, low + start, model, scratch, out)
                scores[:, start:stop], aspects[:, start:stop] = out

        threads.share(work, n, grain, cost=n * len(head.table) * 2000)
        return np.where(aspects < 0, np.nan, scores), aspects

    def set_limits(self, stretches: Stretches) -> None:
        assert self.head.units is not None
        self.stretches, (_, spread, _, slack) = stretches, self.head.units.numpy()
        self.limits, self.margins = stretches.limits(spread, slack, self.head.clean)

    def scores(self, steps: Steps) -> tuple[ndarray, ndarray, ndarray]:
        """Each step's score; and for each channel and step, its own score and the change behind it.

        A step's score is the norm of the channels' window scores, or else that of the statistic
        furthest beyond its limit. A change of -1 means that nothing was judged.
        """
        own, changes = np.fmax(steps.statistics[0], 0), steps.aspects
        if self.stretches is None:
            return np.linalg.norm(own, axis=0), own, changes
        bar, statistics = self.head.bar, steps.statistics[1:]
        own = own / np.fmax(self.limits[1, 0, :, None] / bar, 1)  # A channel that often bursts.
        low, high = self.limits[:, 1:, :, None]
        below, above = self.margins[:, 1:, :, None]
        beyond = np.fmax(np.fmax((-statistics - low) / below, (statistics - high) / above), 0)
        excess = windows.SCORE_LIMIT * np.arcsinh(beyond.max(0) / windows.SCORE_LIMIT)
        passed = (excess > 0) * (bar + excess)
        changes = np.where((changes < 0) & ~np.isnan(statistics[0]), len(ASPECTS), changes)
        changes = np.where(passed > own, len(ASPECTS) + beyond.argmax(0), changes)
        total = np.maximum(np.linalg.norm(own, axis=0), passed.max(0))
        return total, np.maximum(own, passed), changes

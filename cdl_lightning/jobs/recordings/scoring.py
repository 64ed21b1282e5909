"""A score for each step of a recording, from the windows over it and from its statistics."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.channels import ChannelProfiles
from cdl_lightning.jobs.recordings.descriptors import ASPECTS, signals_of
from cdl_lightning.jobs.recordings.limits import LOWER, UPPER, BlockMaxima, Limits
from cdl_lightning.jobs.recordings.statistics import (
    RECENT,
    RELATION,
    RELATION_SPAN,
    RUNS,
    SEASON,
    SHORT_SPAN,
    STATISTICS,
    VALUE,
    WINDOWS,
    recent_statistics,
    run_lengths,
    seasonal_errors,
    trailing_medians,
)
from cdl_lightning.kernels import threads
from cdl_lightning.kernels import window_scores as kernels
from cdl_lightning.kernels.windows import LEVEL

# What a score can be put down to: an aspect of the windows, or a statistic beyond its limits.
CHANGES = (*ASPECTS, *STATISTICS[VALUE:])
_VALUE_CHANGE = CHANGES.index("value")
NOT_JUDGED = -1

# The rows of ``StepScorer.runs`` are the three runs among the statistics, and then this one.
_SINCE_GAP = 3
_FROZEN = STATISTICS[RUNS].index("frozen")

# Steps are measured a chunk at a time: about so many samples, but at least so many steps.
_SAMPLES_PER_CHUNK = 2**16
_MIN_CHUNK_STEPS = 4096
# A chunk, and a thread's part of it, are long compared with the earlier steps that they read again.
_MIN_HISTORIES_PER_CHUNK = 4
_MIN_SPANS_PER_THREAD = 8
_MIN_STEPS_PER_THREAD = 2048
_MULTIPLY_ADDS_PER_DESCRIPTOR_AND_STEP = 2000
_KERNEL_WORK_ROWS = 9


class Measurements(NamedTuple):
    """What is measured of consecutive steps, before it is compared with any limit."""

    statistics: ndarray
    """(statistics, channels, steps), with NaN where one could not be measured."""
    top_aspects: ndarray
    """(channels, steps): the aspect that adds most to the windows' score, or ``NOT_JUDGED``."""
    catch_up_rates: ndarray
    """(channels, steps): where a stuck counter rises again, its mean increment since it stuck."""


class Scores(NamedTuple):
    """The scores of consecutive steps."""

    total: ndarray
    """(steps,)."""
    of_channels: ndarray
    """(channels, steps)."""
    changes: ndarray
    """(channels, steps): the number in ``CHANGES`` that is behind a score, or ``NOT_JUDGED``."""


def steps_per_chunk(calibration: Calibration) -> int:
    """How many steps to measure at once."""
    return max(
        _SAMPLES_PER_CHUNK // calibration.windowing.n_channels,
        _MIN_CHUNK_STEPS,
        _MIN_HISTORIES_PER_CHUNK * calibration.n_history_steps,
    )


class StepScorer:
    """Measures and scores a recording's steps in order, with the same results however it is cut.

    ``append`` puts steps in a queue, ``measure_next`` takes them out, and ``score`` judges them.

    Args:
        calibration: What the detector has learned.
        atoms: Its atoms, one in each row.
        is_watching: Whether a window counts only for the steps from its last one on. The windows'
            levels are then left to the statistics, since a watcher's usual level may change.
        segment_length: If not 0, the steps are those of training, whose folds have segments of
            this length. Each window is then scored only by the member that has not seen it.
        continues_training: Whether the first step follows the last one of training.

    Attributes:
        grid: (steps, channels): the ``n_history_steps`` latest measured steps, and then the queue.
        runs: (4, channels): for how long each channel has been frozen, idle and missing, and the
            number of steps since the latest gap in time.
        n_measured: The number of steps that have been taken out of the queue.
        limits: The limits of the statistics, or None if the model has none.
    """

    def __init__(
        self,
        calibration: Calibration,
        atoms: Tensor,
        *,
        is_watching: bool = False,
        segment_length: int = 0,
        continues_training: bool = False,
    ) -> None:
        self._calibration = calibration
        self._n_history_steps = calibration.n_history_steps
        descriptors = calibration.descriptor_records
        if is_watching and calibration.block_maxima is not None:
            descriptors = descriptors[descriptors["aspect"] != LEVEL]
        self._window_scorer = kernels.Scorer(
            descriptors=descriptors,
            atoms=atoms.T.contiguous().numpy(),
            usual_residuals=calibration.usual_residuals.numpy(),
            rule=kernels.Rule(calibration.is_clean, is_watching, segment_length),
        )

        n_channels = calibration.windowing.n_channels
        self.grid = np.full((self._n_history_steps, n_channels), np.nan)
        self.runs = np.zeros((_SINCE_GAP + 1, n_channels))
        self.n_measured = 0
        self._queued_durations = np.empty(0)
        last_samples = calibration.last_samples
        if continues_training and last_samples is not None:
            self.grid = last_samples.masked_fill(last_samples.isinf(), torch.nan).numpy()
            self.runs[_SINCE_GAP] = self._n_history_steps

    @cached_property
    def limits(self) -> Limits | None:
        calibration = self._calibration
        if calibration.block_maxima is None or calibration.profiles is None:
            return None
        block_maxima = BlockMaxima(calibration.block_maxima.numpy(), calibration.block_length)
        return block_maxima.limits(calibration.profiles, calibration.is_clean)

    @property
    def n_queued(self) -> int:
        return len(self.grid) - self._n_history_steps

    def append(self, samples: ndarray, durations: ndarray) -> None:
        """Queue (steps, channels) of samples, whose steps stand for ``durations`` time steps."""
        self.grid = np.concatenate([self.grid, samples])
        self._queued_durations = np.append(self._queued_durations, durations)

    def count_on_from(self, samples: ndarray) -> None:
        """Take the counters' next increments from these samples. Earlier ones stay as they are."""
        counters = list(self._calibration.windowing.counters)
        self.grid[:, counters] += np.nan_to_num(samples[counters] - self.grid[-1, counters])

    def measure_next(self, n_steps: int) -> Measurements:
        """Take ``n_steps`` out of the queue, and measure them.

        Unless the scorer is watching, windows reach ahead. The longest span should then be queued
        beyond these steps, or else the recording is taken to end with the queue.
        """
        windowing = self._calibration.windowing
        start = self._n_history_steps
        stop = start + n_steps
        samples = self.grid[: stop + windowing.longest_span]
        signals = signals_of(samples, windowing.counters, windowing.wrapping_counters)

        statistics = np.full((len(STATISTICS), len(signals), n_steps), np.nan)
        statistics[WINDOWS], top_aspects = self._score_windows(signals, n_steps)
        profiles = self._calibration.profiles
        catch_up_rates = np.full((len(signals), n_steps), np.nan)
        if profiles is not None:  # A model of format 2 judges only windows.
            frozen_at_start = self.runs[_FROZEN]
            runs = self._continue_runs(signals, start, stop, profiles)
            for channel in _restless_counters(windowing.counters, profiles):
                frozen_before = np.append(frozen_at_start[channel], runs[_FROZEN, channel, :-1])
                increments = signals[channel, start - 1 : stop]
                catch_up_rates[channel] = _catch_up_rates(increments, frozen_before)
            statistics[RUNS] = runs[:_SINCE_GAP]
            statistics[RECENT] = recent_statistics(signals, start, stop)
            if any(windowing.seasons):
                statistics[SEASON] = self._seasonal_errors(signals, start, stop, runs[_SINCE_GAP])
            if self._calibration.centres is not None:
                statistics[RELATION] = self._relation_errors(signals, start, stop, profiles)

        self.grid = self.grid[n_steps:]
        self._queued_durations = self._queued_durations[n_steps:]
        self.n_measured += n_steps
        return Measurements(statistics, top_aspects, catch_up_rates)

    def _score_windows(self, signals: ndarray, n_steps: int) -> tuple[ndarray, ndarray]:
        """The windows' score and its top aspect for the next steps, both (channels, steps)."""
        scorer = self._window_scorer
        scores = np.zeros((len(signals), n_steps))
        top_aspects = np.full((len(signals), n_steps), NOT_JUDGED, np.int8)
        step_of_first_sample = self.n_measured - self._n_history_steps

        longest_span = self._calibration.windowing.longest_span
        steps_per_part = max(_MIN_STEPS_PER_THREAD, _MIN_SPANS_PER_THREAD * longest_span)
        row_length = len(scorer.atoms)
        largest_member = np.diff(scorer.descriptors["bounds"]).max()
        work_length = max(min(steps_per_part, n_steps), longest_span, row_length, largest_member)

        def score_parts(parts: threads.Spans) -> None:
            work = np.empty((_KERNEL_WORK_ROWS, work_length))
            for start, stop in parts:
                # Copies are contiguous, which is the one layout that the kernel is compiled for.
                out = (scores[:, start:stop].copy(), top_aspects[:, start:stop].copy())
                first_step = self._n_history_steps + start
                kernels.score_steps(signals, step_of_first_sample, first_step, scorer, work, out)
                scores[:, start:stop], top_aspects[:, start:stop] = out

        cost = n_steps * len(scorer.descriptors) * _MULTIPLY_ADDS_PER_DESCRIPTOR_AND_STEP
        threads.share(score_parts, n_steps, steps_per_part, cost=cost)
        return np.where(top_aspects == NOT_JUDGED, np.nan, scores), top_aspects

    def _continue_runs(
        self, signals: ndarray, start: int, stop: int, profiles: ChannelProfiles
    ) -> ndarray:
        """Carry ``runs`` on to ``stop``, and return them at each step: (4, channels, steps)."""
        durations = self._queued_durations[: stop - start]
        values = signals[:, start:stop]
        previous_values = signals[:, start - 1 : stop - 1]
        is_idle = values == profiles.resting_value[:, None]
        is_frozen = (values == previous_values) & ~is_idle
        is_missing = np.isnan(self.grid[start:stop].T)
        is_unbroken = np.broadcast_to(durations == 1, values.shape)

        is_in_run = np.stack([is_frozen, is_idle, is_missing, is_unbroken])
        runs = run_lengths(is_in_run, durations, earlier_lengths=self.runs)
        self.runs = runs[..., -1].copy()
        return runs

    def _seasonal_errors(
        self, signals: ndarray, start: int, stop: int, steps_since_gap: ndarray
    ) -> ndarray:
        """The statistic "season". It is NaN for a channel that has no season.

        It is also NaN for two seasons after a gap in time, since closing that up shifts the phase.
        """
        seasons = np.array(self._calibration.windowing.seasons)
        errors = seasonal_errors(signals, start, stop, seasons)
        has_season = seasons[:, None] > 0
        is_in_phase = steps_since_gap >= 2 * seasons[:, None] + SHORT_SPAN
        return np.where(has_season & is_in_phase, errors, np.nan)

    def _relation_errors(
        self, signals: ndarray, start: int, stop: int, profiles: ChannelProfiles
    ) -> ndarray:
        """The trailing median of each sample less what the other channels predict for it."""
        centre = profiles.centre[:, None]
        spread = profiles.spread[:, None]
        standardised = (signals[:, start - RELATION_SPAN + 1 : stop] - centre) / spread
        errors = self._calibration.errors(torch.from_numpy(standardised.T)).numpy().T * spread
        errors[~np.isfinite(standardised)] = np.nan
        return trailing_medians(errors, RELATION_SPAN)

    def score(self, measurements: Measurements) -> Scores:
        """Judge measured steps by the limits.

        A step's score is the Euclidean norm of the channels' window scores, or the score of the
        statistic that lies furthest beyond its limit if that is higher.
        """
        window_scores = np.fmax(measurements.statistics[WINDOWS], 0)
        changes = measurements.top_aspects
        if self.limits is None:
            return Scores(np.linalg.norm(window_scores, axis=0), window_scores, changes)

        # A channel that often bursts is scaled down, until its usual bursts are not flagged.
        limit_score = self._calibration.limit_score
        burst_heights = self.limits.bounds[UPPER, WINDOWS, :, None]
        window_scores = window_scores / np.fmax(burst_heights / limit_score, 1)

        excesses = _excesses(measurements.statistics, self.limits)
        top_excess = soft_clipped(excesses.max(0))
        statistic_scores = np.where(top_excess > 0, limit_score + top_excess, 0)

        # A sample that no window covers has still been judged by its value.
        has_value = ~np.isnan(measurements.statistics[VALUE])
        changes = np.where((changes == NOT_JUDGED) & has_value, _VALUE_CHANGE, changes)
        top_statistics = _VALUE_CHANGE + excesses.argmax(0)
        return Scores(
            total=np.maximum(np.linalg.norm(window_scores, axis=0), statistic_scores.max(0)),
            of_channels=np.maximum(window_scores, statistic_scores),
            changes=np.where(statistic_scores > window_scores, top_statistics, changes),
        )


def soft_clipped(excesses: ndarray) -> ndarray:
    """Small excesses as they are, and large ones growing only as their logarithm."""
    return kernels.SCORE_LIMIT * np.arcsinh(excesses / kernels.SCORE_LIMIT)


def _excesses(statistics: ndarray, limits: Limits) -> ndarray:
    """By how many margins each statistic from ``VALUE`` on passes a limit, or else 0."""
    values = statistics[VALUE:]
    bounds = limits.bounds[:, VALUE:, :, None]
    margins = limits.margins[:, VALUE:, :, None]
    below = (-values - bounds[LOWER]) / margins[LOWER]
    above = (values - bounds[UPPER]) / margins[UPPER]
    return np.fmax(np.fmax(below, above), 0)


def statistic_behind(change: int) -> int:
    """The number in ``STATISTICS`` of a change that is not an aspect of the windows."""
    return VALUE + change - _VALUE_CHANGE


def _restless_counters(counters: Iterable[int], profiles: ChannelProfiles) -> list[int]:
    """The counters that do not usually rest, and so are stuck when their increments are 0."""
    return [channel for channel in counters if profiles.resting_value[channel] != 0]


def _catch_up_rates(increments: ndarray, frozen_before: ndarray) -> ndarray:
    """Each rise after increments of 0, shared out among them and itself; NaN at any other step.

    Args:
        increments: A counter's, from one step before the first.
        frozen_before: The length of the frozen run before each step, which omits the first 0.
    """
    ends_standstill = (increments[:-1] == 0) & (increments[1:] > 0)
    return np.where(ends_standstill, increments[1:] / (frozen_before + 2), np.nan)

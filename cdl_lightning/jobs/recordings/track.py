"""Judging consecutive rows: from their samples to the flags of their steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.jobs.recordings.alarms import N_RECENT_TIMES, Flag, flagged_channels
from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.grid import find_gaps, steps_to_advance
from cdl_lightning.jobs.recordings.growing import GrowingDictionary, Novelty
from cdl_lightning.jobs.recordings.recording import WrittenTime
from cdl_lightning.jobs.recordings.scoring import (
    CHANGES,
    Measurements,
    StepScorer,
    soft_clipped,
    steps_per_chunk,
)
from cdl_lightning.jobs.recordings.statistics import STATISTICS, VALUE, WINDOWS

# No statistic compares two samples that are so many steps apart with none between them.
_STEPS_ACROSS_BREAK = 33


class TimedRows(NamedTuple):
    """Rows in the order of their times."""

    values: ndarray
    written_times: list[WrittenTime]
    positions: ndarray
    """Their times in time steps."""
    elapsed: ndarray
    """The time steps that passed before each, or infinity after a break, which is no gap."""

    def part(self, start: int, stop: int | None) -> "TimedRows":
        rows = slice(start, stop)
        return TimedRows(
            self.values[rows], self.written_times[rows], self.positions[rows], self.elapsed[rows]
        )


class Track:
    """A stretch of a recording in which each step is measured with the steps before it.

    Args:
        calibration: What the detector has learned.
        atoms: Its atoms.
        continues_training: Whether the first row follows the last one of training.

    Attributes:
        scorer: It measures the steps, and holds the latest samples.
        recent_times: The times of the latest steps.
    """

    def __init__(self, calibration: Calibration, atoms: Tensor, continues_training: bool) -> None:
        self._calibration = calibration
        self.scorer = StepScorer(
            calibration, atoms, is_watching=True, continues_training=continues_training
        )
        self.recent_times: list[WrittenTime] = []

    def flags(self, rows: TimedRows, dictionary: GrowingDictionary) -> Iterator[Flag]:
        """Judge the next rows by the ``dictionary``, which learns from them."""
        rows_of_steps = self._enqueue(rows)
        chunk_length = steps_per_chunk(self._calibration)
        for start in range(0, len(rows_of_steps), chunk_length):
            chunk_rows = rows_of_steps[start : start + chunk_length]
            n_earlier = len(self.recent_times)
            times = self.recent_times + [rows.written_times[row] for row in chunk_rows.tolist()]
            self.recent_times = times[-N_RECENT_TIMES:]

            first_step = dictionary.n_steps
            measurements = self.scorer.measure_next(len(chunk_rows))
            novelty = dictionary.judge(measurements.statistics)
            # A stuck counter that catches up at a usual rate has recovered, and is no worse.
            catches_up = measurements.catch_up_rates <= dictionary.rules["high"][VALUE][:, None]
            excesses = np.where(catches_up, 0, novelty.excesses)
            for t, channel, score, change in self._flagged(measurements, novelty):
                stop = n_earlier + t + 1
                yield Flag(
                    channel=channel,
                    position=float(rows.positions[chunk_rows[t]]),
                    step=first_step + t,
                    score=score,
                    change=change,
                    excess=float(excesses[channel, t]),
                    times=times[max(stop - N_RECENT_TIMES, 0) : stop],
                )

    def _enqueue(self, rows: TimedRows) -> ndarray:
        """Put the rows on the grid. Returns each step's row, or the next row where it has none."""
        follows_break = np.isinf(rows.elapsed)
        advances = np.where(follows_break, _STEPS_ACROSS_BREAK, steps_to_advance(rows.elapsed))
        row_steps = np.cumsum(advances, dtype=int) - 1
        n_steps = row_steps[-1] + 1
        samples = np.full((n_steps, rows.values.shape[1]), np.nan)
        samples[row_steps] = rows.values
        rows_of_steps = row_steps.searchsorted(np.arange(n_steps))

        durations = np.where(follows_break[rows_of_steps], 0.0, 1.0)  # So a break is no gap.
        durations[row_steps] = 1
        gaps = find_gaps(row_steps[~follows_break], rows.elapsed[~follows_break])
        durations[gaps.last_steps] = gaps.durations
        self.scorer.append(samples, durations)
        return rows_of_steps

    def _flagged(
        self, measurements: Measurements, novelty: Novelty
    ) -> Iterator[tuple[int, int, float, str]]:
        """The step, channel, score and change of each flag, the worst of a step first.

        Windows keep their own score. Any other statistic scores as in a scan, with the radius in
        place of the margin.
        """
        threshold = self._calibration.threshold
        steps = np.flatnonzero(novelty.in_radii.any((0, 1)))
        in_radii = novelty.in_radii[..., steps]
        scores = self._calibration.limit_score + soft_clipped(in_radii - 1)
        scores[WINDOWS] = measurements.statistics[WINDOWS][:, steps]
        scores[in_radii == 0] = 0
        top_statistics = scores.argmax(0)
        top_scores = scores.max(0).astype(np.float32)  # As precise as a scan's scores.
        for number, t in enumerate(steps.tolist()):
            for channel in flagged_channels(top_scores[:, number], threshold):
                change = STATISTICS[top_statistics[channel, number]]
                if change == "windows":
                    change = CHANGES[measurements.top_aspects[channel, t]]
                yield t, channel, float(top_scores[channel, number]), change

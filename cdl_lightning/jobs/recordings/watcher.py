"""Going on with a recording as its rows arrive, and saving the state from which to continue."""

from collections.abc import Sized
from datetime import date, datetime
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import safetensors
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor

from cdl_lightning.base.files import Location
from cdl_lightning.data.schema import Schema
from cdl_lightning.jobs.recordings.alarms import AlarmTracker, ChannelAlarm, RaisedAlarm
from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.grid import find_gaps, place_on_grid, steps_to_advance
from cdl_lightning.jobs.recordings.limits import BlockMaxima
from cdl_lightning.jobs.recordings.reading import is_path, is_series, read_recording
from cdl_lightning.jobs.recordings.recording import Recording, WrittenTime
from cdl_lightning.jobs.recordings.repeats import RowMemory
from cdl_lightning.jobs.recordings.scoring import StepScorer, steps_per_chunk
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.heads import Interval
from cdl_lightning.model.tensor_file import Contents, FileFormat, Json, NewerFormatError, checksum
from cdl_lightning.reading import Layout, is_frame

_STATE = FileFormat("cdl_lightning_watcher", "watcher's state", version=1)

_StoredTime: TypeAlias = float | str | np.number | dict[str, str]


class _Arrivals(NamedTuple):
    """The new rows of one update, in the order in which they are taken."""

    values: ndarray
    written_times: list[WrittenTime]
    elapsed: ndarray
    """The number of time steps that passed before each."""


class Watcher:
    """Scores a recording's rows as they arrive, and raises each alarm once.

    A step's score rests only on that step and earlier ones, so no later row changes an alarm.
    Unless training was clean, the limits follow the recording. But a block that ends during a
    channel's alarm is left out of its limits, so that a lasting failure never becomes usual.

    Args:
        calibration: What the detector has learned.
        atoms: Its atoms.
        state: A file that ``save`` wrote. Without one, it begins where training ended.

    Attributes:
        n_repeated: The number of rows that were passed over, because they were not new.
    """

    def __init__(
        self, calibration: Calibration, atoms: Tensor, state: Location | None = None
    ) -> None:
        self._calibration = calibration
        self._model_checksum = checksum({"threshold": calibration.threshold}, {"atoms": atoms})
        self._scorer = StepScorer(calibration, atoms, is_causal=True, continues_training=True)
        self._alarms = AlarmTracker(calibration)
        training_end = -np.inf if calibration.last_time is None else calibration.last_time
        self._memory = RowMemory(horizon=training_end, clock=training_end)
        self._n_rows = 0
        self.n_repeated = 0
        if state is not None:
            self._restore(state)

    @property
    def ongoing(self) -> list[Interval]:
        """The alarms that have not ended, each up to its latest flagged row."""
        return list(self._alarms.ongoing(self._scorer.n_measured).values())

    def update(self, rows: UserInput) -> list[Interval]:
        """Take the recording's next rows, and return the alarms that they raise.

        Args:
            rows: An array, a frame, a file, or a single row.
        """
        return [alarm.interval for alarm in self.raise_alarms(rows, Layout())]

    def raise_alarms(self, rows: UserInput, layout: Layout) -> list[RaisedAlarm]:
        """As ``update``, but it reads a file by ``layout``, and names each alarm's change."""
        windowing = self._calibration.windowing
        rows = _as_rows(rows, windowing.channels)
        if not is_path(rows) and isinstance(rows, Sized) and not len(rows):
            return []
        clock = self._memory.clock
        nearby_time = clock if np.isfinite(clock) else None
        arrivals = self._take_new_rows(read_recording(rows, layout, windowing, nearby_time))
        if not len(arrivals.values):
            return []
        step_times = self._enqueue(arrivals)
        return self._score_queue(step_times)

    def _take_new_rows(self, recording: Recording) -> _Arrivals:
        """Read and check every row, and only then change the state, so a bad row changes none."""
        windowing = self._calibration.windowing
        batches = list(recording.batches())
        values = np.concatenate([batch.values for batch in batches]).astype(float)
        written_times = [time for batch in batches for time in batch.written_times]
        place_on_grid(recording, windowing)  # This refuses another rate.

        elapsed = np.ones(len(values))
        if recording.times is None:
            positions = self._n_rows + np.arange(len(values))
            written_times = (positions * (recording.time_step or 1)).tolist()
        elif windowing.time_step:
            new_rows, elapsed = self._memory.take_new_rows(
                values, recording.times, windowing.time_step
            )
            self.n_repeated += len(values) - len(new_rows)
            values = values[new_rows]
            written_times = [written_times[row] for row in new_rows]
        self._n_rows += len(values)
        return _Arrivals(values, written_times, elapsed)

    def _enqueue(self, arrivals: _Arrivals) -> list[WrittenTime]:
        """Put the rows on the grid, where a late one is the next step. Returns each step's time."""
        row_steps = np.cumsum(steps_to_advance(arrivals.elapsed), dtype=int) - 1
        n_steps = row_steps[-1] + 1
        samples = np.full((n_steps, arrivals.values.shape[1]), np.nan)
        samples[row_steps] = arrivals.values
        gaps = find_gaps(row_steps, arrivals.elapsed)
        durations = np.ones(n_steps)
        durations[gaps.last_steps] = gaps.durations
        self._scorer.append(samples, durations)

        # A step with no row has the next row's time.
        next_rows = row_steps.searchsorted(np.arange(n_steps))
        return [arrivals.written_times[row] for row in next_rows]

    def _score_queue(self, step_times: list[WrittenTime]) -> list[RaisedAlarm]:
        """Score the queued steps a chunk at a time, and return the alarms that they raise."""
        scorer = self._scorer
        raised_alarms = []
        start = 0
        while scorer.n_queued:
            n_steps = self._next_chunk_length()
            first_step = scorer.n_measured
            measurements = scorer.measure_next(n_steps)
            times = step_times[start : start + n_steps]
            raised_alarms += self._alarms.update(first_step, scorer.score(measurements), times)
            self._update_limits(measurements.statistics)
            start += n_steps
        return raised_alarms

    def _next_chunk_length(self) -> int:
        """A chunk stops at the end of a block, because the limits change there."""
        n_steps = min(self._scorer.n_queued, steps_per_chunk(self._calibration))
        if self._scorer.block_maxima is None:
            return n_steps
        return min(n_steps, self._scorer.block_maxima.n_remaining)

    def _update_limits(self, statistics: ndarray) -> None:
        """Add a chunk to the present block. If that is then full, let the limits follow it."""
        block_maxima = self._scorer.block_maxima
        if block_maxima is None:
            return
        block_maxima.add(statistics)
        if block_maxima.n_remaining:
            return
        if self._calibration.is_clean:  # The limits stay those of training.
            block_maxima.n_filled = 0
            return
        channels_in_alarm = list(self._alarms.ongoing(self._scorer.n_measured))
        block_maxima.forget_channels(channels_in_alarm)
        block_maxima.begin_next_block()
        self._scorer.set_limits(block_maxima)

    def save(self, path: Location) -> None:
        """Write the state atomically, so that ``watch(path)`` can go on from it.

        Args:
            path: The file to write. docs/model-file.md lists its fields.
        """
        scorer = self._scorer
        alarms = self._alarms
        header: Json = {
            "model": self._model_checksum,
            "counts": [scorer.n_measured, alarms.last_raised_step, self._n_rows],
            "times": [self._memory.horizon, self._memory.clock],
            "seen": list(self._memory.times_by_hash.items()),
            "labels": [_store_time(time) for time in alarms.recent_times],
            "open": [_store_alarm(channel, alarm) for channel, alarm in alarms.latest.items()],
            "stretch": None,
        }
        tensors = {"grid": torch.tensor(scorer.grid), "runs": torch.tensor(scorer.runs)}
        if scorer.block_maxima is not None:
            header["stretch"] = [scorer.block_maxima.block_length, scorer.block_maxima.n_filled]
            tensors["maxima"] = torch.tensor(scorer.block_maxima.values)
        _STATE.write(path, _STATE.seal(Contents(header, tensors)))

    def _restore(self, path: Location) -> None:
        """The inverse of ``save``."""
        header, tensors = _read_state(path)
        if header["model"] != self._model_checksum:
            raise ValueError(f"{path} is the state of another model; begin a new one")
        arrays = {name: tensor.numpy().copy() for name, tensor in tensors.items()}

        scorer = self._scorer
        alarms = self._alarms
        scorer.n_measured, alarms.last_raised_step, self._n_rows = header["counts"]
        scorer.grid = arrays["grid"]
        scorer.runs = arrays["runs"]
        if header["stretch"]:
            block_length, n_filled = header["stretch"]
            scorer.set_limits(BlockMaxima(arrays["maxima"], block_length, n_filled))

        horizon, clock = header["times"]
        self._memory = RowMemory(horizon, clock, times_by_hash=dict(header["seen"]))
        alarms.recent_times.extend(_restore_time(time) for time in header["labels"])
        for channel, last_flagged_step, is_raised, start, end, score, name in header["open"]:
            interval = Interval(_restore_time(start), _restore_time(end), score, name)
            alarms.latest[channel] = ChannelAlarm(last_flagged_step, is_raised, interval)


def _as_rows(rows: UserInput, channels: Schema) -> UserInput:
    """Turn a single row into a table of one row, and leave any other input as it is.

    A single row is a number, a list of the channels' values, or a row of a pandas frame.
    """
    if is_series(rows):
        is_pandas = hasattr(rows, "iloc")
        is_row_of_frame = is_pandas and rows.index.isin(channels.columns or ()).any()
        return rows.to_frame().T.infer_objects() if is_row_of_frame else rows
    if is_path(rows) or is_frame(rows):
        return rows
    array_like = cast(ArrayLike, rows)
    is_one_row = np.shape(array_like) in ((), (channels.n_features,))
    return np.reshape(array_like, (1, -1)) if is_one_row else rows


def _read_state(path: Location) -> Contents:
    try:
        return _STATE.unseal(_STATE.read(path))
    except NewerFormatError as error:
        raise ValueError(f"{path} is of a later format; upgrade cdl_lightning") from error
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is not the state of a watcher") from error


def _store_alarm(channel: int, alarm: ChannelAlarm) -> list[object]:
    interval = alarm.interval
    times = [_store_time(interval.start), _store_time(interval.end)]
    return [
        channel,
        alarm.last_flagged_step,
        alarm.is_raised,
        *times,
        interval.score,
        interval.channel,
    ]


def _store_time(time: WrittenTime) -> _StoredTime:
    """A time as JSON can hold it. Whatever is neither a date nor a number becomes text."""
    if isinstance(time, date):
        return {"date": time.isoformat()}
    if isinstance(time, int | float | np.number):
        return time
    return str(time)


def _restore_time(stored: float | str | dict[str, str]) -> WrittenTime:
    if not isinstance(stored, dict):
        return stored
    text = stored["date"]
    has_time_of_day = "T" in text
    return datetime.fromisoformat(text) if has_time_of_day else date.fromisoformat(text)

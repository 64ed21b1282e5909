"""All that a watcher knows, and its file. docs/model-file.md has the fields."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import safetensors
import torch
from numpy import ndarray
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured
from torch import Tensor

from cdl_lightning.base.files import Location
from cdl_lightning.jobs.recordings.alarms import Alarm, AlarmTracker
from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.growing import GrowingDictionary
from cdl_lightning.jobs.recordings.timeline import Timeline
from cdl_lightning.jobs.recordings.track import Track
from cdl_lightning.jobs.recordings.written_times import restore_time, store_time
from cdl_lightning.kernels.growing import PROTOTYPE, STREAM
from cdl_lightning.model.heads import Interval
from cdl_lightning.model.tensor_file import Contents, FileFormat, Json, NewerFormatError, checksum

_STATE = FileFormat("cdl_lightning_watcher", "watcher's state", version=2)


@dataclass
class WatcherState:
    """The parts of a watcher that change as rows arrive."""

    model_checksum: str
    track: Track
    dictionary: GrowingDictionary
    alarms: AlarmTracker
    timeline: Timeline
    """If training had no times, only its clock is used, which counts the rows from 0."""
    last_update_steps: float = 0
    """The number of time steps that the latest update spanned, or 0 before the first."""

    @classmethod
    def after_training(cls, calibration: Calibration, atoms: Tensor) -> Self:
        time_step = calibration.windowing.time_step or 1
        training_end = -time_step if calibration.last_time is None else calibration.last_time
        return cls(
            model_checksum=checksum({"threshold": calibration.threshold}, {"atoms": atoms}),
            track=Track(calibration, atoms, continues_training=True),
            dictionary=GrowingDictionary(calibration),
            alarms=AlarmTracker(calibration),
            timeline=Timeline(time_step, training_end, spans=np.array([[-np.inf, training_end]])),
        )

    @property
    def position(self) -> float:
        """The clock in time steps."""
        return self.timeline.clock / self.timeline.time_step

    def save(self, path: Location) -> None:
        scorer = self.track.scorer
        header: Json = {
            "model": self.model_checksum,
            "clock": self.timeline.clock,
            "last_update_steps": self.last_update_steps,
            "n_track_steps": scorer.n_measured,
            "n_judged_steps": self.dictionary.n_steps,
            "recent_times": [store_time(time) for time in self.track.recent_times],
            "alarms": [_store_alarm(alarm) for alarm in self.alarms.alarms],
            "last_raised_position": self.alarms.last_raised_position,
        }
        arrays = {
            "grid": scorer.grid,
            "runs": scorer.runs,
            "streams": structured_to_unstructured(self.dictionary.streams),
            "prototypes": structured_to_unstructured(self.dictionary.prototypes),
            "last_disturbed": self.dictionary.last_disturbed,
            "spans": self.timeline.spans,
            "row_times": self.timeline.times,
            "row_hashes": self.timeline.hashes.view(np.int64),
        }
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        _STATE.write(path, _STATE.seal(Contents(header, tensors)))

    def restore(self, path: Location) -> None:
        """Turn the state at the end of training into the one that is saved in ``path``."""
        header, tensors = _read(path)
        if header["model"] != self.model_checksum:
            raise ValueError(f"{path} is the state of another model; begin a new one")
        arrays = {name: tensor.numpy().copy() for name, tensor in tensors.items()}
        self.track.scorer.grid = arrays["grid"]
        self.track.scorer.runs = arrays["runs"]
        if header["format_version"] == 1:
            self._restore_format_1(header, arrays)
        else:
            self._restore_format_2(header, arrays)

    def _restore_format_2(self, header: Json, arrays: dict[str, ndarray]) -> None:
        self.last_update_steps = header["last_update_steps"]
        self.track.scorer.n_measured = header["n_track_steps"]
        self.track.recent_times = [restore_time(time) for time in header["recent_times"]]

        self.dictionary.n_steps = header["n_judged_steps"]
        self.dictionary.streams = unstructured_to_structured(arrays["streams"], STREAM)
        self.dictionary.prototypes = unstructured_to_structured(arrays["prototypes"], PROTOTYPE)
        self.dictionary.last_disturbed = arrays["last_disturbed"]

        self.alarms.alarms = [_restore_alarm(fields) for fields in header["alarms"]]
        self.alarms.last_raised_position = header["last_raised_position"]

        self.timeline.clock = header["clock"]
        self.timeline.spans = arrays["spans"]
        self.timeline.times = arrays["row_times"]
        self.timeline.hashes = arrays["row_hashes"].view(np.uint64)

    def _restore_format_1(self, header: Json, arrays: dict[str, ndarray]) -> None:
        """It counted in steps, and had block maxima in place of prototypes."""
        n_steps, last_raised_step, n_rows = header["counts"]
        self.track.scorer.n_measured = n_steps
        self.track.recent_times = [restore_time(time) for time in header["labels"]]
        self.dictionary.n_steps = n_steps
        if "maxima" in arrays:
            self.dictionary.learn_extremes(arrays["maxima"])

        horizon, clock = header["times"]
        if header["seen"]:
            hashes, times = zip(*header["seen"], strict=True)
            self.timeline.hashes = np.array(hashes, np.uint64)
            self.timeline.times = np.array(times)
            self.timeline.spans = np.array([[-np.inf, horizon]])
            self.timeline.clock = clock
        else:
            self.timeline.clock += n_rows * self.timeline.time_step

        position_of_step_0 = self.position - (n_steps - 1)
        self.alarms.last_raised_position = position_of_step_0 + last_raised_step
        for channel, last_flagged_step, is_raised, start, end, score, name in header["open"]:
            position = position_of_step_0 + last_flagged_step
            alarm = Alarm(
                channel=channel,
                interval=Interval(restore_time(start), restore_time(end), score, name),
                first_position=position,
                last_position=position,
                first_step=last_flagged_step,
                is_raised=is_raised,
                last_value_position=position,
                onset_position=position,  # So the next values count as reported.
            )
            self.alarms.alarms.append(alarm)
            self.dictionary.last_disturbed[channel] = last_flagged_step


def _read(path: Location) -> Contents:
    try:
        return _STATE.unseal(_STATE.read(path))
    except NewerFormatError as error:
        raise ValueError(f"{path} is of a later format; upgrade cdl_lightning") from error
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is not the state of a watcher") from error


def _store_alarm(alarm: Alarm) -> Json:
    start, end, score, name = alarm.interval
    return vars(alarm) | {"interval": [store_time(start), store_time(end), score, name]}


def _restore_alarm(fields: Json) -> Alarm:
    start, end, score, name = fields["interval"]
    interval = Interval(restore_time(start), restore_time(end), score, name)
    return replace(Alarm(**fields), interval=interval)

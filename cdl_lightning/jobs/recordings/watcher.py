"""Going on with a recording as its rows arrive."""

from collections.abc import Iterator

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.checks import warn
from cdl_lightning.base.files import Location
from cdl_lightning.jobs.recordings.alarms import RaisedAlarm
from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.growing import GrowingDictionary
from cdl_lightning.jobs.recordings.timeline import RowKinds
from cdl_lightning.jobs.recordings.track import TimedRows, Track
from cdl_lightning.jobs.recordings.updates import Update, read_update
from cdl_lightning.jobs.recordings.watcher_state import WatcherState
from cdl_lightning.jobs.recordings.written_times import KnownTime, restore_time, written_like
from cdl_lightning.kernels.windows import LONGEST_HOLE
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.heads import Interval
from cdl_lightning.reading import Layout

# A length is a whole multiple of an update's if it is within this share of one update from that.
_LATE_UPDATE_TOLERANCE = 0.05
# If more updates than this are missing in a row, that is an outage.
_MAX_LATE_UPDATES = 2


class Watcher:
    """Judges a recording's rows as they arrive, and raises one alarm for each new event.

    A step's verdict rests only on that step and earlier ones, so no later row changes an alarm.
    Rows that do not continue the recording, such as late ones, are judged on a track of their own.

    The ``watch`` method of a ``SeriesDetector`` or of its ``Model`` gives one.

    Attributes:
        n_repeated: The number of rows that were passed over, because they were not new.
    """

    def __init__(
        self, calibration: Calibration, atoms: Tensor, state: Location | None = None
    ) -> None:
        """Begin to watch.

        Args:
            calibration: What the detector has learned.
            atoms: Its atoms.
            state: A file that ``save`` wrote. Without one, it begins where training ended.
        """
        self._calibration = calibration
        self._atoms = atoms
        self._state = WatcherState.after_training(calibration, atoms)
        self._notes: list[str] = []
        self.n_repeated = 0
        if state is not None:
            self._state.restore(state)

    @property
    def ongoing(self) -> list[Interval]:
        """The alarms that have not ended, each up to its latest flagged row."""
        return [alarm.interval for alarm in self._state.alarms.ongoing(self._state.position)]

    def update(self, rows: UserInput) -> list[Interval]:
        """Take more rows, and return the alarms that they raise.

        A warning names the rows that are late, corrected, misdated or not new.

        Args:
            rows: An array, a frame, a file, a list of dicts, or a single row.
        """
        alarms = self.raise_alarms(rows, Layout())
        warn(self.notes)
        return [alarm.interval for alarm in alarms]

    @property
    def notes(self) -> tuple[str, ...]:
        """What there is to say about the rows of the latest update."""
        return tuple(self._notes)

    def accept(self, channel: str | int | None = None) -> list[Interval]:
        """Take the ongoing alarms as usual, or if there are none the latest, and return them.

        Such values raise no further alarm, but others still do.

        Args:
            channel: The name or the number of the one channel whose alarm to accept.
        """
        state = self._state
        channels = self._channel_numbers(channel)
        ongoing = state.alarms.ongoing(state.position)
        alarms = [alarm for alarm in ongoing if alarm.channel in channels]
        if not alarms:
            alarms = [alarm for alarm in state.alarms.alarms if alarm.channel in channels][-1:]
        for alarm in alarms:
            state.dictionary.accept(alarm.channel, alarm.first_step)
            alarm.is_accepted = True
        return [alarm.interval for alarm in alarms]

    def save(self, path: Location) -> None:
        """Write the state atomically, so that ``watch(path)`` can go on from it.

        Args:
            path: The file to write or replace.
        """
        self._state.save(path)

    def raise_alarms(self, rows: UserInput, layout: Layout) -> list[RaisedAlarm]:
        """As ``update``, but it reads a file by ``layout``, and leaves its ``notes`` unsaid.

        :meta private:
        """
        timeline = self._state.timeline
        # Every row is read and checked before the state changes, so a bad row changes nothing.
        update = read_update(rows, layout, self._calibration.windowing, nearby_time=timeline.clock)
        self._notes = list(update.notes)
        if not len(update.values):
            return []
        if update.times is None:
            return self._judge(self._state.track, self._numbered_on(update), self._state.dictionary)

        if self._calibration.last_time is None and not len(timeline.times):  # As in format 2.
            timeline.clock = float(update.times.min()) - timeline.time_step
        kinds = timeline.take(update.times, update.values)
        self.n_repeated += len(kinds.repeated)
        self._notes += _notes_on(update, kinds)
        alarms = self._judge_apart(update, kinds.late)
        alarms += self._judge_following(update, kinds)
        alarms += self._judge_apart(update, kinds.corrected)
        return alarms + self._judge_apart(update, kinds.far_ahead)

    def _numbered_on(self, update: Update) -> TimedRows:
        """Rows that have no times, at the steps after the clock, which then moves past them."""
        timeline = self._state.timeline
        n_rows = len(update.values)
        positions = self._state.position + np.arange(1, n_rows + 1)
        times = positions * timeline.time_step
        if self._calibration.last_time is not None:
            written_times = written_like(self._known_time(), times)
        elif self._calibration.windowing.time_step:  # A sound's times are seconds.
            written_times = times.tolist()
        else:
            written_times = positions.astype(int).tolist()
        timeline.clock = float(times[-1])
        return TimedRows(update.values, written_times, positions, elapsed=np.ones(n_rows))

    def _known_time(self) -> KnownTime:
        """The clock, with the time that was written for it."""
        clock = self._state.timeline.clock
        if self._state.track.recent_times:
            return KnownTime(clock, self._state.track.recent_times[-1])
        stored = self._calibration.last_written_time
        return KnownTime(clock, clock if stored is None else restore_time(stored))

    def _judge_following(self, update: Update, kinds: RowKinds) -> list[RaisedAlarm]:
        """Judge the rows that continue the recording."""
        state = self._state
        rows = self._following_rows(update, kinds)
        alarms = []
        start = 0
        # When clocks go back, a counter has gone on counting through the hour that was repeated.
        superseding = kinds.superseding.tolist() if self._calibration.windowing.counters else []
        for row in superseding:
            assert update.times is not None
            stop = int(update.times[kinds.following].searchsorted(update.times[row], side="right"))
            alarms += self._judge(state.track, rows.part(start, stop), state.dictionary)
            state.track.scorer.count_on_from(update.values[row])
            start = stop
        return alarms + self._judge(state.track, rows.part(start, None), state.dictionary)

    def _following_rows(self, update: Update, kinds: RowKinds) -> TimedRows:
        """The rows that continue the recording, with the time that passed before the first.

        That time is a break, and no gap, if the clock was wrong or late updates may yet fill it.
        """
        if not len(kinds.following):
            return TimedRows(update.values[:0], [], positions=np.empty(0), elapsed=np.empty(0))
        state = self._state
        rows = self._timed_rows(update, kinds.following)
        if kinds.previous_clock is None:
            self._notes.append(
                f"The times go back to {rows.written_times[0]}, so those that were far ahead are "
                "taken to have been wrong."
            )
            rows.elapsed[0] = np.inf
        else:
            rows.elapsed[0] = rows.positions[0] - kinds.previous_clock / state.timeline.time_step

        n_steps = float(np.ptp(rows.positions)) + 1
        update_lengths = np.array([n_steps, state.last_update_steps or n_steps])
        state.last_update_steps = n_steps
        n_missing_rows = rows.elapsed[0] - 1
        if _awaits_updates(n_missing_rows, update_lengths):
            self._notes.append(
                f"About {n_missing_rows:,.0f} rows before {rows.written_times[0]} have not "
                "arrived. They will be judged if they do."
            )
            rows.elapsed[0] = np.inf
        return rows

    def _judge_apart(self, update: Update, row_numbers: ndarray) -> list[RaisedAlarm]:
        """Judge rows without those before them. The gaps between them say nothing."""
        if not len(row_numbers):
            return []
        rows = self._timed_rows(update, row_numbers)
        rows.elapsed[rows.elapsed > LONGEST_HOLE] = np.inf
        track = Track(self._calibration, self._atoms, continues_training=False)
        return self._judge(track, rows, self._state.dictionary.for_other_rows())

    def _timed_rows(self, update: Update, row_numbers: ndarray) -> TimedRows:
        assert update.times is not None
        positions = update.times[row_numbers] / self._state.timeline.time_step
        return TimedRows(
            values=update.values[row_numbers],
            written_times=[update.written_times[row] for row in row_numbers.tolist()],
            positions=positions,
            elapsed=np.diff(positions, prepend=positions[0] - 1),
        )

    def _judge(
        self, track: Track, rows: TimedRows, dictionary: GrowingDictionary
    ) -> list[RaisedAlarm]:
        if not len(rows.values):
            return []
        n_accepted = dictionary.n_accepted
        alarms = map(self._state.alarms.take, track.flags(rows, dictionary))
        raised_alarms = [alarm for alarm in alarms if alarm is not None]
        for channel in np.flatnonzero(dictionary.n_accepted > n_accepted).tolist():
            name = self._calibration.windowing.channels.name_of(channel)
            self._notes.append(
                f"By {rows.written_times[-1]}, a change of {name!r} has lasted so long that it "
                "counts as usual."
            )
        return raised_alarms

    def _channel_numbers(self, channel: str | int | None) -> range:
        """The number of the channel that has this name or number, or those of all for None."""
        channels = self._calibration.windowing.channels
        if channel is None:
            return range(channels.n_features)
        names = [str(channels.name_of(number)) for number in range(channels.n_features)]
        if isinstance(channel, int | np.integer) and 0 <= channel < len(names):
            return range(channel, channel + 1)
        if channel not in names:
            raise ValueError(f"there is no channel {channel!r}; they are {', '.join(names)}")
        return range(names.index(channel), names.index(channel) + 1)


def _awaits_updates(gap_length: float, update_lengths: ndarray) -> bool:
    """Whether a gap between two updates is just the room for one or two more, as with daily files.

    That is so if the gap and the longer update are whole multiples of the shorter one.
    """
    shorter = update_lengths.min()
    if shorter <= LONGEST_HOLE or gap_length > (_MAX_LATE_UPDATES + 0.5) * shorter:
        return False
    multiples = np.append(update_lengths, gap_length) / shorter
    whole_multiples = multiples.round().clip(min=1)
    return bool(np.abs(multiples - whole_multiples).max() <= _LATE_UPDATE_TOLERANCE)


def _notes_on(update: Update, kinds: RowKinds) -> Iterator[str]:
    """A sentence on each kind of row that did not simply continue the recording."""
    fates = [
        (kinds.repeated, "were not new, and were passed over"),
        (kinds.late, "came late, and were judged"),
        (kinds.corrected, "repeat a time with other values, and were judged again"),
        (kinds.far_ahead, "are dated far ahead; they were judged, and do not move the clock"),
    ]
    for row_numbers, fate in fates:
        if len(row_numbers):
            first = update.written_times[row_numbers[0]]
            last = update.written_times[row_numbers[-1]]
            yield f"{len(row_numbers):,} row(s), from {first} to {last}, {fate}."
    if len(kinds.repeated) == len(update.values):
        yield f"Nothing in {update.name} is new: the log may have stopped, or its clock gone back."

"""Goes on with a recording as its rows arrive, and raises each alarm once."""

import os
from collections import deque
from datetime import date, datetime
from itertools import islice
from typing import Any

import numpy as np
import safetensors
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.files import Location
from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.jobs.recordings.limits import HISTORY, Stretches
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.recordings.recording import gaps_before, moves_for
from cdl_lightning.jobs.recordings.scan import chunk_steps
from cdl_lightning.jobs.recordings.scoring import CHANGES, Calibration, Tracer
from cdl_lightning.model.heads import Interval
from cdl_lightning.model.tensor_file import Contents, FileFormat, NewerFormatError, checksum
from cdl_lightning.reading import Layout

_STATE = FileFormat("cdl_lightning_watcher", "watcher's state", version=1)
# So many rows are known again if they are sent twice. The clock is the latest of the last times.
_REMEMBERED, _CLOCK_ROWS = 1024, 16
# An alarm ends after a window's length with no flag, but within these bounds.
_QUIET = 32, 100


class Watcher:
    """A step's score rests only on that step and earlier ones, so no later row changes an alarm.

    Unless training was clean, the limits follow the recording; but a stretch that ends within an
    alarm is left out of them, so a failure that lasts never becomes usual.

    Attributes:
        n_repeated: The rows that were passed over, as they had been seen before.
    """

    def __init__(self, head: Calibration, atoms: Tensor, state: Location | None = None) -> None:
        self._head, self._tracer = head, Tracer(head, atoms, causal=True, continues=True)
        self._model = checksum({"threshold": head.threshold}, {"atoms": atoms})
        self._quiet = int(np.clip(head.windowing.window, *_QUIET))
        self._seen: dict[int, float] = {}
        """The latest rows' hashes and times. No row is new that is as old as ``_oldest``."""
        self._oldest = self._clock = -np.inf if head.last_time is None else head.last_time
        self._labels: deque[Any] = deque(maxlen=HISTORY)
        self._open: dict[int, tuple[int, bool, Interval]] = {}
        """For a channel in an alarm: its last flagged step, whether it is raised, and the alarm."""
        self._last_raised, self._n_rows, self.n_repeated = -head.history, 0, 0
        if state is not None:
            self._restore(state)

    @property
    def ongoing(self) -> list[Interval]:
        """The alarms that have not ended, each up to its latest flagged row."""
        return list(self._lasting().values())

    def update(self, rows: Any) -> list[Interval]:
        """The alarms that these rows raise. They may be an array, a frame, a file, or one row."""
        return [Interval(*line[:4]) for line in self.lines(rows, Layout())]

    def lines(self, rows: Any, layout: Layout) -> list[tuple[Any, ...]]:
        """The same, with each alarm's change."""
        windowing = self._head.windowing
        rows = _as_rows(rows, windowing.channels)
        if not isinstance(rows, str | os.PathLike) and not len(rows):
            return []
        near = self._clock if np.isfinite(self._clock) else None
        recording, found = read_recording(rows, layout, windowing, near), []
        blocks = list(recording.blocks())  # A bad row must stop the update before it has begun.
        x = np.concatenate([block.rows for block in blocks]).astype(float)
        labels: Any = [label for block in blocks for label in block.ids]  # type: ignore[union-attr]
        passed = np.ones(len(x))
        recording.placed(windowing)  # Refuses another rate.
        if recording.times is None:
            labels = ((self._n_rows + np.arange(len(x))) * (recording.step or 1)).tolist()
        elif windowing.step:
            new, passed = self._new_rows(x, recording.times, windowing.step)
            x, labels = x[new], [labels[row] for row in new]
        self._n_rows += len(x)
        places = np.cumsum(moves_for(passed), dtype=int) - 1
        grid = np.full((places[-1] + 1 if len(x) else 0, x.shape[1]), np.nan)
        lengths, (ends, spans) = np.ones(len(grid)), gaps_before(places, passed)
        grid[places], lengths[ends] = x, spans
        # A place with no row is known by the next row's time.
        labels = iter([labels[row] for row in places.searchsorted(np.arange(len(grid)))])
        self._tracer.extend(grid, lengths)
        while self._tracer.n_waiting:
            found += self._advance(labels)
        return found

    def _new_rows(self, x: ndarray, times: ndarray, step: float) -> tuple[list[int], ndarray]:
        """Their numbers, and the steps that passed before each. A late row counts as the next."""
        order = range(len(x))[:: -1 if len(x) > 2 and (np.diff(times) < 0).all() else 1]
        hashes, new, passed = row_hashes(np.column_stack([times, x])).tolist(), [], []
        for row, time in zip(order, times[order].tolist(), strict=True):
            if time <= self._oldest or hashes[row] in self._seen:
                self.n_repeated += 1
                continue
            new.append(row)
            passed.append((time - self._clock) / step if np.isfinite(self._clock) else 1)
            self._seen[hashes[row]] = time
            self._clock = max(islice(reversed(self._seen.values()), _CLOCK_ROWS))
            if len(self._seen) > _REMEMBERED:
                forgotten = self._seen.pop(next(iter(self._seen)))
                self._oldest = forgotten if self._oldest < forgotten < time else self._oldest
        return new, np.array(passed)

    def _advance(self, labels: Any) -> list[tuple[Any, ...]]:
        """At most to the end of a stretch, where the limits change."""
        head, tracer, stretches, found = self._head, self._tracer, self._tracer.stretches, []
        left = stretches.length - stretches.filled if stretches else tracer.n_waiting
        first, steps = tracer.done, tracer.advance(min(tracer.n_waiting, left, chunk_steps(head)))
        total, own, changes = tracer.scores(steps)
        known = [*self._labels, *islice(labels, len(total))]
        self._labels.extend(known[-len(total) :])
        for t in np.flatnonzero(total > head.threshold).tolist():
            order, now = np.argsort(-own[:, t], kind="stable"), len(known) - len(total) + t
            for c in order[: max(1, (own[:, t] > head.threshold).sum())].tolist():
                score, change = float(np.float32(total[t])), CHANGES[changes[c, t]]
                step, is_raised, alarm = self._open.get(c, (None, False, None))
                if alarm is None or not self._is_open(step, first + t):
                    start = known[max(now - _REACHES.get(change, 12), 0)]
                    alarm = Interval(start, known[now], score, head.windowing.channels.name_of(c))
                    is_raised = False
                alarm = alarm._replace(end=known[now], score=max(score, alarm.score))
                # Soon after another channel's alarm, it is part of that event, unless it lasts.
                others = (last for k, (last, raised, _) in self._open.items() if raised and k != c)
                latest = max([self._last_raised, *(others if change == "relation" else ())])
                if not is_raised and not self._is_open(latest, first + t):
                    found.append((*alarm, change))
                    self._last_raised = first + t
                is_raised |= self._last_raised == first + t
                self._open[c] = first + t, is_raised, alarm
        if stretches:
            stretches.add(steps.statistics)
        if stretches and stretches.filled == stretches.length:
            self._end_stretch(stretches)
        return found

    def _end_stretch(self, stretches: Stretches) -> None:
        if self._head.clean:
            stretches.filled = 0
            return
        lasting = list(self._lasting())
        stretches.maxima[-1][..., lasting] = -np.inf
        stretches.begin_next()
        self._tracer.set_limits(stretches)

    def _lasting(self) -> dict[int, Interval]:
        now = self._tracer.done
        return {c: own[2] for c, own in self._open.items() if self._is_open(own[0], now)}

    def _is_open(self, flagged: Any, now: int) -> bool:
        return now - flagged <= self._quiet

    def save(self, path: Location) -> None:
        """Writes the state atomically, for ``watch(path)`` to go on from."""
        tracer, stretches = self._tracer, self._tracer.stretches
        header = {
            "model": self._model,
            "counts": [tracer.done, self._last_raised, self._n_rows],
            "times": [self._oldest, self._clock],
            "seen": list(self._seen.items()),
            "labels": list(map(_plain, self._labels)),
            "open": [[c, *own[:2], *map(_plain, own[2])] for c, own in self._open.items()],
            "stretch": stretches and [stretches.length, stretches.filled],
        }
        arrays = {"grid": tracer.grid, "runs": tracer.runs}
        arrays |= {"maxima": stretches.maxima} if stretches else {}
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        _STATE.write(path, _STATE.seal(Contents(header, tensors)))

    def _restore(self, path: Location) -> None:
        try:
            header, tensors = _STATE.unseal(_STATE.read(path))
        except NewerFormatError as error:
            raise ValueError(f"{path} is of a later format; upgrade cdl_lightning") from error
        except (safetensors.SafetensorError, ValueError, KeyError) as error:
            raise ValueError(f"{path} is damaged, or is not the state of a watcher") from error
        if header["model"] != self._model:
            raise ValueError(f"{path} is the state of another model; begin a new one")
        tracer, arrays = self._tracer, {name: t.numpy().copy() for name, t in tensors.items()}
        tracer.grid, tracer.runs = arrays["grid"], arrays["runs"]
        tracer.done, self._last_raised, self._n_rows = header["counts"]
        self._oldest, self._clock = header["times"]
        self._seen = dict(header["seen"])
        self._labels.extend(map(_label, header["labels"]))
        for channel, step, is_raised, *alarm in header["open"]:
            self._open[channel] = step, is_raised, Interval(*map(_label, alarm))
        if header["stretch"]:
            tracer.set_limits(Stretches(arrays["maxima"], *header["stretch"]))


# How many steps before its first flagged one an alarm begins; for windows, the shortest span.
_REACHES = {"value": 0, "jump": 3, "season": 3, "relation": 7, "gap": 9, "frozen": 31, "idle": 31}


def _as_rows(rows: Any, channels: Any) -> Any:
    """One row may come as a number, a list of the channels' values, or a row of a frame."""
    if hasattr(rows, "iloc") and rows.ndim == 1 and rows.index.isin(channels.columns or ()).any():
        return rows.to_frame().T.infer_objects()
    if isinstance(rows, str | os.PathLike) or hasattr(rows, "columns") or hasattr(rows, "to_frame"):
        return rows
    is_one_row = np.shape(rows) in ((), (channels.n_features,))
    return np.reshape(rows, (1, -1)) if is_one_row else rows


def _plain(label: Any) -> Any:
    if isinstance(label, date):
        return {"date": label.isoformat()}
    return label if isinstance(label, int | float | np.number) else str(label)


def _label(plain: Any) -> Any:
    text = plain["date"] if isinstance(plain, dict) else None
    return (datetime if "T" in text else date).fromisoformat(text) if text else plain

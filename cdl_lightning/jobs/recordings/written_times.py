"""Times as a user writes them: keeping one in JSON, and counting on from one."""

from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.recording import WrittenTime

StoredTime: TypeAlias = float | str | np.number | dict[str, str]

_EPOCH = datetime(1970, 1, 1)
# A time in other text is a date if it is more seconds than this, and otherwise a duration.
_LONGEST_DURATION = 1e8


class KnownTime(NamedTuple):
    """One row's time in both forms."""

    number: float
    written: WrittenTime


def store_time(time: WrittenTime) -> StoredTime:
    """A time as JSON can hold it. Whatever is neither a date nor a number becomes text."""
    if isinstance(time, date):
        return {"date": time.isoformat()}
    if isinstance(time, int | float | np.number):
        return time
    return str(time)


def restore_time(stored: StoredTime) -> WrittenTime:
    """The inverse of ``store_time``."""
    if isinstance(stored, np.number):
        return float(stored)
    if not isinstance(stored, dict):
        return stored
    text = stored["date"]
    has_time_of_day = "T" in text
    return datetime.fromisoformat(text) if has_time_of_day else date.fromisoformat(text)


def written_like(known: KnownTime, times: ndarray) -> list[WrittenTime]:
    """The times as dates if the ``known`` one is a date, and otherwise as the numbers they are."""
    moment = _as_datetime(known)
    if moment is None:
        return times.tolist()
    return [moment + timedelta(seconds=seconds) for seconds in (times - known.number).tolist()]


def _as_datetime(known: KnownTime) -> datetime | None:
    if isinstance(known.written, datetime):
        return known.written
    with suppress(ValueError, TypeError):
        if float(str(known.written)) == known.number:
            return None
    with suppress(ValueError):
        return datetime.fromisoformat(str(known.written))
    if known.number > _LONGEST_DURATION:
        return _EPOCH + timedelta(seconds=known.number)
    return None

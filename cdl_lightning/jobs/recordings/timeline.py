"""From the times of a recording's rows to their places on an even grid."""

import numpy as np
from numpy import ndarray

# Up to this many absent steps are missing samples. More are a gap, which no window spans.
LONGEST_HOLE = 8
_JUDGED_ROWS, _CHUNK = 2**18, 2**20


def places_of(times: ndarray) -> tuple[ndarray | None, float]:
    """Each row's place (None if they just count up), and the time from one place to the next.

    Rows of equal times share a place. A gap takes ``LONGEST_HOLE + 1`` places, however long it is.
    """
    order = None if (times[1:] >= times[:-1]).all() else np.argsort(times, kind="stable")
    times = times if order is None else times[order]
    step = _usual_step(times)
    places = np.zeros(len(times), np.int64)
    for start in range(0, len(times) - 1, _CHUNK):
        passed = np.diff(times[start : start + _CHUNK + 1]) / step
        moves = np.floor(passed + 0.25).clip(1, LONGEST_HOLE + 2)
        places[start + 1 : start + _CHUNK + 1] = moves * (passed > 0)
    if order is None and (places[1:] == 1).all():
        return None, step
    np.cumsum(places, out=places)
    if order is not None:
        places[order] = places.copy()
    return places, step


def _usual_step(times: ndarray) -> float:
    some = np.arange(0, len(times) - 1, max(1, len(times) // _JUDGED_ROWS))
    passed = times[some + 1] - times[some]
    if not (passed := passed[passed > 0]).size:
        raise ValueError("all rows have the same time" if len(times) > 1 else "it has one row")
    middle = np.quantile(passed, 0.5, method="lower")
    regular = np.abs(passed / middle - 1) <= 0.5
    if regular.mean() < 0.55:
        low, high = np.quantile(passed, [0.1, 0.9])
        raise ValueError(
            f"the sampling is very uneven: the rows are from {low:.3g} to {high:.3g} apart, and "
            "windows need one usual step. Resample it to a fixed rate, leaving unknown values empty"
        )
    return float(passed[regular].mean())

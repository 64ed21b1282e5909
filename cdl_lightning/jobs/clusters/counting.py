"""Choosing the number of clusters, and finding out whether that choice is stable."""

from typing import NamedTuple

import numpy as np
from sklearn.cluster import HDBSCAN

from cdl_lightning.jobs.clusters.partition import (
    MOST_CLEAR_CUT_RATIO,
    Candidate,
    Cloud,
    ranked_counts,
)

# From this many clusters on, their merits hardly differ, so the modes of the density are counted.
_MANY_CLUSTERS = 20
_COUNTS = (*range(2, _MANY_CLUSTERS + 1), 22, 26, 30, 35, 40, 47, 55, 65, 77, 90, 105)
_FEWEST_ROWS_PER_CLUSTER = 10
# A mode has at least so many rows. If that leaves modes of under so many on average, the sample
# may be too small for them. Smaller modes then count, if there are clearly more of those.
_MODE_SIZE = 15
_MIN_MEAN_MODE_SIZE = 33
_SMALL_MODE_SIZE = 6
_MIN_GAIN_OF_SMALL_MODES = 1.25
# Modes that are fewer than this share of the best count have missed most clusters.
_MIN_MODES_PER_COUNT = 0.7

# The best few numbers are ranked again on several resamples, each of this share of the rows.
_N_CONTENDERS = 4
_N_RESAMPLES = 8
_RESAMPLED_SHARE = 0.7
_MOST_RESAMPLED_ROWS = 3000
# The choice is stable if at least this share of the resamples agree with it.
_MIN_AGREEMENT = 0.75


class Choice(NamedTuple):
    best: Candidate
    runners_up: list[int]
    rivals: list[int]
    """If the choice is unstable, the other numbers that some resample preferred."""


def choose_count(
    rows: Cloud, reference: Cloud, rng: np.random.Generator, power: int, tolerance: float
) -> Choice:
    """The number of the highest merit, or for many clusters the number of modes.

    Args:
        rows: The rows to divide.
        reference: As many rows that have no clusters.
        rng: It draws the starts and the resamples.
        power: As in ``ranked_counts``.
        tolerance: A resample agrees if its number differs by at most this share.
    """
    most = max(len(rows.points) // _FEWEST_ROWS_PER_CLUSTER, 2)
    counts = [count for count in _COUNTS if count <= most]
    contenders = ranked_counts(rows, reference, counts, rng, power)[:_N_CONTENDERS]

    if contenders[0].n_clusters >= _MANY_CLUSTERS:
        n_modes = _count_modes(rows)
        if n_modes >= _MIN_MODES_PER_COUNT * contenders[0].n_clusters:
            (modes,) = ranked_counts(rows, reference, [n_modes], rng, power)
            if modes.cut_ratio <= MOST_CLEAR_CUT_RATIO:
                others = [each.n_clusters for each in contenders if each.n_clusters != n_modes]
                return Choice(modes, runners_up=others[: _N_CONTENDERS - 1], rivals=[])
    return _vote(rows, reference, contenders, rng, power, tolerance)


def _count_modes(rows: Cloud) -> int:
    """The number of clusters that HDBSCAN finds."""
    points = rows.smoothed.numpy()

    def count(least_size: int) -> int:
        return int(HDBSCAN(least_size, copy=True).fit_predict(points).max()) + 1

    n_modes = count(_MODE_SIZE)
    if n_modes * _MIN_MEAN_MODE_SIZE <= len(points):
        return n_modes
    n_small_modes = count(_SMALL_MODE_SIZE)
    return n_small_modes if n_small_modes > _MIN_GAIN_OF_SMALL_MODES * n_modes else n_modes


def _vote(
    rows: Cloud,
    reference: Cloud,
    contenders: list[Candidate],
    rng: np.random.Generator,
    power: int,
    tolerance: float,
) -> Choice:
    """Rank the contenders by their mean merit on all rows and on the resamples."""
    counts = np.array([contender.n_clusters for contender in contenders])
    n_rows = len(rows.points)
    size = min(int(_RESAMPLED_SHARE * n_rows), _MOST_RESAMPLED_ROWS)
    merits = [[contender.merit for contender in contenders]]
    for _ in range(_N_RESAMPLES if len(contenders) > 1 else 0):
        positions = rng.choice(n_rows, size, replace=False)
        ranked = ranked_counts(
            rows.part(positions), reference.part(positions), counts.tolist(), rng, power
        )
        merit_of_count = {candidate.n_clusters: candidate.merit for candidate in ranked}
        merits.append([merit_of_count[count] for count in counts])

    best, *others = np.argsort(-np.mean(merits, axis=0), kind="stable")
    votes = counts[np.argmax(merits, axis=1)]
    agrees = np.abs(votes - counts[best]) <= tolerance * counts[best]
    rivals = [] if agrees.mean() >= _MIN_AGREEMENT else np.unique(votes[~agrees]).tolist()
    return Choice(contenders[best], runners_up=counts[others].tolist(), rivals=rivals)

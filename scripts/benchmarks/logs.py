"""Real server logs of NAB: the incidents found and the false alarms, whole and while watching."""

import warnings
from pathlib import Path
from typing import Any

import harness

import numpy as np
import pandas as pd

import cdl_lightning as cdl


def tally(flagged: Any, incidents: Any, skipped: int) -> Any:
    """Incidents found, and false alarms. Flags within 50 rows are one alarm."""
    rows = skipped + np.flatnonzero(flagged[skipped:])
    alarms = np.split(rows, np.flatnonzero(np.diff(rows) > 50) + 1) if len(rows) else []
    n_false = sum(not incidents[alarm[0] : alarm[-1] + 1].any() for alarm in alarms)
    return np.array([len(set(incidents[rows]) - {0}), n_false])


def logs(data: Path) -> Any:
    """Each log's name, frame and incidents, and the rows that are skipped."""
    for path in sorted((data / "series" / "nab").glob("*.csv.gz")):
        frame = pd.read_csv(path, parse_dates=["timestamp"])
        incidents = frame.pop("incident").to_numpy()
        yield path.name.split(".")[0], frame, incidents, min(int(0.15 * len(frame)), 750)


def watched(frame: Any, skipped: int, seed: int) -> Any:
    flagged = np.zeros(len(frame), bool)
    watcher = cdl.SeriesDetector(random_state=seed).fit(frame[:skipped]).watch()
    for alarm in watcher.update(frame[skipped:]):
        flagged |= frame["timestamp"].between(alarm.start, alarm.end).to_numpy()
    return flagged


def main() -> None:
    options = harness.options(__doc__, seed=0)
    warnings.simplefilter("ignore", UserWarning)
    table = harness.Table("log", "incidents", "whole", "watched", "z-score over 4")
    totals, n_incidents = np.zeros((3, 2), int), 0
    for name, frame, incidents, skipped in logs(options.data):
        values = frame["value"].to_numpy()
        flags = (
            cdl.SeriesDetector(random_state=options.seed).fit(frame).predict(frame) == -1,
            watched(frame, skipped, options.seed),
            np.abs(values - values.mean()) > 4 * values.std(),
        )
        counts = np.array([tally(flagged, incidents, skipped) for flagged in flags])
        totals, n_incidents = (
            totals + counts,
            n_incidents + (own := len(set(incidents[skipped:]) - {0})),
        )
        table.add(name, own, *(f"{found}; {false}" for found, false in counts))
    table.add("**found; false alarms**", n_incidents, *(f"{a}; {b}" for a, b in totals))


if __name__ == "__main__":
    main()

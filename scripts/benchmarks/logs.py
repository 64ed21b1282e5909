"""Real server logs of NAB: the incidents found and the false alarms, whole and while watching."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import harness

import numpy as np
import pandas as pd

import cdl_lightning as cdl

# The first rows of a log train the watcher, and count for no method.
TRAINING_SHARE = 0.15
MAX_TRAINING_ROWS = 750
# Flags that are at most this many rows apart are one alarm.
ALARM_GAP_ROWS = 50
Z_SCORE_LIMIT = 4
NO_INCIDENT = 0


class Log(NamedTuple):
    frame: pd.DataFrame
    """The columns ``timestamp`` and ``value``."""
    incidents: np.ndarray
    """For each row, the number of its incident, or ``NO_INCIDENT``."""

    @property
    def n_training_rows(self) -> int:
        return min(int(TRAINING_SHARE * len(self.frame)), MAX_TRAINING_ROWS)


@dataclass(frozen=True)
class Tally:
    incidents_found: int = 0
    false_alarms: int = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            incidents_found=self.incidents_found + other.incidents_found,
            false_alarms=self.false_alarms + other.false_alarms,
        )

    def __str__(self) -> str:
        return f"{self.incidents_found}; {self.false_alarms}"


def read_log(path: Path) -> Log:
    frame = pd.read_csv(path, parse_dates=["timestamp"])
    incidents = frame.pop("incident").to_numpy()
    return Log(frame, incidents)


def read_logs(data_folder: Path) -> dict[str, Log]:
    paths = sorted((data_folder / "series" / "nab").glob("*.csv.gz"))
    return {path.name.removesuffix(".csv.gz"): read_log(path) for path in paths}


def count_incidents(incidents: np.ndarray) -> int:
    return len(set(incidents) - {NO_INCIDENT})


def tally(is_flagged: np.ndarray, log: Log) -> Tally:
    """Count the incidents with a flagged row, and the alarms that touch no incident."""
    flagged_rows = np.flatnonzero(is_flagged)
    flagged_rows = flagged_rows[flagged_rows >= log.n_training_rows]
    if len(flagged_rows) == 0:
        return Tally()

    alarm_starts = np.flatnonzero(np.diff(flagged_rows) > ALARM_GAP_ROWS) + 1
    false_alarms = 0
    for alarm_rows in np.split(flagged_rows, alarm_starts):
        if count_incidents(log.incidents[alarm_rows[0] : alarm_rows[-1] + 1]) == 0:
            false_alarms += 1
    return Tally(count_incidents(log.incidents[flagged_rows]), false_alarms)


def flag_whole_log(log: Log, seed: int) -> np.ndarray:
    return cdl.SeriesDetector(random_state=seed).fit(log.frame).predict(log.frame) == -1


def flag_while_watching(log: Log, seed: int) -> np.ndarray:
    """Fit on the first rows, watch the others, and flag each row that raises an alarm."""
    detector = cdl.SeriesDetector(random_state=seed).fit(log.frame[: log.n_training_rows])
    is_flagged = np.zeros(len(log.frame), bool)
    for alarm in detector.watch().update(log.frame[log.n_training_rows :]):
        is_flagged |= (log.frame["timestamp"] == alarm.end).to_numpy()
    return is_flagged


def flag_by_z_score(log: Log) -> np.ndarray:
    values = log.frame["value"].to_numpy()
    return np.abs(values - values.mean()) > Z_SCORE_LIMIT * values.std()


def main() -> None:
    options = harness.options(__doc__, seed=0)
    warnings.simplefilter("ignore", UserWarning)
    table = harness.Table("log", "incidents", "whole", "watched", "z-score over 4")

    total_incidents = 0
    totals = [Tally(), Tally(), Tally()]
    for name, log in read_logs(options.data).items():
        n_incidents = count_incidents(log.incidents[log.n_training_rows :])
        tallies = [
            tally(flag_whole_log(log, options.seed), log),
            tally(flag_while_watching(log, options.seed), log),
            tally(flag_by_z_score(log), log),
        ]
        table.add(name, n_incidents, *tallies)

        total_incidents += n_incidents
        totals = [total + addition for total, addition in zip(totals, tallies, strict=True)]
    table.add("**found; false alarms**", total_incidents, *totals)


if __name__ == "__main__":
    main()

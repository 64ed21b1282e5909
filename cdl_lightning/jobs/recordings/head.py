"""The answers of a recording's detector."""

from dataclasses import dataclass
from typing import Any

from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.checks import warn
from cdl_lightning.base.files import Location
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.scan import Scan
from cdl_lightning.jobs.recordings.scoring import Calibration
from cdl_lightning.jobs.recordings.watcher import Watcher
from cdl_lightning.model.body import ModelBody
from cdl_lightning.model.heads import Interval, WatchingHead
from cdl_lightning.reading import Layout


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesHead(Calibration, WatchingHead):
    """Takes an array, a frame or a file, which must be like the recording that was learned."""

    def anomaly_score(self, model: ModelBody, x: Any, mask: Any = None) -> ndarray:
        """One for each time step."""
        scan = self._scan_and_warn(model, x, mask)
        return scan.recording.of_rows(scan.scores).astype(float)

    def predict(self, model: ModelBody, x: Any, mask: Any = None) -> ndarray:
        """-1 for an anomaly, 1 for a normal row, and 0 for one with no value to judge."""
        scan = self._scan_and_warn(model, x, mask)
        return scan.recording.of_rows(scan.verdicts).astype(int)

    def intervals(self, model: ModelBody, x: Any) -> list[Interval]:
        return [Interval(*line[:4]) for line in self._scan_and_warn(model, x).lines()]

    def atom_groups(self) -> Tensor:
        return self.groups

    def watch(self, model: ModelBody, state: Location | None = None) -> Watcher:
        return Watcher(self, model.require_dictionary().atoms, state)

    def scan(self, model: ModelBody, x: Any, layout: Layout | None = None) -> Scan:
        if not isinstance(x, Recording):
            x = read_recording(x, layout or Layout(), self.windowing, self.last_time)
        return Scan(x.placed(self.windowing), self, model.require_dictionary().atoms)

    def _scan_and_warn(self, model: ModelBody, x: Any, mask: Any = None) -> Scan:
        if mask is not None:
            raise ValueError("a recording takes no mask: set its missing samples to NaN")
        scan = self.scan(model, x)
        warn(scan.notes)
        return scan

"""The answers of a recording's detector."""

from dataclasses import dataclass

from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.checks import warn
from cdl_lightning.base.files import Location
from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.grid import place_on_grid
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.scan import Scan
from cdl_lightning.jobs.recordings.watcher import Watcher
from cdl_lightning.model.body import ModelBody, UserInput
from cdl_lightning.model.heads import Interval, WatchingHead
from cdl_lightning.reading import Layout


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesHead(Calibration, WatchingHead):
    """Judges an array, a frame or a file that has the training recording's channels and rate."""

    def anomaly_score(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """Each row's score. Higher is more anomalous."""
        scan = self._scan_and_warn(model, x, mask)
        return scan.recording.at_rows(scan.scores).astype(float)

    def predict(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """-1 for an anomaly, 1 for a normal row, and 0 for one with no value to judge."""
        scan = self._scan_and_warn(model, x, mask)
        return scan.recording.at_rows(scan.verdicts).astype(int)

    def intervals(self, model: ModelBody, x: UserInput) -> list[Interval]:
        scan = self._scan_and_warn(model, x)
        return [timed.interval for timed in scan.timed_intervals()]

    def atom_groups(self) -> Tensor:
        return self.groups

    def watch(self, model: ModelBody, state: Location | None = None) -> Watcher:
        return Watcher(self, model.require_dictionary().atoms, state)

    def scan(self, model: ModelBody, x: UserInput, layout: Layout | None = None) -> Scan:
        """Score every step of ``x``, which is read by ``layout`` unless it is a ``Recording``."""
        if not isinstance(x, Recording):
            x = read_recording(x, layout or Layout(), self.windowing, nearby_time=self.last_time)
        recording = place_on_grid(x, self.windowing)
        return Scan(recording, self, model.require_dictionary().atoms)

    def _scan_and_warn(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> Scan:
        if mask is not None:
            raise ValueError("a recording takes no mask: set its missing samples to NaN")
        scan = self.scan(model, x)
        warn(scan.notes)
        return scan

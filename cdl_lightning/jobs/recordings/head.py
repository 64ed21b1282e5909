"""The answers of a recording's detector."""

from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from cdl_lightning.base.checks import warn
from cdl_lightning.base.files import Location
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.scan import Interval, Scan
from cdl_lightning.jobs.recordings.scoring import Calibration
from cdl_lightning.jobs.recordings.watcher import Watcher
from cdl_lightning.model.model import Model
from cdl_lightning.model.scores import detection_scores
from cdl_lightning.reading import Layout


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesHead(Calibration):
    """Takes an array, a frame or a file, which must be like the recording that was learned."""

    input_kind = "recording"

    def anomaly_score(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        """One for each time step."""
        scan = self._scan_and_warn(model, x, mask)
        return scan.recording.of_rows(scan.scores).astype(float)

    def predict(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        """-1 for an anomaly, 1 for a normal row, and 0 for one with no value to judge."""
        scan = self._scan_and_warn(model, x, mask)
        return scan.recording.of_rows(scan.verdicts).astype(int)

    def intervals(self, model: Model, x: Any) -> list[Interval]:
        return [Interval(*line[:4]) for line in self._scan_and_warn(model, x).lines()]

    def evaluate(self, model: Model, x: Any, y: Any) -> dict[str, Any]:
        return detection_scores(self.anomaly_score(model, x), self.threshold, y)

    def watch(self, model: Model, state: Location | None = None) -> Watcher:
        return Watcher(self, model.dictionary.atoms, state)

    def scan(self, model: Model, x: Any, layout: Layout | None = None) -> Scan:
        if not isinstance(x, Recording):
            x = read_recording(x, layout or Layout(), self.windowing, self.last_time)
        return Scan(x.placed(self.windowing), self, model.dictionary.atoms)

    def _scan_and_warn(self, model: Model, x: Any, mask: Any = None) -> Scan:
        if mask is not None:
            raise ValueError("a recording takes no mask: set its missing samples to NaN")
        scan = self.scan(model, x)
        warn(scan.notes)
        return scan
